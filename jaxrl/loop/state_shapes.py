"""The shapes of a run's state and policy, found without making them."""

import jax

from jaxrl.core.types import PyTree
from jaxrl.envs.registry import Env
from jaxrl.envs.vector import JaxEnv
from jaxrl.interfaces.protocols import HasPolicy, Policy, Updatable
from jaxrl.loop import iteration
from jaxrl.loop.state import RunState
from jaxrl.spaces import Spec


def state(agent: HasPolicy, env: Env | Spec) -> RunState:
    """An offline run has only a `Spec`."""
    return _initial.eval_shape(agent, env if isinstance(env, Spec) else env._for_tracing())


@jax.jit  # So that a second call with the same shapes traces nothing.
def _initial(agent: HasPolicy, env: JaxEnv | Spec) -> RunState:
    return iteration.initial(jax.random.key(0), agent, env, 1.0)


def learner(agent: HasPolicy, spec: Spec) -> PyTree:
    """Call this under `jax.eval_shape`. It leaves the buffer out if it can, which might not fit on this machine."""
    key = jax.random.key(0)
    return agent.init_learner(key, spec) if isinstance(agent, Updatable) else agent.init(key, spec).learner


def policy(agent: HasPolicy, spec: Spec) -> Policy:
    return jax.eval_shape(lambda: agent.policy(learner(agent, spec), explore=False))
