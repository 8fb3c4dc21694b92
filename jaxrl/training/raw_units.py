"""Noticing observations or rewards that are too large to learn from well without the normalisers."""

from collections.abc import Mapping

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxrl.core import checks, spaces
from jaxrl.core.types import ArrayLike, PyTree
from jaxrl.networks.pixels import is_bytes

# Mean magnitudes above those of the standard tasks, which learn without normalisers.
_LARGE_OBSERVATION, _LARGE_REWARD = 50.0, 100.0
_NETWORKS = ("network", "actor_network", "critic_network")


def advice(settings: Mapping[str, object], space: Space, obs: PyTree, rewards: ArrayLike) -> str | None:
    """A warning's text for a run with these settings, from a batch of its first steps."""
    off = [name for name in ("normalize_observations", "normalize_rewards") if settings.get(name) is False]
    found = []
    if "normalize_observations" in off and not any(map(settings.get, _NETWORKS)):  # A network may scale its input.
        sizes = {
            checks.leaf_name("obs", path): np.abs(np.asarray(x, float)).reshape(np.size(rewards), -1).mean(0).max()
            for (path, part), x in zip(spaces.innermost(space)[0], jax.tree.leaves(obs), strict=True)
            if isinstance(part, Box) and not is_bytes(part) and np.size(x)
        }
        if sizes and (size := max(sizes.values())) > _LARGE_OBSERVATION:
            found.append(f"{max(sizes, key=sizes.__getitem__)} has values of about {size:,.0f}")
    if "normalize_rewards" in off and (size := np.abs(np.asarray(rewards)).mean()) > _LARGE_REWARD:
        found.append(f"the rewards have a size of about {size:,.0f}")
    if not found:
        return None
    keywords, flags = " and ".join(f"{name}=True" for name in off), " ".join(f"--{name}" for name in off)
    return (
        f"{' and '.join(found)}. Networks learn poorly from raw units, so the return may stay far too low; "
        f"set {keywords} ({flags.replace('_', '-')})."
    )
