"""Which of a source's arrays a new learner takes, and whether the two fit."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxrl import spaces
from jaxrl.core import validate
from jaxrl.networks.pixels import is_bytes
from jaxrl.spaces import Spec, games
from jaxrl.storage.fingerprint import Table, differences
from jaxrl.training.warm_start import crossing, parts
from jaxrl.training.warm_start.parts import Kind, Leaf
from jaxrl.training.warm_start.source import Arrays, Source

# These change what a policy computes from the same arrays.
_OF_THE_INPUTS = ("critic_only", "feed_action", "feed_reward", "scale_bytes", "sets", "choose_from")
# These explain why arrays differ.
_OF_THE_SHAPES = (
    "hidden",
    "memory",
    "memory_size",
    "dueling",
    "network",
    "actor_network",
    "normalize_observations",
    "scale_free",
)
_OF_THE_CRITICS = ("critics", "critic_network", "shared_network", "shared_encoder")
_NEEDED = (Kind.WEIGHTS, Kind.OBSERVATIONS)


def taken(
    source: Source, leaves: Sequence[Leaf], spec: Spec, settings: Table, skip: Sequence[str], others: Sequence[str]
) -> dict[int, np.ndarray]:
    """By the index of the learner's leaf. `settings` are the new agent's, and `others` its parts beside the learner."""
    is_whole = takes_learner(source, leaves)
    squash, old_spec = crossing.squash_of(list(source.policy), source.settings), source.spec or spec
    offered = source.learner
    if not is_whole:
        boxes = old_spec.action_space, spec.action_space
        offered = crossing.as_learner(source.policy, leaves, *boxes, is_linear=squash == "clip")
    labels = [leaf.label for leaf in leaves if leaf.original is None and leaf.kind is not Kind.COUNTER]
    spare = [name for name in offered.keys() - {leaf.name for leaf in leaves} if parts.kind_of(name) in _NEEDED]
    parts.check_patterns("skip", skip, [*labels, *others, *map(parts.label_of, sorted(spare))])

    wanted = [leaf for leaf in leaves if leaf.original is None and leaf.kind is not Kind.COUNTER]
    wanted = [leaf for leaf in wanted if (is_whole or leaf.in_policy) and not parts.matches(leaf.label, skip)]
    found = list(_array_problems([leaf for leaf in wanted if leaf.kind is not Kind.OPTIMIZER], offered, is_whole))
    extra = [label for label in map(parts.label_of, sorted(spare)) if not parts.matches(label, skip)]
    found += [f"{label} is there, but not here" for label in extra]
    if found:
        more = f" (and {len(found) - 1} more arrays differ)" if len(found) > 1 else ""
        explained = _OF_THE_SHAPES + _OF_THE_CRITICS if is_whole else _OF_THE_SHAPES
        found = [*_setting_problems(source.settings, settings, explained), found[0] + more]
    found = [*_policy_problems(source, leaves, wanted, spec, settings), *found]
    if found:
        raise ValueError(
            f"init ({source.name}) does not fit this run: {'; '.join(found)}. Use the source's settings, or leave "
            "parts fresh with jaxrl.Init(source, skip=[...]) or --init-skip."
        )

    chosen = {leaf.index: leaf.name for leaf in wanted if leaf.name in offered and leaf.kind is not Kind.OPTIMIZER}
    chosen |= _optimizers(source, leaves, wanted, chosen) if is_whole else {}
    for leaf in (leaf for leaf in leaves if leaf.original in chosen):  # A target network follows its weights.
        has_own = leaf.kind is not Kind.OPTIMIZER and leaf.name in offered and offered[leaf.name].shape == leaf.shape
        chosen.setdefault(leaf.index, leaf.name if has_own else chosen[leaf.original or 0])
    if not chosen:
        raise ValueError(f"init ({source.name}) has nothing that this agent takes.")
    if (is_whole or squash != "clip") and _has_head(leaves, wanted):
        _warn_of_bounds(old_spec.action_space, spec.action_space)
    return {index: _convert(offered[name], leaves[index]) for index, name in sorted(chosen.items())}


def takes_learner(source: Source, leaves: Sequence[Leaf]) -> bool:
    """Whether the source has a learner of this algorithm, and not just a policy for it."""
    return bool(source.learner) and _layout(source.learner) == _layout([leaf.name for leaf in leaves])


def is_head(leaf: Leaf) -> bool:
    return bool(leaf.in_policy) and bool({"head", "head_0"} & set(leaf.name.split("/")))


def _layout(names: Sequence[str] | Arrays) -> set[str]:
    """Equal for the learners of one algorithm, or of its variants."""
    owners = {parts.owner_of(name) for name in names if parts.kind_of(name) is Kind.WEIGHTS}
    return owners or {name.split("/")[0] for name in names}


def _has_head(leaves: Sequence[Leaf], wanted: Sequence[Leaf]) -> bool:
    return all(leaf in wanted for leaf in leaves if is_head(leaf) and not crossing.is_optional(leaf))


def _array_problems(wanted: Sequence[Leaf], offered: Arrays, is_whole: bool) -> Iterator[str]:
    for leaf in wanted:
        if leaf.name in offered:
            if (shape := offered[leaf.name].shape) != leaf.shape:
                yield f"{leaf.label} has the shape {shape} there, but {leaf.shape} here"
        elif leaf.kind in _NEEDED if is_whole else not crossing.is_optional(leaf):
            yield f"{leaf.label} is here, but not there"


def _setting_problems(there: Table, here: Table, names: Sequence[str]) -> Iterator[str]:
    for name in (name for name in names if name in there and name in here):
        yield from differences(there[name], here[name], name)


def _policy_problems(
    source: Source, leaves: Sequence[Leaf], wanted: Sequence[Leaf], spec: Spec, settings: Table
) -> Iterator[str]:
    """What would make the same arrays act differently. It does not matter for parts that are skipped."""
    old_spec = source.spec or spec
    if any("mlp" in leaf.name.split("/") for leaf in wanted):
        yield from _setting_problems(source.settings, settings, ["activation"])
    torso = [leaf for leaf in leaves if leaf.in_policy and leaf.kind is Kind.WEIGHTS and not is_head(leaf)]
    if all(leaf in wanted for leaf in torso):
        yield from _setting_problems(source.settings, settings, _OF_THE_INPUTS)
        unseen = [*source.settings.get("critic_only", ()), *settings.get("critic_only", ()), games.KEY]
        old, new = (_outline("obs", spaces.without(each.observation_space, unseen)) for each in (old_spec, spec))
        yield from differences(old, new)
    if _has_head(leaves, wanted):
        yield from differences(_outline("action", old_spec.action_space), _outline("action", spec.action_space))
        there = crossing.squash_of(list(source.policy), source.settings)
        here = crossing.squash_of([name for leaf in leaves for name in leaf.in_policy], settings)
        if there != here and isinstance(old_spec.action_space, Box) and isinstance(spec.action_space, Box):
            yield f"the actor's head bounds its actions by {there} there, but by {here} here"


def _outline(name: str, space: Space) -> dict[str, str]:
    """Without a box's bounds, which other physics may change."""

    def text(part: Space) -> str:
        return (
            f"a Box of {'bytes of ' if is_bytes(part) else ''}shape {part.shape}"
            if isinstance(part, Box)
            else str(part)
        )

    return {validate.leaf_name(name, path): text(part) for path, part in spaces.innermost(space)[0]}


