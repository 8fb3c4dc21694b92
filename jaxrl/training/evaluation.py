"""Measuring a policy's return."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import checks
from jaxrl.core.arrays import select
from jaxrl.core.protocols import Policy
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs import vector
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
    policy: Policy, env: VectorEnv, *, episodes: int = 100, seed: int = 0, max_steps: int | None = None
) -> Evaluation:
    """Play `episodes` episodes on fresh instances of the task.

    Each instance plays exactly one, so short episodes are not favoured, and `env.num_envs` makes no difference.

    Args:
        max_steps: Stops an episode that has not ended by then, with a warning. The default is the environment's
            time limit, or 100,000 if it has none.
    """
    vector.check(env)
    if not hasattr(policy, "act"):
        raise TypeError(f"policy must have init_memory and act, as result.policy does, but is {type(policy).__name__}.")
    episodes = checks.count("episodes", episodes)
    cap = checks.count("max_steps", (env.max_episode_steps or _STEP_CAP) if max_steps is None else max_steps)
    rounds = -(-episodes // _MOST_AT_ONCE)
    width = -(-episodes // rounds)
    env = env.replace(spec=Spec(observation_space=env.observation_space, action_space=env.action_space, num_envs=width))

    played = [_play(key, policy, env, cap) for key in jax.random.split(key_from(seed), rounds)]
    returns, lengths, capped = (np.concatenate(column)[:episodes] for column in zip(*played, strict=True))
    if capped.any():
        warnings.warn(f"{capped.sum()} of {episodes} episodes were stopped at max_steps={cap}.", stacklevel=2)
    return Evaluation(returns=returns.astype(np.float64), lengths=lengths, capped=capped)


def key_from(seed: int) -> Key:
    return jax.random.key(np.uint32(checks.seed("seed", seed)))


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
