"""Features of unordered sets, after Zaheer et al., Deep Sets, 2017. https://arxiv.org/abs/1703.06114"""

from collections.abc import Mapping
from typing import cast

import flax.linen as nn
import jax.numpy as jnp
from gymnasium.spaces import Dict, Space

from jaxrl import spaces
from jaxrl.core.types import Array
from jaxrl.networks import pixels
from jaxrl.networks.encoders import Encoder
from jaxrl.networks.torsos import MLP, ROW_WIDTH
from jaxrl.spaces import Spec, masks
from jaxrl.spaces.sets import Set


class SetEncoder(nn.Module):
    """`Encoder`, with each set as the mean and the maximum of its rows' embeddings, and the logarithm of their number.

    It gives the [B, D] features, and the [B, N, E] embeddings of the set that the action chooses from, if there is one.
    """

    spec: Spec
    sets: tuple[Set, ...]
    layer_norm: bool = False

    @nn.compact
    def __call__(self, obs: Mapping[str, Array]) -> tuple[Array, Array | None]:
        features, chosen, taken = [], None, list[str]()
        for each in self.sets:
            exists, rows = each.exists(obs, 1)[..., None], self._rows(obs, each)
            mlp = MLP(hidden=(ROW_WIDTH,), activation="relu", orthogonal=True, name=f"rows_of_{each.key}")
            embedded = jnp.where(exists, mlp(jnp.where(exists, rows, 0.0)), 0.0)
            count = exists.sum(1, dtype=embedded.dtype)
            largest = jnp.where(exists, embedded, jnp.finfo(embedded.dtype).min).max(1)
            features += [embedded.sum(1) / jnp.maximum(count, 1), jnp.where(count > 0, largest, 0.0), jnp.log1p(count)]
            chosen = embedded if each.is_chosen_from else chosen
            taken += [each.key, each.mask_key or each.key, *[masks.KEY] * each.is_chosen_from]
        if rest := {key: part for key, part in self._parts().items() if key not in taken}:
            spec = Spec(observation_space=spaces.from_tree(rest), action_space=self.spec.action_space)
            features.append(Encoder(spec=spec, layer_norm=self.layer_norm)({key: obs[key] for key in rest}))
        return jnp.concatenate(features, axis=-1), chosen

    @nn.nowrap
    def _parts(self) -> Mapping[str, Space]:
        return cast(Dict, self.spec.observation_space).spaces

    @nn.nowrap
    def _rows(self, obs: Mapping[str, Array], each: Set) -> Array:
        """[B, N, F]. Where some rows exist but cannot be chosen, that is one of their features."""
        table = obs[each.key]
        is_bytes = pixels.is_bytes(self._parts()[each.key])
        rows = (pixels.to_unit(table) if is_bytes else table.astype(jnp.float32)).reshape(*table.shape[:2], -1)
        if each.is_chosen_from and masks.KEY in obs and each.mask_key != masks.KEY:
            return jnp.concatenate([rows, obs[masks.KEY].astype(bool).astype(rows.dtype)[..., None]], axis=-1)
        return rows
