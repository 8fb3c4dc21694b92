"""Between a data set and the spaces that an agent works in."""

import hashlib
import warnings
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, flatdim, unflatten

from jaxrl.core import host_arrays, spaces
from jaxrl.core.spaces import Spec
from jaxrl.core.steps import Steps
from jaxrl.core.types import PyTree
from jaxrl.data.episodes import Dataset


def conformed(steps: Steps, spec: Spec) -> Steps:
    """Steps in the spaces' shapes and dtypes. Actions beyond their bounds are clipped, as an environment would."""

    def fitted(name: str, space: Space, value: PyTree) -> PyTree:
        leaves, is_flat = [], isinstance(value, np.ndarray) and value.shape[1:] == (flatdim(space),) != space.shape
        if is_flat and name != "actions" and flatdim(space) > 1:  # As RLlib stores them, with categories one-hot.
            value = jax.tree.map(lambda *each: np.stack(each), *(_plain(unflatten(space, row)) for row in value))
        for where, leaf, part in spaces.unpack(f"the data's {name}", space, value):
            array = host_arrays.in_dtype(where, leaf, host_arrays.copied(where, part, (len(steps), *leaf.shape), leaf))
            if name == "actions" and isinstance(leaf, Box):
                given, array = array, np.clip(array, leaf.low, leaf.high).astype(array.dtype)
                if not np.allclose(given, array):
                    warnings.warn(f"{where} go beyond {leaf}, so they are clipped.", stacklevel=2)
            leaves.append(array)
        return spaces.innermost(space)[1].unflatten(leaves)

    obs, next_obs = (fitted(name, spec.observation_space, getattr(steps, name)) for name in ("obs", "next_obs"))
    for (name, space, now), after in zip(
        spaces.unpack("obs", spec.observation_space, obs), jax.tree.leaves(next_obs), strict=True
    ):
        if (axis := spaces.stack_axis(space)) is not None:
            host_arrays.check_slides(name, axis, now, after, np.ones(len(steps), bool))
    return steps.replace(obs=obs, next_obs=next_obs, actions=fitted("actions", spec.action_space, steps.actions))


def _plain(value: Any) -> PyTree:
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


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
        if values.ndim == 1 and values.dtype.kind != "f":
            start = min(int(values.min()), 0)
            return Discrete(int(values.max()) - start + 1, start=start)
        return Box(np.array(values.min(0), np.float32), np.array(values.max(0), np.float32))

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


def fingerprint(data: Dataset) -> dict[str, Any]:
    """What a run's folder keeps, to notice other data. The file format and its float precision do not count."""
    digest = hashlib.sha256(data.lengths.astype("<i8").tobytes())
    for episode in data:
        for leaf in jax.tree.leaves((episode.obs, episode.actions, episode.rewards, episode.terminated[-1:])):
            digest.update(leaf.astype("<f4").tobytes())
    return {"episodes": len(data), "steps": int(data.lengths.sum()), "sha256": digest.hexdigest()}
