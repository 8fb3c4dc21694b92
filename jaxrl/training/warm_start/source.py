"""A result, a folder or a policy as named arrays and settings. A folder needs neither its code nor its environment."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import jax

from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.agents.common.recurrent import RecurrentPolicy
from jaxrl.core.types import Array
from jaxrl.interfaces.protocols import KnowsSpaces, Policy
from jaxrl.spaces import Spec, games
from jaxrl.storage import array_names
from jaxrl.storage.fingerprint import Table, describe
from jaxrl.storage.run_config import RunConfig
from jaxrl.storage.run_folder import RunFolder
from jaxrl.system.files import absolute
from jaxrl.training.results import Result

Arrays: TypeAlias = dict[str, Array]

REPLAY = ("replay/", "recorded/")  # What the names of its arrays begin with.
_POLICY_FILES = ("policy.npz", "best.npz")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """Arrays have their stored names.

    Attributes:
        learner: Empty if there is only a policy.
        replay: Empty if there is none, or if it is not wanted.
        state: All of the run's, among which is what the agent keeps beside its learner and its replay.
        settings: The agent's, as far as they are known, in the form that `describe` gives.
        frozen: The parts that were frozen in its run.
    """

    name: str
    spec: Spec | None
    policy: Arrays
    learner: Arrays
    replay: Arrays
    state: Arrays
    settings: Table
    frozen: Sequence[str] = ()


def read(source: object, *, with_replay: bool) -> Source:
    if isinstance(source, str | os.PathLike):
        return _of_path(absolute(source), with_replay)
    if isinstance(source, Result):
        return _of_result(source, with_replay)
    if isinstance(source, type) or not isinstance(source, Policy):
        advice = "; of a sweep, choose one member(...)" if hasattr(source, "member") else ""
        raise TypeError(f"init must be a result, a run's folder or a policy, but is a {type(source).__name__}{advice}.")
    arrays, spec = array_names.flatten(source), source.spec if isinstance(source, KnowsSpaces) else None
    return Source(name="policy", spec=spec, policy=arrays, learner={}, replay={}, state={}, settings=of_policy(source))


def folder_of(path: Path) -> RunFolder:
    return RunFolder(path.parent if path.name in _POLICY_FILES else path)


def of_policy(policy: Policy) -> Table:
    """The settings that a policy shows of its agent."""
    parts = jax.tree.leaves(policy, is_leaf=lambda node: isinstance(node, NetworkPolicy))
    if (first := next((part for part in parts if isinstance(part, NetworkPolicy)), None)) is None:
        return {}
    model = first.model
    found: Table = {"hidden": model.mlp.hidden, "activation": model.mlp.activation}
    found |= {"normalize_observations": first.obs_stats is not None, "squash": getattr(model.head, "squash", "tanh")}
    found |= {"scale_bytes": model.scale_bytes}
    if first is policy:
        found |= {"critic_only": tuple(key for key in model.withheld if key != games.KEY)}
    if isinstance(first, RecurrentPolicy):
        found |= {"feed_action": first.feed.action, "feed_reward": first.feed.reward}
    return describe(found)


def under(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _of_result(result: Result, with_replay: bool) -> Source:
    if result.policy is None:
        raise ValueError("init is a result that has no policy yet.")
    if result.state is None and result.folder is not None:  # A member of a sweep.
        return _of_path(absolute(result.folder), with_replay)
    state = array_names.flatten(result.state and result.state.agent)
    return _of_run(result._config, array_names.flatten(result.policy), state, with_replay)


def _of_path(path: Path, with_replay: bool) -> Source:
    folder = folder_of(path)
    saved, is_whole = folder.config(), folder.path == path
    if (policy := folder.policy_arrays("policy" if is_whole else path.stem)) is None:
        raise ValueError(f"init is {path}, but that run has no {'policy' if is_whole else path.name} yet.")
    checkpoint = folder.latest_arrays() if is_whole else None
    return _of_run(saved, policy[0], checkpoint[1] if checkpoint else {}, with_replay)


def _of_run(saved: RunConfig, policy: Arrays, state: Arrays, with_replay: bool) -> Source:
    return Source(
        name=saved.agent.name,
        spec=saved.spec,
        policy=policy,
        learner=under("learner/", state),
        replay=under("replay/", state) if with_replay else {},
        state={name: array for name, array in state.items() if not name.startswith(REPLAY)},
        settings=saved.agent.described,
        frozen=saved.init["frozen"] if saved.init else (),
    )
