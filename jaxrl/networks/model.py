"""A torso and a head, joined."""

import functools
import inspect
from typing import Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import spaces
from jaxrl.arrays import over_one_batch_axis
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.networks import fusion, pixels, state
from jaxrl.networks.encoders import Encoder, is_integer_box
from jaxrl.networks.sets import SetEncoder
from jaxrl.networks.torsos import MLP, Features, RowFeatures, computed, deferred, for_several_layers, has_training_mode
from jaxrl.spaces import Spec, masks
from jaxrl.spaces.sets import Set


class Model(nn.Module):
    """head(features(obs)), or head(features(obs, actions)) for a critic of continuous actions.

    The features come from the default encoder and `mlp`, or from the user's `network` if there is one. Unless that
    `sees_actions`, they pass through `mlp`, since a critic that is linear in the action cannot tell the actor anything.

    `withheld` are the keys of the environment's observations that `spec` lacks. They are ignored if they are given.
    """

    spec: Spec
    head: nn.Module | tuple[nn.Module, ...]
    mlp: MLP
    network: nn.Module | None = None
    scale_bytes: bool = True
    sets: tuple[Set, ...] = ()
    withheld: tuple[str, ...] = ()
    sees_actions: bool = False
    encoder_layer_norm: bool = False

    @classmethod
    def of(cls, model: "Model", **further: PyTree) -> Self:
        """A subclass's instance with this model's fields."""
        fields = {name: getattr(model, name) for name in Model.__dataclass_fields__ if name not in ("parent", "name")}
        return cls(**fields, **further)

    @nn.compact
    def __call__(self, obs: PyTree, actions: Array | None = None, *, train: bool = False) -> PyTree:
        if self.sees_actions and actions is not None:
            return self.apply_head(self._features(obs, actions, train=train))
        if self.network is None and (chosen := next((each for each in self.sets if each.is_chosen_from), None)):
            features, rows = self._set_encoder()(obs)
            allowed = None if masks.KEY in obs or chosen.mask_key is None else chosen.exists(obs, 1)
            features = computed(deferred(self.mlp, features, train=train))
            return self._head(RowFeatures(features, cast(Array, rows), allowed))
        return self.apply_head(self._features(obs, train=train), actions, train=train)

    def apply_head(self, x: Array, actions: Array | None = None, *, train: bool = False) -> PyTree:
        """The head's outputs on features, within a call of this module."""
        if actions is not None:
            x = jnp.concatenate([x, actions], axis=-1)
        return self._head(deferred(self.mlp, x, train=train) if actions is not None or self.network is None else x)

    @nn.nowrap
    def apply(self, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        """As in flax. The native kernels run the dense layers of a user's `network`, with the head."""
        call = functools.partial(super().apply, *arguments, **keywords)
        return call() if self.network is None else fusion.call_fused(call, arguments)

    @nn.nowrap
    def init_params(self, key: Key, *, action_size: int | None = None) -> PyTree:
        """Fresh weights. A critic of continuous actions needs their size."""

        # One key at a time under vmap. Batched QR decompositions, as for orthogonal weights, can deadlock on a CPU.
        @jax.custom_batching.sequential_vmap
        def init(key: Key) -> PyTree:
            actions = None if action_size is None else jnp.zeros((2, action_size))
            return dict(self.init(key, spaces.zeros(self.spec.observation_space, (2,)), actions))

        return state.packed(init(key), has_training_mode=any(map(has_training_mode, (self.network, self.mlp))))

    @nn.nowrap
    def run(self, params: PyTree, inputs: PyTree, actions: Array | None = None, *, member: int = 0) -> PyTree:
        """The outputs for observations with any batch axes. The modules themselves see exactly one.

        `member` says which of several critics this is, which matters only with memory.
        """
        obs, batch_shape = self.conform(inputs)
        return over_one_batch_axis(lambda *given: state.apply(self, params, *given), batch_shape, obs, actions)

    @nn.nowrap
    def run_head(self, params: PyTree, features: Array, actions: Array | None = None) -> PyTree:
        """The head's outputs on features with any batch axes."""

        def apply_head(*inputs: Array) -> PyTree:
            return state.apply(self, params, *inputs, method="apply_head")

        return over_one_batch_axis(apply_head, features.shape[:-1], features, actions)

    @nn.nowrap
    def init_ensemble(self, key: Key, count: int, *, action_size: int | None = None) -> tuple[PyTree, ...]:
        """Weights for `count` independent networks, such as critics."""
        return tuple(self.init_params(key, action_size=action_size) for key in jax.random.split(key, count))

    @nn.nowrap
    def run_ensemble(self, params: tuple[PyTree, ...], inputs: PyTree, actions: Array | None = None) -> Array:
        """Every network's output, [N, ...]. They are written out, which is faster on a CPU than `vmap`."""
        return jnp.stack([self.run(each, inputs, actions, member=i) for i, each in enumerate(params)])

    @nn.nowrap
    def features(self, params: PyTree, inputs: PyTree, actions: Array | None = None) -> Array:
        """What the head is given, in evaluation mode: [..., D], or for an ensemble's weights [N, ..., D]."""
        headless = self.clone(head=_NoHead())
        if isinstance(params, tuple):
            return headless.run_ensemble(tuple(map(state.in_evaluation, params)), inputs, actions)
        return headless.run(state.in_evaluation(params), inputs, actions)

    @nn.nowrap
    def conform(self, obs: PyTree) -> tuple[PyTree, tuple[int, ...]]:
        """What this model sees of observations, and their batch shape."""
        seen = spaces.without(obs, self.withheld)
        return spaces.conform("obs", self.spec.observation_space, seen, may_be_floats=is_integer_box)

    @nn.nowrap
    def _head(self, features: Features) -> PyTree:
        if not isinstance(self.head, tuple):
            return self.head(features)
        x = for_several_layers(features)
        return tuple(head(x) for head in self.head)

    @nn.nowrap
    def _set_encoder(self) -> SetEncoder:
        return SetEncoder(self.spec, self.sets, self.encoder_layer_norm, name="encoder")

    @nn.nowrap
    def _features(self, obs: PyTree, *actions: Array, train: bool) -> Array:
        if self.network is None and self.sets:
            return self._set_encoder()(obs)[0]
        if self.network is None:
            return Encoder(spec=self.spec, layer_norm=self.encoder_layer_norm, name="encoder")(obs)
        mode = {"train": train} if has_training_mode(self.network) else {}
        try:
            inspect.signature(self.network.__call__).bind(obs, *actions, **mode)
        except TypeError as error:
            given = "(obs, actions)" if actions else "(obs)"
            name = type(self.network).__name__
            raise TypeError(f"{name} is called here with {given}, and train= if it takes that: {error}.") from None
        with pixels.observing(self.spec.observation_space if self.scale_bytes else None):
            return _check_features(self.network(obs, *actions, **mode), batch_size=len(jax.tree.leaves(obs)[0]))


class _NoHead(nn.Module):
    def __call__(self, features: Features) -> Array:
        return computed(features)


def _check_features(features: object, *, batch_size: int) -> Array:
    if not isinstance(features, jax.Array) or features.ndim != 2 or len(features) != batch_size:
        found = f"shape {features.shape}" if isinstance(features, jax.Array) else f"a {type(features).__name__}"
        raise ValueError(f"network must map {batch_size} observations to features ({batch_size}, D), but gave {found}.")
    return features
