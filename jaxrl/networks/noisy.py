"""Noisy layers: each dense layer's weights are a mean plus a learned scale times factorised Gaussian noise.

The scales lie beside the means in a network's `params`. A draw gives plain weights, so the network knows nothing of it.

References:
    Fortunato et al., Noisy Networks for Exploration, 2018. https://arxiv.org/abs/1706.10295
"""

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl.core.types import Key, PyTree, Scalar

__all__ = ["init", "mean", "sample"]

_SCALES = "noise_scales"
_RECURRENT = ("cell", "projection")


def init(params: PyTree, scale: Scalar) -> PyTree:
    """A network's `params`, with scales of `scale` / sqrt(inputs) for its dense layers outside a recurrent cell."""
    flat = flatten_dict(params)
    layers = [path[:-1] for path, x in flat.items() if path[-1] == "kernel" and x.ndim == 2]
    scales = {
        path: jnp.full_like(flat[path], scale / len(flat[*layer, "kernel"]) ** 0.5)
        for layer in layers
        for path in ((*layer, "kernel"), (*layer, "bias"))
        if path in flat and layer[0] not in _RECURRENT
    }
    return params | {_SCALES: unflatten_dict(scales)}


def mean(params: PyTree) -> PyTree:
    """The weights without noise."""
    return {name: part for name, part in params.items() if name != _SCALES}


def sample(key: Key, params: PyTree) -> PyTree:
    """The weights with one draw of the noise. Those of a network with no noisy layers pass."""
    if _SCALES not in params:
        return params
    flat, scales = flatten_dict(mean(params), keep_empty_nodes=True), flatten_dict(params[_SCALES])
    layers = sorted({path[:-1] for path in scales})
    shapes = [flat[*layer, "kernel"].shape for layer in layers]
    # One draw for all layers, since a draw takes many small operations.
    longest = max(map(sum, shapes), default=0)
    noises = jax.vmap(lambda key: jax.random.normal(key, (longest,), jnp.float32))(jax.random.split(key, len(layers)))
    # sign(x) sqrt|x|. XLA keeps the results of a root, but for a sign it would work out x again for each weight.
    noises = jnp.sqrt(jnp.maximum(noises, 0)) - jnp.sqrt(jnp.maximum(-noises, 0))
    for layer, (inputs, outputs), noise in zip(layers, shapes, noises, strict=True):
        of_inputs, of_outputs = jnp.split(noise[: inputs + outputs].astype(flat[*layer, "kernel"].dtype), [inputs])
        flat[*layer, "kernel"] += scales[*layer, "kernel"] * jnp.outer(of_inputs, of_outputs)
        if (*layer, "bias") in scales:
            flat[*layer, "bias"] += scales[*layer, "bias"] * of_outputs
    return unflatten_dict(flat)
