"""Measuring a policy's return."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.arrays import select
from jaxrl.core import modes, validate
from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs import info, registry
from jaxrl.envs.evaluation_checks import MOST_AT_ONCE, check_policy, key_from, step_cap
from jaxrl.envs.host.env import PythonEnv, opened, seeds_from
from jaxrl.envs.policy_functions import PolicyFunction, actions_of, actor, is_function
from jaxrl.envs.registry import Env
from jaxrl.envs.vector import EpisodeState, JaxEnv
from jaxrl.interfaces import value_checks
from jaxrl.interfaces.protocols import Decision, Policy

# From the episodes that have ended and the steps of the present round, to whether to stop.
Watch: TypeAlias = Callable[[int, int], bool]

_STEPS_PER_CALL = 500  # Ctrl-C and a `Watch` are answered between compiled calls.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One entry for each episode.

    Attributes:
        returns: The undiscounted sum of its rewards.
        lengths: Its steps.
        capped: Whether `max_steps` stopped it before it ended.
        info: For each of `info_keys`, and for `is_success` if the environment gives it, the value at its last step.
            It is NaN where that step had none.
    """

    returns: np.ndarray
    lengths: np.ndarray
    capped: np.ndarray
    info: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def success_rate(self) -> float | None:
        """The share of the episodes that ended with `info["is_success"]` true; `None` if none had that key."""
        return float(np.nan_to_num(self.info[info.SUCCESS]).mean()) if info.SUCCESS in self.info else None

    def __repr__(self) -> str:
        text = f"return {self.mean_return:.4g} ± {self.returns.std():.3g} over {len(self.returns)} episodes"
        return (
            f"Evaluation({text})"
            if self.success_rate is None
            else f"Evaluation({text}, success {self.success_rate:.0%})"
        )


def info_means(score: Evaluation, keys: Sequence[str]) -> dict[str, float]:
    """The success rate, if there is one, and the mean of each key, under the names of the history's columns."""
    means = {} if score.success_rate is None else {info.SUCCESS_RATE: score.success_rate}
    for key in keys:
        known = score.info[key][~np.isnan(score.info[key])]
        means[info.column(key)] = float(known.mean()) if len(known) else np.nan
    return means


def evaluate(
    policy: Policy | PolicyFunction,
    env: Env,
    *,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    info_keys: Sequence[str] = (),
) -> Evaluation:
    """Play `episodes` episodes on fresh instances of the task, or on those that `env` was made from.

    They are played in rounds of one episode to each instance, so short ones are not favoured.

    Args:
        policy: An agent's; or any Python function from one observation to an action, such as a heuristic.
        max_steps: Stops an episode that has not ended by then, with a warning. The default is the time limit of a
            JAX environment, or else 100,000.
        info_keys: Keys of the environment's `info` to report, each of one number. "a.b" is the key b within a.

    Raises:
        ValueError: An observation, an action, a reward or a flag is NaN or infinite.
    """
    return watched_evaluation(
        policy, env, episodes=episodes, seed=seed, max_steps=max_steps, info_keys=info_keys, watch=lambda *_: False
    )


@modes.on_host()
def watched_evaluation(
    policy: Policy | PolicyFunction,
    env: Env,
    *,
    episodes: int,
    seed: int,
    max_steps: int | None = None,
    info_keys: Sequence[str] = (),
    watch: Watch,
) -> Evaluation:
    """`evaluate`, until `watch` asks to stop. The round that this cuts short counts only if it is the first."""
    registry.check(env)
    if not is_function(policy):
        check_policy(policy, env)
    episodes, env = validate.size("episodes", episodes), info.reporting(env, info_keys)
    cap = step_cap(env, max_steps)
    rounds: Any = _host_rounds if isinstance(env, PythonEnv) else _compiled_rounds
    played: list[_Round] = []
    done = 0
    with contextlib.closing(rounds(key_from(seed), policy, env, episodes, cap)) as stages:
        for now in stages:
            steps = int(now.lengths.max())
            if steps >= cap or not now.running.any():
                played.append(now)
                done += len(now.running)
            elif watch(done + int((~now.running[: episodes - done]).sum()), steps):
                played, cap = played or [now], cap if played else steps
                break
    returns, lengths, capped, finals = jax.tree.map(lambda *column: np.concatenate(column)[:episodes], *played)
    finals = {key: np.where(np.isfinite(values), values, np.nan).astype(np.float64) for key, values in finals.items()}
    absent = [key for key, values in finals.items() if np.isnan(values).all()]
    for key in (key for key in absent if key in env._info_keys):
        warnings.warn(info.absence(key), stacklevel=4)
    finals = {key: values for key, values in finals.items() if key in env._info_keys or key not in absent}
    if capped.any():
        warnings.warn(f"{capped.sum()} of {len(capped)} episodes were stopped at max_steps={cap}.", stacklevel=4)
    return Evaluation(returns=returns.astype(np.float64), lengths=lengths, capped=capped, info=finals)


class _Round(NamedTuple):
    """One episode in each instance, so far."""

    returns: np.ndarray
    lengths: np.ndarray
    running: np.ndarray
    info: dict[str, np.ndarray]