def _optimizers(
    source: Source, leaves: Sequence[Leaf], wanted: Sequence[Leaf], chosen: dict[int, str]
) -> dict[int, str]:
    """Each is taken whole or not at all: zero moments under an old step count would make the first steps too large."""
    found: dict[int, str] = {}
    for owner in {parts.owner_of(leaf.name) for leaf in wanted if leaf.kind is Kind.OPTIMIZER}:
        own = [leaf for leaf in leaves if parts.owner_of(leaf.name) == owner]
        weights = [leaf for leaf in own if leaf.kind is Kind.WEIGHTS and leaf.original is None]
        here = {leaf.name: leaf.shape for leaf in own if leaf.kind is Kind.OPTIMIZER}
        theirs = (name for name in source.learner if parts.kind_of(name) is Kind.OPTIMIZER)
        there = {name: source.learner[name].shape for name in theirs if parts.owner_of(name) == owner}
        if there == here and all(x.index in chosen and not parts.matches(x.label, source.frozen) for x in weights):
            found |= {leaf.index: leaf.name for leaf in own if leaf.kind is Kind.OPTIMIZER}
    return found


def _warn_of_bounds(there: Space, here: Space) -> None:
    if not spaces.are_alike(there, here):
        warnings.warn(f"init acted in {there}, so its actions are now stretched to {here}.", stacklevel=6)


def _convert(array: object, leaf: Leaf) -> np.ndarray:
    plain = np.asarray(array)
    # NumPy's files do not know bfloat16.
    return plain.view(leaf.dtype) if plain.dtype.type is np.void else plain.astype(leaf.dtype)
