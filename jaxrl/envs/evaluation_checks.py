"""What evaluating, recording and filming a policy share."""

from typing import Any

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.core import validate
from jaxrl.core.types import Key
from jaxrl.envs import registry
from jaxrl.envs.host.env import PythonEnv
from jaxrl.envs.registry import Env
from jaxrl.interfaces import value_checks

MOST_AT_ONCE = 128
_STEP_CAP = 100_000
_any_in = jax.jit(value_checks.any_in)


def check_policy(policy: Any, env: Env) -> None:
    registry.check(env)
    if not hasattr(policy, "act"):
        raise TypeError(f"policy must have init_memory and act, as result.policy does, but is {type(policy).__name__}.")
    if hasattr(policy, "spec") and not spaces.are_alike(policy.spec.action_space, env.action_space):
        raise ValueError(f"the policy acts in {policy.spec.action_space}, but the environment in {env.action_space}.")
    if _any_in(policy):
        raise value_checks.InvalidValueError("a policy weight")


def key_from(seed: int) -> Key:
    return jax.random.key(np.uint32(validate.seed("seed", seed)))


def time_limit(env: Env) -> int | None:
    """As far as it is known."""
    if not isinstance(env, PythonEnv):
        return env.max_episode_steps
    return (env._kind or {}).get("max_episode_steps") or (env._origin.max_episode_steps if env._origin else None)


def has_time_limit(env: Env) -> bool:
    """ALE and EnvPool, which have no `_kind`, bring their own."""
    if isinstance(env, PythonEnv):
        return env._kind is None or env._kind.get("max_episode_steps") is not None
    return env.max_episode_steps is not None


def step_cap(env: Env, max_steps: int | None) -> int:
    """By default the time limit of a JAX environment."""
    default = getattr(env, "max_episode_steps", None) or _STEP_CAP
    return validate.count("max_steps", default if max_steps is None else max_steps)
