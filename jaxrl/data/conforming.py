"""Between a data set and the spaces that an agent works in."""

import dataclasses
import hashlib
import warnings
from collections.abc import Sequence
from typing import get_args

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from jaxrl import spaces
from jaxrl.core.steps import Steps
from jaxrl.core.types import PyTree, Table
from jaxrl.data.episodes import Dataset, Episode, as_dataset, joined, rows
from jaxrl.data.unflattening import KeyOrder, unflattened
from jaxrl.spaces import Spec, host_arrays


def unflatten(data: Sequence[Episode], spec: Spec, *, key_order: KeyOrder) -> Dataset:
    """Episodes whose flattened observations and actions have the structure of their spaces again.

    Training does this by itself, unless the values could be in either key order.

    Args:
        spec: The spaces, such as `env.spec`.
        key_order: How a `Dict` was flattened: "sorted" as by RLlib, or "declared" as by Gymnasium.
    """
    if key_order not in get_args(KeyOrder):
        raise ValueError(f'key_order must be "sorted" or "declared", but is {key_order!r}.')

    def restore(episode: Episode) -> Episode:
        obs = unflattened("obs", spec.observation_space, episode.obs, allow_one_hot=True, key_order=key_order)
        actions = unflattened("actions", spec.action_space, episode.actions, allow_one_hot=False, key_order=key_order)
        return dataclasses.replace(episode, obs=obs, actions=actions)

    return Dataset(map(restore, as_dataset("data", data)), spec=spec)


def conform(steps: Steps, spec: Spec) -> Steps:
    """Steps in the spaces' shapes and dtypes. Actions beyond their bounds are clipped, as an environment would."""

    def fitted(name: str, space: Space, value: PyTree) -> PyTree:
        leaves = []
        for where, leaf, part in shaped_parts(name, space, value, size):
            array = host_arrays.in_dtype(where, leaf, part)
            if name == "actions" and isinstance(leaf, Box):
                given, array = array, np.clip(array, leaf.low, leaf.high).astype(array.dtype)
                if not np.allclose(given, array):
                    warnings.warn(f"{where} go beyond {leaf}, so they are clipped.", stacklevel=2)
            leaves.append(array)
        return spaces.innermost(space)[1].unflatten(leaves)

    size, seen = len(steps), spec.observation_space
    if [part.shape[1:] for part in jax.tree.leaves(steps.obs)] != [leaf.shape for _, leaf in spaces.innermost(seen)[0]]:
        # Together, so that both are unflattened in one key order.
        both = unflattened("the data's obs", seen, joined([steps.obs, steps.next_obs]), allow_one_hot=True)
        steps = steps.replace(obs=rows(both, slice(size)), next_obs=rows(both, slice(size, None)))
    obs, next_obs = (fitted(name, seen, getattr(steps, name)) for name in ("obs", "next_obs"))
    for (name, space, now), after in zip(
        spaces.unpack("obs", spec.observation_space, obs), jax.tree.leaves(next_obs), strict=True
    ):
        if (axis := spaces.stack_axis(space)) is not None:
            host_arrays.check_slides(name, axis, now, after, np.ones(len(steps), bool))
    actions = fitted("actions", spec.action_space, steps.actions)
    return steps.replace(obs=obs, next_obs=next_obs, actions=actions)


def shaped_parts(name: str, space: Space, value: PyTree, size: int) -> list[tuple[str, Space, np.ndarray]]:
    """The name, the space and the `size` rows of each innermost part of "obs", "next_obs" or "actions"."""
    label = f"the data's {name}"
    value = unflattened(label, space, value, allow_one_hot=name != "actions")
    parts = spaces.unpack(label, space, value)
    return [(where, leaf, host_arrays.copied(where, part, (size, *leaf.shape), leaf)) for where, leaf, part in parts]


def spec_of(data: Dataset) -> Spec:
    """The data set's own, or a guess, with a warning."""
    if data.spec is not None:
        return data.spec
    steps = data.flatten()

    def observed(now: np.ndarray, after: np.ndarray) -> Space:
        if now.ndim == 1 and now.dtype.kind != "f":
            return taken(np.concatenate([now, after]))
        return Box(0, 255, now.shape[1:], np.uint8) if now.dtype == np.uint8 else Box(-np.inf, np.inf, now.shape[1:])

    def taken(values: np.ndarray) -> Space:
        if values.dtype.kind == "f":
            return Box(np.array(values.min(0), np.float32), np.array(values.max(0), np.float32))
        start = np.minimum(values.min(0).astype(int), 0)
        sizes = values.max(0).astype(int) - start + 1
        if values.shape[1:] in ((), (1,)):
            return Discrete(sizes.item(), start=start.item())
        return MultiDiscrete(sizes, start=start)

    spec = Spec(
        observation_space=spaces.from_tree(jax.tree.map(observed, steps.obs, steps.next_obs)),
        action_space=spaces.from_tree(jax.tree.map(taken, steps.actions)),
    )
    warnings.warn(
        f"the data do not say their spaces, so they are taken to be {spec.observation_space} and {spec.action_space}; "
        "give the environment, or use Dataset(episodes, spec=...).",
        stacklevel=3,
    )
    return spec


def fingerprint(data: Dataset) -> Table:
    """What a run's folder keeps, to notice other data. The file format and its float precision do not count."""
    digest = hashlib.sha256(data.lengths.astype("<i8").tobytes())
    for episode in data:
        for leaf in jax.tree.leaves((episode.obs, episode.actions, episode.rewards, episode.terminated[-1:])):
            digest.update(leaf.astype("<f4").tobytes())
    return {"episodes": len(data), "steps": int(data.lengths.sum()), "sha256": digest.hexdigest()}
