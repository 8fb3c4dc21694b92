"""Agents that learn the probe tasks quickly. The tests of what agents share run over `CASES`."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl import replay, schedules
from jaxrl.envs.collecting import Collector, collect
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.agents.abilities import AGENTS
from tests.helpers import KEY, Probe

_SMALL = {"hidden": (32,), "gamma": 0.5, "learning_rate": schedules.Linear(start=1e-2, end=0.0)}
_REPLAY = _SMALL | {"batch_size": 32, "buffer_size": 2048, "warmup_steps": 128, "tau": 0.1, "target_period": 1}
# With no temperature to speak of, soft values are ordinary ones.
_COLD = _REPLAY | {"alpha": 1e-3, "learn_alpha": False}
_PPO = jaxrl.PPO(**_SMALL, rollout_length=16, epochs=4, minibatches=2)


@dataclasses.dataclass(frozen=True)
class Case:
    agent: object
    discrete: bool

    def env(self, **probe):
        return jaxrl.envs.from_jax(Probe(discrete=self.discrete, **probe), num_envs=8)

    def batch(self, agent, learner, env):
        """What `agent.update` takes."""
        on_policy = isinstance(agent, jaxrl.PPO | jaxrl.APPO)
        policy = agent.policy(learner, explore=True) if on_policy else RandomPolicy(spec=env.spec)
        rollout = rollout_of(policy, env)
        if on_policy:
            return jax.jit(agent.make_batch)(learner, rollout) if isinstance(agent, jaxrl.PPO) else rollout
        obs, actions, next_obs = jax.tree.map(lambda x: x[0], (rollout.obs, rollout.actions, rollout.next_obs))
        rewards = rollout.rewards[0]
        return replay.Transitions(
            obs=obs, actions=actions, rewards=rewards, discounts=jnp.full_like(rewards, 0.5), next_obs=next_obs
        )


@jax.jit
def rollout_of(policy, env):
    begin = Collector(episodes=env.reset(KEY), memory=policy.init_memory(KEY, env.num_envs))
    return collect(KEY, env, policy, begin, 4)[1]


CASES = {
    "dqn": Case(jaxrl.DQN(**_REPLAY), discrete=True),
    "ddpg": Case(jaxrl.DDPG(**_REPLAY), discrete=False),
    "td3": Case(jaxrl.TD3(**_REPLAY), discrete=False),
    "sac": Case(jaxrl.SAC(**_COLD), discrete=False),
    "sac-discrete": Case(jaxrl.SAC(**_COLD), discrete=True),
    "ppo": Case(_PPO, discrete=False),
    "ppo-discrete": Case(_PPO, discrete=True),
    "appo": Case(jaxrl.APPO(**_SMALL, rollout_length=16, minibatches=2), discrete=True),
}
OFF_POLICY = {name: case for name, case in CASES.items() if hasattr(case.agent, "sampler")}
PRIORITIZED = {
    f"{name}-prioritized": Case(case.agent.replace(sampler=replay.Prioritized(beta=1.0)), case.discrete)
    for name, case in OFF_POLICY.items()
}
_ON_POLICY = _SMALL | {"rollout_length": 16, "minibatches": 2}
# These share the rest of their code with a case above.
VARIANTS = {
    name: Case(entry.agent(_COLD if entry.has_replay else _ON_POLICY, **entry.probe), entry.task == "CartPole-v1")
    for name, entry in AGENTS.items()
    if entry.probe is not None
}


def over(cases):
    """Parametrise a test, keeping each case on one worker so that its compilations are shared."""
    marked = [pytest.param(case, id=name, marks=pytest.mark.xdist_group(name)) for name, case in cases.items()]
    return pytest.mark.parametrize("case", marked)


init_learner = jax.jit(lambda agent, spec: agent.init_learner(KEY, spec))
update = jax.jit(lambda agent, key, learner, batch: agent.update(key, learner, batch))
