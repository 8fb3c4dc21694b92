"""The shapes of a run's state and policy, found without making them."""

from typing import Any

import jax

from jaxrl.agents.common.capabilities import capabilities
from jaxrl.envs.registry import Env
from jaxrl.envs.vector import JaxEnv
from jaxrl.loop import iteration
from jaxrl.loop.state import RunState
from jaxrl.spaces import Spec


def state(agent: Any, env: Env | Spec) -> RunState:
    """An offline run has only a `Spec`."""
    return _initial.eval_shape(agent, env if isinstance(env, Spec | JaxEnv) else env.spec)


@jax.jit  # So that a second call with the same shapes traces nothing.
def _initial(agent: Any, env: JaxEnv | Spec) -> RunState:
    return iteration.initial(jax.random.key(0), agent, env, 1.0)


def learner(agent: Any, spec: Spec) -> Any:
    """Call this under `jax.eval_shape`. It leaves the buffer out if it can, which might not fit on this machine."""
    key, updatable = jax.random.key(0), capabilities(agent).updatable
    return updatable.init_learner(key, spec) if updatable else agent.init(key, spec).learner


def policy(agent: Any, spec: Spec) -> Any:
    return jax.eval_shape(lambda: agent.policy(learner(agent, spec), explore=False))
