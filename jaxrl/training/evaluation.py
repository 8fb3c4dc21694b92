"""Measuring a policy's return."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import checks
from jaxrl.core.arrays import select
from jaxrl.core.protocols import Policy
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs import registry
from jaxrl.envs.host.collecting import Actor, BadAction
from jaxrl.envs.host.env import HostEnv, opened, seeds_from
from jaxrl.envs.registry import Env
from jaxrl.envs.vector import Episodes, VectorEnv

_MOST_AT_ONCE = 128
_STEP_CAP = 100_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One entry for each episode.

    Attributes:
        returns: The undiscounted sum of its rewards.
        lengths: Its steps.
        capped: Whether `max_steps` stopped it before it ended.
    """

    returns: np.ndarray
    lengths: np.ndarray
    capped: np.ndarray

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    def __repr__(self) -> str:
        return f"Evaluation(return {self.mean_return:.4g} ± {self.returns.std():.3g} over {len(self.returns)} episodes)"


def evaluate(
    policy: Policy, env: Env, *, episodes: int = 100, seed: int = 0, max_steps: int | None = None
) -> Evaluation:
    """Play `episodes` episodes on fresh instances of the task, or on those that `env` was made from.

    They are played in rounds of one episode to each instance, so short ones are not favoured.

    Args:
        max_steps: Stops an episode that has not ended by then, with a warning. The default is the time limit of a
            JAX environment, or else 100,000.
    """
    registry.check(env)
    if not hasattr(policy, "act"):
        raise TypeError(f"policy must have init_memory and act, as result.policy does, but is {type(policy).__name__}.")
    episodes = checks.count("episodes", episodes)
    default_cap = getattr(env, "max_episode_steps", None) or _STEP_CAP
    cap = checks.count("max_steps", default_cap if max_steps is None else max_steps)
    rounds: Any = _host_rounds if isinstance(env, HostEnv) else _compiled_rounds
    played = list(rounds(key_from(seed), policy, env, episodes, cap))
    returns, lengths, capped = (np.concatenate(column)[:episodes] for column in zip(*played, strict=True))
    if capped.any():
        warnings.warn(f"{capped.sum()} of {episodes} episodes were stopped at max_steps={cap}.", stacklevel=2)
    return Evaluation(returns=returns.astype(np.float64), lengths=lengths, capped=capped)


def key_from(seed: int) -> Key:
    return jax.random.key(np.uint32(checks.seed("seed", seed)))


def _host_rounds(key: Key, policy: Policy, env: HostEnv, episodes: int, cap: int) -> Iterator[tuple[np.ndarray, ...]]:
    # Other seeds than those that a run with this key trains on.
    seeds_key, key = jax.random.split(key)
    seeds = seeds_from(seeds_key, episodes + env.num_envs)
    with opened(env, size=min(episodes, env.num_envs), seed=seeds[0]) as now:
        for done in range(0, episodes, now.size):
            act_key, memory_key = jax.random.split(jax.random.fold_in(key, done))
            actor = Actor(act_key, policy, policy.init_memory(memory_key, now.size))
            now.reset(seeds[done : done + now.size])
            returns, lengths, running = now.returns, now.lengths, np.arange(now.size) < episodes - done
            while running.any() and lengths.max() < cap:
                try:
                    now.step(actor.act(now).action)
                except BadAction as error:
                    raise ValueError(*error.args) from None
                returns, lengths = np.where(running, now.returns, returns), np.where(running, now.lengths, lengths)
                running = running & ~now.finished
            yield returns, lengths, running


def _compiled_rounds(key: Key, policy: Policy, env: VectorEnv, episodes: int, cap: int) -> Iterator[tuple[Array, ...]]:
    rounds = -(-episodes // _MOST_AT_ONCE)
    width = -(-episodes // rounds)
    env = env.replace(spec=Spec(observation_space=env.observation_space, action_space=env.action_space, num_envs=width))
    return (_play(key, policy, env, cap) for key in jax.random.split(key, rounds))


@jax.jit
def _play(key: Key, policy: Policy, env: VectorEnv, cap: int) -> tuple[Array, Array, Array]:
    def unfinished(carry: tuple[Key, Episodes, PyTree, Array]) -> Array:
        _, episodes, _, running = carry
        return running.any() & (episodes.length.max() < cap)

    def step(carry: tuple[Key, Episodes, PyTree, Array]) -> tuple[Key, Episodes, PyTree, Array]:
        key, now, memory, running = carry
        key, act_key, step_key = jax.random.split(key, 3)
        decision = policy.act(act_key, memory, now.obs, first=now.length == 0, last_reward=now.last_reward)
        after, outcome = env.step(step_key, now, decision.action)
        ended = jnp.logical_or(outcome.terminated, outcome.truncated)
        return key, select(running, after, now), decision.memory, running & ~ended

    key, reset_key, memory_key = jax.random.split(key, 3)
    begin = (key, env.reset(reset_key), policy.init_memory(memory_key, env.num_envs), jnp.ones(env.num_envs, bool))
    _, episodes, _, running = jax.lax.while_loop(unfinished, step, begin)
    return episodes.total_reward, episodes.length, running
