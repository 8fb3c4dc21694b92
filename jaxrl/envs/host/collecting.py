"""Collecting a rollout from Python environments."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrl.core.rollout import Rollout, with_start_memory
from jaxrl.core.types import PyTree
from jaxrl.envs import info
from jaxrl.envs.host.acting import Actor, NumpyActor
from jaxrl.envs.host.episodes import HostEpisodes
from jaxrl.envs.host.pool import Outcome, Pool
from jaxrl.envs.host.workers import Workers
from jaxrl.interfaces import value_checks
from jaxrl.spaces import Spec

_BEFORE = ("obs", "first", "last_rewards")
_COLUMNS = (*_BEFORE, "next_obs", "info", "rewards", "member_rewards", "terminated", "truncated", "valid")


class _Ending(NamedTuple):
    time: int
    total_reward: float
    length: int
    info: dict[str, float]


def collect(
    episodes: HostEpisodes, actor: Actor, length: int, check_time: Callable[[], None] = lambda: None
) -> tuple[Rollout, np.ndarray, info.Values]:
    """Take `length` steps in every instance, with a new actor for a rollout of that length.

    Returns:
        The rollout; the number of episodes that ended with their mean return and length, 0 if there were none; and
        the totals of what `info` held at their ends.
    """
    start = actor.memory
    if isinstance(episodes.pool, Workers) and isinstance(actor, NumpyActor) and actor.program.is_row_wise:
        (columns, logged), endings = _play_in_workers(episodes.pool, episodes, actor, length, check_time)
        kept = actor.kept(logged)
    else:
        columns, endings = _play(episodes, actor, length, check_time)
        kept = actor.kept()
    kept["memory"] = with_start_memory(kept["memory"], start)
    means = np.mean([(each.total_reward, each.length) for each in endings], axis=0) if endings else [0, 0]
    rollout = Rollout(**dict(zip(_COLUMNS, columns, strict=True)), **kept)
    totals = info.totals_of_numbers([each.info for each in endings], episodes.info_keys)
    return rollout, np.array([len(endings), *means], np.float32), totals


def _play(
    episodes: HostEpisodes, actor: Actor, length: int, check_time: Callable[[], None]
) -> tuple[PyTree, list[_Ending]]:
    rows, endings = [], []
    for time in range(length):
        check_time()
        before = episodes.obs, episodes.first, episodes.last_rewards
        after = episodes.step(actor.act(episodes))
        outcome = after.rewards, after.member_rewards, after.terminated, after.truncated, after.valid
        rows.append((*before, episodes.tree(after.next_obs), _info(after, episodes.info_keys), *outcome))
        for i in episodes.finished.nonzero()[0]:
            endings.append(_Ending(time, episodes.returns[i], episodes.lengths[i], after.infos.get(int(i), {})))
    return jax.tree.map(lambda *steps: np.array(steps), *rows), endings


def _info(outcome: Outcome, keys: tuple[str, ...]) -> dict[str, PyTree] | None:
    """For `Rollout.info`: NaN where a step lacks a key, and 0 on padding steps."""
    if not keys and outcome.whole_infos is None:
        return None
    found = info.stacked(outcome.infos, keys, len(outcome.valid))
    chosen = info.nested({key: np.where(outcome.valid, found[key], 0).astype(np.float32) for key in keys})
    return chosen if outcome.whole_infos is None else chosen | {info.WHOLE: outcome.whole_infos}


@dataclasses.dataclass
class _Share:
    """A worker's part of a rollout, up to `time`. `columns` are [T, B, ...], and `state` is [B, ...]."""

    time: int
    error: value_checks.InvalidValueError | None = None
    columns: PyTree = None
    state: PyTree = None
    endings: list[_Ending] = dataclasses.field(default_factory=list)


def _play_in_workers(
    workers: Workers, episodes: HostEpisodes, actor: NumpyActor, length: int, check_time: Callable[[], None]
) -> tuple[PyTree, list[_Ending]]:
    """Each worker acts for its own instances, so none waits for another before the rollout's end."""

    def order(rows: slice) -> PyTree:
        own = jax.tree.map(lambda x: x[rows], episodes.state)
        return episodes.spec, episodes.info_keys, own, actor.share(rows, episodes.size), length

    shares: list[_Share] = workers.call(_play_share, order, check_time)
    if failed := [(share.time, share.error) for share in shares if share.error]:
        # The one that a single process would have met first.
        places = [*value_checks.OF_OUTCOME, *value_checks.names_of_decisions(episodes.spec)]
        actor.time, error = min(failed, key=lambda each: (each[0], places.index(each[1].quantity)))
        raise error
    episodes.state, actor.memory = jax.tree.map(lambda *x: np.concatenate(x), *(share.state for share in shares))
    endings = sorted((ending for share in shares for ending in share.endings), key=lambda ending: ending.time)
    return jax.tree.map(lambda *x: np.concatenate(x, axis=1), *(share.columns for share in shares)), endings


def _play_share(
    pool: Pool, spec: Spec, info_keys: tuple[str, ...], state: PyTree, acting: PyTree, length: int
) -> _Share:
    episodes, actor = HostEpisodes(pool, spec, info_keys), NumpyActor(*acting)
    episodes.state = state
    try:
        columns, endings = _play(episodes, actor, length, lambda: None)
    except value_checks.InvalidValueError as error:
        return _Share(actor.time, error)
    return _Share(length, None, (columns, actor.columns()), (episodes.state, actor.memory), endings)
