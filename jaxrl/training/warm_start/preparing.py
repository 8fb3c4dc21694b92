"""From `init=` to what a run starts with, and to the record that its folder keeps of that."""

import dataclasses
import hashlib
import os
from collections.abc import Sequence

import numpy as np

from jaxrl.agents.common.capabilities import capabilities
from jaxrl.core.files import absolute
from jaxrl.core.spaces import Spec
from jaxrl.core.types import PyTree
from jaxrl.loop.transfer import Transfer
from jaxrl.storage import run_config
from jaxrl.storage.fingerprint import describe, fields_of
from jaxrl.storage.run_config import Table
from jaxrl.storage.run_folder import RunFolder
from jaxrl.training.warm_start import crossing, matching, old_replay, parts, source
from jaxrl.training.warm_start.options import Init, InitSource
from jaxrl.training.warm_start.parts import Kind, Leaf
from jaxrl.training.warm_start.report import InitReport


@dataclasses.dataclass(frozen=True, kw_only=True)
class WarmStart:
    """`record` goes into the run's settings."""

    transfer: Transfer
    record: Table


def prepared(
    init: Init | InitSource | None, agent: PyTree, spec: Spec, out: str | os.PathLike[str] | None
) -> tuple[PyTree, WarmStart | None]:
    """The agent, with any settings that must follow the source's; and what it takes. Nothing is written."""
    if init is None:
        return agent, None
    init = init if isinstance(init, Init) else Init(init)
    path = absolute(init.source) if isinstance(init.source, str | os.PathLike) else None
    asked = {"path": path and str(path), "replay": init.replay, "skip": list(init.skip), "freeze": list(init.freeze)}
    if path is not None and out is not None:
        if source.folder_of(path).path.resolve() == (folder := RunFolder(out)).path.resolve():
            raise ValueError(f"init and out are both {folder.path}; choose a new out, or resume without init.")
        # A run that is under way does not depend on a source that has since gone, or been trained further.
        if folder.checkpoint_steps() and (record := folder.settings()["record"].get("init", {})).get("asked") == asked:
            agent = _with(agent, record["adopted"])
            return agent, WarmStart(transfer=resumed(record, agent, spec), record=record)

    old = source.read(init.source, with_replay=init.replay)
    agent = agent if old.saved is None else run_config.as_trained(agent, old.saved)
    leaves, shown = parts.traced(agent, spec)
    adopted = _adopted(old, agent, leaves, init.skip)
    arrays = matching.taken(old, leaves, spec, describe(fields_of(agent)) | shown | adopted, init.skip)
    replay = old_replay.steps_to_copy(old, agent, spec) if init.replay else None
    frozen = _frozen(leaves, init.freeze)

    listed = [leaf for leaf in leaves if leaf.original is None and leaf.kind is not Kind.COUNTER]
    every = {leaf.label: leaf.index in arrays for leaf in listed}
    every |= {"replay": init.replay} if capabilities(agent).replay else {}
    report = InitReport(
        source=old.name,
        taken=tuple(parts.shortest([label for label, is_taken in every.items() if is_taken], every)),
        fresh=tuple(parts.shortest([label for label, is_taken in every.items() if not is_taken], every)),
        frozen=tuple(parts.shortest([leaves[index].label for index in frozen], every)),
        replay_steps=0 if replay is None else int(np.sum(replay.valid)),
        adopted=adopted,
    )
    checksum = hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).hexdigest()[:16]
    record = describe(vars(report)) | {"checksum": checksum, "asked": asked}
    return _with(agent, adopted), WarmStart(
        transfer=Transfer(arrays=arrays, frozen=frozen, replay=replay), record=record
    )


def resumed(record: Table, agent: PyTree, spec: Spec) -> Transfer:
    """For a run that has a checkpoint, which has all but the marks on its frozen arrays."""
    return Transfer(
        arrays={}, frozen=_frozen(parts.traced(agent, spec)[0], record["frozen"]) if record["frozen"] else ()
    )


def _adopted(old: source.Source, agent: PyTree, leaves: Sequence[Leaf], skip: Sequence[str]) -> dict[str, str]:
    """A head that is taken goes on bounding its actions as it did."""
    squash = crossing.squash_of(list(old.policy), old.settings)
    has_head = not any(parts.matches(leaf.label, skip) for leaf in leaves if matching.is_head(leaf))
    is_other = fields_of(agent).get("squash") in {"tanh", "clip"} - {squash}
    return {"squash": squash} if has_head and is_other else {}


def _with(agent: PyTree, settings: dict[str, str]) -> PyTree:
    return agent.replace(**settings) if settings else agent


def _frozen(leaves: Sequence[Leaf], patterns: Sequence[str]) -> tuple[int, ...]:
    possible = [leaf for leaf in leaves if leaf.can_freeze and leaf.original is None]
    parts.check_patterns("freeze", patterns, [leaf.label for leaf in possible])
    acting = [leaf for leaf in possible if leaf.in_policy and leaf.kind is Kind.WEIGHTS]
    if acting and all(parts.matches(leaf.label, patterns) for leaf in acting):
        patterns = [*patterns, parts.OBSERVATIONS]  # Or a frozen policy would still change its actions.
    return tuple(leaf.index for leaf in possible if parts.matches(leaf.label, patterns))
