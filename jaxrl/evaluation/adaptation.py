"""Adapting a meta-learned policy to a new task."""

import jax

from jaxrl import spaces
from jaxrl.agents.maml import MAML, MAMLLearner
from jaxrl.core import modes, validate
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Key
from jaxrl.envs import registry
from jaxrl.envs.evaluation_checks import key_from
from jaxrl.envs.families import Family
from jaxrl.envs.vector import JaxEnv
from jaxrl.interfaces import value_checks
from jaxrl.interfaces.protocols import TrainedPolicy
from jaxrl.loop import divergence


@modes.on_host()
def adapt(agent: MAML, learner: MAMLLearner, env: JaxEnv, *, inner_steps: int = 1, seed: int = 0) -> TrainedPolicy:
    """The greedy policy after `inner_steps` policy-gradient steps on the task of `env`.

    Each step learns from `rollout_length` steps of all its instances. The learner is left as it was.
    """
    if not isinstance(agent, MAML) or not isinstance(learner, MAMLLearner):
        raise TypeError("adapt needs a MAML agent and its learner, such as result.agent and result.state.learner.")
    registry.check(env)
    if not isinstance(env, JaxEnv):
        raise TypeError("adapt needs a JAX environment.")
    for name in ("observation_space", "action_space"):
        if not spaces.are_alike(ours := getattr(learner.spec, name), theirs := getattr(env, name)):
            raise ValueError(f"env's {name} is {theirs}, but the policy's is {ours}.")
    for step in range(validate.count("inner_steps", inner_steps, minimum=0)):
        learner, rollout = _adapt(jax.random.fold_in(key_from(seed), step), agent, learner, env)
        names = [name for name, _ in divergence.watched(env.spec, rollout)]
        time, place = divmod(int(divergence.first_in(env.spec, rollout)), len(names))
        if time < agent.rollout_length:
            raise value_checks.InvalidValueError(names[place])
    policy = agent.policy(learner, explore=False)
    if value_checks.any_in(policy):
        raise value_checks.InvalidValueError("a policy weight")
    return policy


@jax.jit
def _adapt(key: Key, agent: MAML, learner: MAMLLearner, env: JaxEnv) -> tuple[MAMLLearner, Rollout]:
    policy = agent.policy(learner, explore=True)
    rollout, _ = Family(env=env).collect(key, env.task, policy, num_envs=env.num_envs, length=agent.rollout_length)
    return agent.inner_update(learner, rollout), rollout
