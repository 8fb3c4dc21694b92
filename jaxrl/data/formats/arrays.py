"""The named arrays of an HDF5 or `.npz` file, which are [steps, ...] or [episodes, steps, ...]."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

from jaxrl.data.episodes import Episode, follows, rows
from jaxrl.data.formats.columns import FLAGS, NESTED, find_names, read_episodes
from jaxrl.data.formats.reading import Arrays, Options

EXTRA_COLUMNS = ("infos", "lengths")
_TRANSPOSE = "if the arrays are [steps, environments, ...], join the environments end to end"


def read(table: Mapping[str, Arrays | None], options: Options, source: object) -> list[Episode]:
    names = find_names(table)
    shapes = {ours: np.shape(leaves[0]) for ours, name in names.items() if (leaves := jax.tree.leaves(table[name]))}
    if not _is_stacked(shapes):
        return read_episodes(table, options, source, info=table.get("infos"))

    (count, width), columns = shapes["actions"][:2], {ours: table[name] for ours, name in names.items()}
    if shapes["obs"][1] == width + 1:
        columns["next_obs"] = rows(columns["obs"], np.s_[:, 1:])
        columns["obs"] = rows(columns["obs"], np.s_[:, :-1])
    for ours, column in columns.items():
        if odd := [leaf.shape for leaf in jax.tree.leaves(column) if leaf.shape[:2] != (count, width)]:
            raise ValueError(f"column {names[ours]!r} has shape {odd[0]}, not [{count} episodes, {width} steps, ...].")
    lengths = np.asarray(table["lengths"]) if "lengths" in table else _unpadded_lengths(columns, count, width)
    if lengths.shape != (count,) or not np.isin(lengths, range(1, width + 1)).all():
        raise ValueError(f"column 'lengths' must have a number from 1 to {width} for each of the {count} episodes.")
    if count > 1 and (lengths == width).all():  # Every episode fills its row, so the width is the limit.
        options = dataclasses.replace(options, limit=options.limit or width)

    is_real, is_last = np.arange(width) < lengths[:, None], np.arange(1, width + 1) == lengths[:, None]
    flat, ends = rows(columns, is_real), is_last[is_real]
    if "next_obs" in flat and not ends.all() and not follows(flat["next_obs"], _next_rows(flat["obs"]))[~ends].any():
        raise ValueError(f"no step follows the one before it on axis 1; {_TRANSPOSE}.")
    info = jax.tree.map(lambda leaf: leaf[is_real] if leaf.shape[:2] == is_real.shape else None, table.get("infos"))
    return read_episodes({names.get(ours, ours): flat[ours] for ours in flat}, options, source, info=info, ends=ends)


def _is_stacked(shapes: dict[str, tuple[int, ...]]) -> bool:
    """Rewards and flags show it, having one number for each step. Without them, the first two axes must match."""
    obs, actions = shapes.get("obs", ()), shapes.get("actions", ())
    if min(len(obs), len(actions)) < 2 or obs[1] - actions[1] not in (0, 1) or actions[1] < 2:
        return False
    scalars = [shape for ours, shape in shapes.items() if ours not in NESTED]
    return any(shape[:2] == actions[:2] for shape in scalars) if scalars else len(obs) > 2


def _unpadded_lengths(columns: dict[str, Arrays | None], count: int, width: int) -> np.ndarray:
    """An episode stops at its first flag, provided that only padding follows."""
    is_end = np.zeros((count, width), bool)
    for name in columns.keys() & {*FLAGS, "ends"}:
        is_end |= np.reshape(np.asarray(columns[name]), is_end.shape) != 0
    lengths = np.where(is_end.any(1), is_end.argmax(1) + 1, width)
    obs = np.concatenate([leaf.reshape(count, width, -1) for leaf in jax.tree.leaves(columns["obs"])], axis=2)
    moves = ((obs[:, 1:] != obs[:, :-1]) & ~np.isnan(obs[:, 1:])).any(2)
    # The row after the flag may be the final observation, so it may differ from the padding.
    if (goes_on := (moves & (np.arange(width - 1) > lengths[:, None])).any(1)).any():
        raise ValueError(f"episode {goes_on.argmax()} goes on after its flag; add a column 'lengths', or {_TRANSPOSE}.")
    if (is_padded := ~is_end.any(1) & ~obs[:, -2:].any((1, 2)) & obs.any((1, 2)) & (obs.shape[2] > 1)).any():
        raise ValueError(f"episode {is_padded.argmax()} ends in zeros, which may be padding; add a column 'lengths'.")
    return lengths


def _next_rows(tree: Arrays) -> Arrays:
    return jax.tree.map(lambda leaf: np.roll(leaf, -1, axis=0), tree)
