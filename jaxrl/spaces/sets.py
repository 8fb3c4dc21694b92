"""Parts of an observation that are tables of rows in no order, such as jobs or vehicles."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from gymnasium.spaces import Box, Dict, Discrete

from jaxrl.core.types import Array
from jaxrl.messages import names
from jaxrl.spaces import masks
from jaxrl.spaces.trees import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Set:
    """One table, by its key in a `Dict` observation.

    Attributes:
        mask_key: That of the flags for the rows that exist; `None` if all do.
        is_chosen_from: The action is the index of one of its rows.
    """

    key: str
    mask_key: str | None
    is_chosen_from: bool

    def exists(self, obs: Mapping[str, Array], batch_axes: int) -> Array:
        """[..., N] true for the rows that are not padding."""
        if self.mask_key is None:
            return jnp.ones(obs[self.key].shape[: batch_axes + 1], bool)
        return obs[self.mask_key].astype(bool)


def sets_in(spec: Spec, keys: tuple[str, ...], choose_from: str | None) -> tuple[Set, ...]:
    """The sets that an agent's settings name, provided that they fit the spaces."""
    space = spec.observation_space
    if not keys:
        return ()
    if not isinstance(space, Dict):
        raise ValueError(f"sets names keys of a Dict observation, but the observation is {space}; put it in a Dict.")
    found = []
    for key in sorted(set(keys)):
        table = names.look_up("set", key, space.spaces)
        if not isinstance(table, Box) or not table.shape:
            raise ValueError(f"the set {key!r} must be a Box with a row for each element, but is {table}.")
        rows, is_chosen_from = table.shape[0], key == choose_from
        if is_chosen_from and not (isinstance(spec.action_space, Discrete) and spec.action_space.n == rows):
            raise ValueError(f"choose_from={key!r} needs the action space Discrete({rows}), not {spec.action_space}.")
        mask_key = next((x for x in (f"{key}_mask", *[masks.KEY] * is_chosen_from) if x in space.spaces), None)
        if mask_key is not None and space[mask_key].shape != (rows,):
            raise ValueError(
                f"{mask_key} needs a flag for each of the {rows} rows of {key!r}, but is {space[mask_key]}."
            )
        found.append(Set(key=key, mask_key=mask_key, is_chosen_from=is_chosen_from))
    return tuple(found)
