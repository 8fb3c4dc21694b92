"""Collecting a rollout from a JAX environment."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.accel import hoisting
from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, Key, Metrics, PyTree
from jaxrl.envs import info, restarts
from jaxrl.envs.vector import JaxEnv
from jaxrl.interfaces import value_checks
from jaxrl.interfaces.protocols import Policy


class Collector(Record):
    """Where collecting stands between two rollouts."""

    episodes: Any  # `None` for Python environments, which keep their own.
    memory: PyTree


def collect(
    key: Key, env: JaxEnv, policy: Policy, collector: Collector, length: int
) -> tuple[Collector, Rollout, Metrics]:
    """Take `length` steps in every instance, resetting each as its episode ends.

    The metrics are the number of episodes that ended, and their mean return and length: 0 if there were none. With
    them come the totals of what `info` held at their ends.
    """
    act_keys, step_keys, reset_keys = jax.random.split(key, (3, length))
    resets, restart = restarts.planned(reset_keys, env, collector.episodes)

    def step(carry: tuple[Collector, Array], inputs: PyTree) -> tuple[tuple[Collector, Array], PyTree]:
        (now, endings), (act_key, step_key, reset) = carry, inputs
        obs, first, last_reward = now.episodes.obs, now.episodes.length == 0, now.episodes.last_reward
        decision = policy.act(act_key, now.memory, obs, first=first, last_reward=last_reward)
        episodes, outcome = env.step(step_key, now.episodes, decision.action)
        row = Rollout(
            obs=obs,
            actions=decision.action,
            rewards=episodes.last_reward,
            terminated=jnp.asarray(outcome.terminated),
            truncated=jnp.asarray(outcome.truncated),
            next_obs=outcome.obs,
            first=first,
            last_rewards=last_reward,
            memory=now.memory,
            extras=decision.extras,
            info=outcome.info,
            member_rewards=outcome.reward if isinstance(outcome.reward, dict) else None,
            _bad_flags=(outcome._bad_flags or {}) | value_checks.of_stacks(env.spec, obs, outcome.obs) or None,
        )
        scores = jnp.stack([episodes.total_reward, episodes.length.astype(jnp.float32)])
        after = Collector(episodes=restart(reset, episodes, row.ended, endings), memory=decision.memory)
        return (after, endings + row.ended.astype(endings.dtype)), (row, scores)

    (collector, _), (rollout, scores) = hoisting.scan(
        step,
        (collector, jnp.zeros(env.num_envs, jnp.int32)),
        (act_keys, step_keys, resets),
        max_bytes=restarts.MAX_BYTES_DRAWN_AHEAD,
    )
    finished = rollout.ended.sum().astype(jnp.float32)
    mean_return, mean_length = jnp.where(rollout.ended[:, None], scores, 0.0).sum((0, 2)) / jnp.maximum(finished, 1)
    metrics = {"episodes": finished, "episode_return": mean_return, "episode_length": mean_length}
    return collector, rollout, metrics | info.totals_of_arrays(rollout.info, env._info_keys, rollout.ended)


def with_info_means(metrics: Metrics, *, gap: float) -> Metrics:
    """The metrics with the totals of `info` as means, and `gap` for the means of nothing."""
    means = {}
    for column in info.totalled(metrics):
        count = metrics[info.COUNT + column]
        means[column] = jnp.where(count > 0, metrics[info.SUM + column] / jnp.maximum(count, 1), gap)
    return means | {name: values for name, values in metrics.items() if not info.is_total(name)}


def with_gaps(metrics: Metrics) -> Metrics:
    """The metrics with NaN for the means of no episodes. Not for `jax_debug_nans`, which takes that for an error."""
    means = ("episode_return", "episode_length")
    return metrics | {name: jnp.where(metrics["episodes"] > 0, metrics[name], jnp.nan) for name in means}
