"""What some agents need in a rollout beyond the usual: numbers from `info`, and an expert's labels."""

from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.rollout import Rollout
from jaxrl.envs import info, policy_functions, wrappers
from jaxrl.envs.registry import Env
from jaxrl.envs.vector import JaxEnv
from jaxrl.interfaces import value_checks
from jaxrl.interfaces.protocols import NeedsLabels, ReadsInfo
from jaxrl.spaces import Spec

EnvT = TypeVar("EnvT", bound=Env)


def keep_info(agent: object, env: EnvT) -> EnvT:
    """The environment to collect from. Of a Python one's `info`, rollouts have only the keys that are asked for."""
    return info.reporting(env, env._info_keys + agent.required_info) if isinstance(agent, ReadsInfo) else env


def check_info_is_whole(agent: object, env: JaxEnv) -> None:
    if isinstance(agent, ReadsInfo) and wrappers.repeats_actions(env.task):
        raise ValueError(
            f"{type(agent).__name__} reads info[{agent.required_info[0]!r}] at each step, but action_repeat keeps only "
            "the last of its steps' info. Repeat the action in your task's step, and sum that key there."
        )


def drop_unreported(metrics: dict[str, float], keys: tuple[str, ...]) -> dict[str, float]:
    """Less the totals of what `keep_info` added to these keys, which are the ones to report."""
    wanted = {kind + name for name in info.columns(keys) for kind in (info.SUM, info.COUNT)}
    return {name: value for name, value in metrics.items() if name in wanted or not info.is_total(name)}


def add_info(agent: object, rollout: Rollout) -> Rollout:
    """With the agent's numbers at the top of `info`, and flags where a step has none."""
    if not isinstance(agent, ReadsInfo):
        return rollout
    reader = type(agent).__name__
    found = {key: info.array_at(rollout.info, key, rollout.rewards.shape, reader) for key in agent.required_info}
    flags = {f"{value_checks.INFO}{key!r}]": ~jnp.isfinite(values) for key, values in found.items()}
    others = rollout.info if isinstance(rollout.info, Mapping) else {}
    return rollout.replace(info={**others, **found}, _bad_flags=(rollout._bad_flags or {}) | flags)


def add_labels(agent: object, spec: Spec, rollout: Rollout) -> Rollout:
    """With the labels of the agent's Python function in `extras`. It is not asked about padding steps."""
    if not isinstance(agent, NeedsLabels) or agent.labeler is None:
        return rollout
    shape = rollout.rewards.shape
    valid = np.ones(shape, bool) if rollout.valid is None else np.asarray(rollout.valid)
    obs = jax.tree.map(lambda x: np.array(x).reshape(valid.size, *x.shape[2:]), rollout.obs)  # It may write to them.
    try:
        labels = policy_functions.actions_of(agent.labeler, spec.action_space, obs, valid.ravel() | ~valid.any())
    except value_checks.InvalidValueError:
        raise ValueError("the expert gave an action that is not finite.") from None
    except Exception as error:
        error.add_note("This came from labelling an observation with the expert.")
        raise
    labels = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), labels)
    return rollout.replace(extras=(rollout.extras or {}) | {"labels": labels})
