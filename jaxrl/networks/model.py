"""A torso and a head, joined."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import spaces
from jaxrl.core.arrays import over_one_batch_axis
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.networks import pixels
from jaxrl.networks.encoders import Encoder, holds_amounts
from jaxrl.networks.torsos import MLP, computed, deferred


class Model(nn.Module):
    """head(features(obs)), or head(features(obs, actions)) for a critic of continuous actions.

    The features come from the default encoder and `mlp`, or from the user's `network` if there is one. Actions always
    pass through `mlp`, since a critic that is linear in the action cannot tell the actor anything.

    `withheld` are the keys of the environment's observations that `spec` lacks. They are ignored if they are given.
    """

    spec: Spec
    head: nn.Module | tuple[nn.Module, ...]
    mlp: MLP
    network: nn.Module | None = None
    withheld: tuple[str, ...] = ()

    @nn.compact
    def __call__(self, obs: PyTree, actions: Array | None = None) -> PyTree:
        return self.apply_head(self._features(obs), actions)

    def apply_head(self, x: Array, actions: Array | None = None) -> PyTree:
        if actions is not None:
            x = jnp.concatenate([x, actions], axis=-1)
        features = deferred(self.mlp, x) if actions is not None or self.network is None else x
        if not isinstance(self.head, tuple):
            return self.head(features)
        x = computed(features)
        return tuple(head(x) for head in self.head)

    @nn.nowrap
    def init_params(self, key: Key, *, action_size: int | None = None) -> PyTree:
        """Fresh weights. A critic of continuous actions needs their size."""

        # One key at a time under vmap. Batched QR decompositions, as for orthogonal weights, can deadlock on a CPU.
        @jax.custom_batching.sequential_vmap
        def init(key: Key) -> PyTree:
            actions = None if action_size is None else jnp.zeros((2, action_size))
            return dict(self.init(key, spaces.zeros(self.spec.observation_space, (2,)), actions))

        variables = init(key)
        params = variables.pop("params")
        if variables:
            raise ValueError(
                f"network keeps variables in {sorted(variables)}, but agents train only 'params'; use layers "
                "without state, such as LayerNorm in place of BatchNorm."
            )
        return params

    @nn.nowrap
    def run(self, params: PyTree, inputs: PyTree, actions: Array | None = None, *, member: int = 0) -> PyTree:
        """The outputs for observations with any batch axes. The modules themselves see exactly one.

        `member` says which of several critics this is, which matters only with memory.
        """
        obs, batch_shape = self.conform(inputs)
        return over_one_batch_axis(lambda *given: self.apply({"params": params}, *given), batch_shape, obs, actions)

    @nn.nowrap
    def init_ensemble(self, key: Key, count: int, *, action_size: int | None = None) -> tuple[PyTree, ...]:
        """Weights for `count` independent networks, such as critics."""
        return tuple(self.init_params(key, action_size=action_size) for key in jax.random.split(key, count))

    @nn.nowrap
    def run_ensemble(self, params: tuple[PyTree, ...], inputs: PyTree, actions: Array | None = None) -> Array:
        """Every network's output, [N, ...]. They are written out, which is faster on a CPU than `vmap`."""
        return jnp.stack([self.run(each, inputs, actions, member=i) for i, each in enumerate(params)])

    @nn.nowrap
    def conform(self, obs: PyTree) -> tuple[PyTree, tuple[int, ...]]:
        """What this model sees of observations, and their batch shape."""
        seen = spaces.without(obs, self.withheld)
        return spaces.conform("obs", self.spec.observation_space, seen, may_be_floats=holds_amounts)

    @nn.nowrap
    def _features(self, obs: PyTree) -> Array:
        if self.network is None:
            return Encoder(spec=self.spec, name="encoder")(obs)
        with pixels.observing(self.spec.observation_space):
            return _checked_features(self.network(obs), batch_size=len(jax.tree.leaves(obs)[0]))


def _checked_features(features: object, *, batch_size: int) -> Array:
    if not isinstance(features, jax.Array) or features.ndim != 2 or len(features) != batch_size:
        found = f"shape {features.shape}" if isinstance(features, jax.Array) else f"a {type(features).__name__}"
        raise ValueError(f"network must map {batch_size} observations to features ({batch_size}, D), but gave {found}.")
    return features