def _host_rounds(
    key: Key, policy: Policy | PolicyFunction, env: PythonEnv, episodes: int, cap: int
) -> Iterator[_Round]:
    # Other seeds than those that a run with this key trains on.
    seeds_key, key = jax.random.split(key)
    seeds = seeds_from(seeds_key, episodes + env.num_envs)
    with opened(env, size=min(episodes, env.num_envs), seed=seeds[0], every_info=True) as now:
        for done in range(0, episodes, now.size):
            now.reset(seeds[done : done + now.size])
            act = actor(jax.random.fold_in(key, done), policy, now)
            returns, lengths, running = now.returns, now.lengths, np.arange(now.size) < episodes - done
            latest = info.stacked({}, env._info_keys, now.size)
            while running.any() and lengths.max() < cap:
                found = info.stacked(now.step(act(running)).infos, env._info_keys, now.size)
                latest = {key: np.where(running, found[key], latest[key]) for key in found}
                returns, lengths = np.where(running, now.returns, returns), np.where(running, now.lengths, lengths)
                if not np.isfinite(returns).all():
                    raise value_checks.InvalidValueError("reward")
                running = running & ~now.finished
                yield _Round(returns, lengths, running, latest)


def _compiled_rounds(
    key: Key, policy: Policy | PolicyFunction, env: JaxEnv, episodes: int, cap: int
) -> Iterator[_Round]:
    rounds = -(-episodes // MOST_AT_ONCE)
    width = -(-episodes // rounds)
    env = env.resized(width)
    for round_key in jax.random.split(key, rounds):
        begin_key, steps_key = jax.random.split(round_key)
        now = Playing.begin(begin_key, _Given(action=None) if is_function(policy) else policy, env)
        play: Callable[..., Playing] = _play_function if is_function(policy) else _play
        for begin in range(0, cap, _STEPS_PER_CALL):
            now = play(steps_key, now, policy, env, min(begin + _STEPS_PER_CALL, cap))
            now.check(env)
            returns, lengths, running, latest = jax.device_get(
                (now.episodes.total_reward, now.episodes.length, now.running, now.info)
            )
            if not now.has_success:
                latest[info.SUCCESS] = np.full(width, np.nan)
            yield _Round(returns, lengths, running, latest)
            if not running.any():
                break


class Playing(Record):
    """Episodes that are played to their ends.

    Attributes:
        raised: What `value_checks.first_raised` found at the latest step.
        info: The reported values at each episode's latest step. `has_success` says if `is_success` is a real one.
    """

    episodes: EpisodeState
    memory: PyTree
    running: Array
    raised: Array
    info: dict[str, Array]
    has_success: Array

    @staticmethod
    @jax.jit
    def begin(key: Key, policy: Policy, env: JaxEnv) -> "Playing":
        reset_key, memory_key = jax.random.split(key)
        memory, running = policy.init_memory(memory_key, env.num_envs), jnp.ones(env.num_envs, bool)
        return Playing(
            episodes=env.reset(reset_key),
            memory=memory,
            running=running,
            raised=jnp.array(-1, int),
            info=dict.fromkeys((info.SUCCESS, *env._info_keys), jnp.zeros(env.num_envs, jnp.float32)),
            has_success=jnp.array(False),
        )

    @jax.jit
    def step(self, key: Key, policy: Policy, env: JaxEnv) -> "Playing":
        (act_key, step_key), now = jax.random.split(key), self.episodes
        decision = policy.act(act_key, self.memory, now.obs, first=now.length == 0, last_reward=now.last_reward)
        after, outcome = env.step(step_key, now, decision.action)
        flags = value_checks.of_decisions(env.spec, now.obs, decision.action) + value_checks.of_outcome(outcome)
        found = info.arrays_in(outcome.info, env._info_keys, self.running.shape)
        return Playing(
            episodes=select(self.running, after, now),
            memory=decision.memory,
            running=self.running & ~jnp.logical_or(outcome.terminated, outcome.truncated),
            raised=value_checks.first_raised(flags, self.running),
            info=select(self.running, self.info | found, self.info),
            has_success=jnp.array(info.SUCCESS in found),
        )

    def check(self, env: JaxEnv) -> None:
        if (place := int(self.raised)) >= 0:
            raise value_checks.InvalidValueError(
                [*value_checks.names_of_decisions(env.spec), *value_checks.OF_OUTCOME][place]
            )


@jax.jit
def _play(key: Key, now: Playing, policy: Policy, env: JaxEnv, until: int) -> Playing:
    def is_unfinished(now: Playing) -> Array:
        return now.running.any() & (now.episodes.length.max() < until) & (now.raised < 0)

    def step(now: Playing) -> Playing:
        return now.step(jax.random.fold_in(key, now.episodes.length.max()), policy, env)

    return jax.lax.while_loop(is_unfinished, step, now)


def _play_function(key: Key, now: Playing, function: PolicyFunction, env: JaxEnv, until: int) -> Playing:
    """`_play` as a Python loop. The same seed gives the same episodes, so a heuristic meets what a policy does."""
    while True:
        obs, lengths, running, raised = jax.device_get((now.episodes.obs, now.episodes.length, now.running, now.raised))
        if not running.any() or lengths.max() >= until or raised >= 0:
            return now
        given = _Given(action=actions_of(function, env.action_space, obs, running))
        now = now.step(jax.random.fold_in(key, lengths.max()), given, env)


class _Given(Record):
    """A policy whose actions have been chosen already."""

    action: PyTree

    def init_memory(self, key: Key, num_envs: int) -> None:
        return None

    def act(self, key: Key, memory: PyTree, obs: PyTree, **context: Array | None) -> Decision:
        return Decision(action=self.action, memory=memory, extras=None)
