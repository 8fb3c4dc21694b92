"""Shuffled epochs over fixed data."""

import itertools
import math

import jax
import jax.numpy as jnp

from jaxrl.arrays import concatenate
from jaxrl.core import validate
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.replay import storage

_ROUNDS = 8
_NARROW = 16
_SORT_UP_TO = 64  # A Feistel network on very few bits mixes poorly, and sorting so few costs nothing.


def minibatches(key: Key, data: PyTree, batch_size: int, *, axis: int = 0, drop_remainder: bool = False) -> PyTree:
    """One shuffled epoch: leaves [N, ...] become [N / batch_size, batch_size, ...], ready for `lax.scan`.

    Only one axis is shuffled, so `axis=1` turns sequences [T, N, ...] into [N / batch_size, T, batch_size, ...]. If
    `batch_size` does not divide N that is an error, unless `drop_remainder` allows a random few to sit the epoch out.

    Example:
        >>> minibatches(jax.random.key(0), {"x": jnp.zeros((6, 4))}, batch_size=3)["x"].shape
        (2, 3, 4)
    """
    if validate.count("axis", axis, minimum=0):
        in_front = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), data)
        batches = minibatches(key, in_front, batch_size, drop_remainder=drop_remainder)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 1, axis + 1), batches)
    (size,) = validate.leading_axes("data", data)
    batches, remainder = divmod(size, validate.count("batch_size", batch_size))
    if batches == 0:
        raise ValueError(f"batch_size is {batch_size}, but data has only {size} items.")
    if remainder and not drop_remainder:
        raise ValueError(
            f"batch_size {batch_size} does not divide the {size} items; choose one that does, or pass "
            f"drop_remainder=True to leave {remainder} out."
        )
    order = permutation(key, size)[: size - remainder].reshape(batches, -1)
    return _gather(jax.tree.map(jnp.asarray, data), order)


def _gather(data: PyTree, order: Array) -> PyTree:
    """A gather costs by the row, so the narrow float32 leaves share one."""
    leaves, structure = jax.tree.flatten(data)
    widths = [math.prod(leaf.shape[1:]) for leaf in leaves]
    shared = [i for i, leaf in enumerate(leaves) if leaf.dtype == jnp.float32 and 0 < widths[i] <= _NARROW]
    results = storage.read([None if i in shared else leaf for i, leaf in enumerate(leaves)], order)
    if shared:
        table = storage.read(concatenate([leaves[i].reshape(-1, widths[i]) for i in shared], axis=1), order)
        ends = itertools.accumulate(widths[i] for i in shared)
        for i, end in zip(shared, ends, strict=True):
            results[i] = table[..., end - widths[i] : end].reshape(*order.shape, *leaves[i].shape[1:])
    return jax.tree.unflatten(structure, results)


def permutation(key: Key, size: int) -> Array:
    """A random order of range(size), from a keyed bijection. `jax.random.permutation` sorts, which is slow on a CPU."""
    bits = (size - 1).bit_length()
    # The loop below would make an accelerator wait for the host.
    if size <= _SORT_UP_TO or (size < 2**bits and jax.default_backend() != "cpu"):
        return jax.random.permutation(key, size)
    round_keys = jax.random.bits(key, (_ROUNDS,), jnp.uint32)
    order = _feistel(jnp.arange(size, dtype=jnp.uint32), round_keys, bits)
    if size < 2**bits:
        # Walk each cycle until it is back in range; at least half of all values are.
        order = jax.lax.while_loop(
            lambda x: (x >= size).any(), lambda x: jnp.where(x >= size, _feistel(x, round_keys, bits), x), order
        )
    return order.astype(jnp.int32)


def _feistel(x: Array, round_keys: Array, bits: int) -> Array:
    """A bijection on the numbers below 2**bits."""
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = x >> right_bits, x & (2**right_bits - 1)
    for round_key in round_keys:
        # Adding, not XOR: with XOR the network reaches only even permutations.
        left, right = right, (left + _scramble(right ^ round_key)) & (2**left_bits - 1)
        left_bits, right_bits = right_bits, left_bits
    return (left << right_bits) | right


def _scramble(x: Array) -> Array:
    """A multiply-and-shift hash, with MurmurHash3's constants."""
    x *= jnp.uint32(0x85EBCA6B)
    x ^= x >> 13
    return (x * jnp.uint32(0xC2B2AE35)) >> 16
