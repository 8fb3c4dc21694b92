"""Distributions over nested actions."""

from collections.abc import Iterable
from typing import Self

import jax

from jaxrl.core import validate
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.distributions.base import Distribution


class Product(Distribution):
    """Independent distributions, one at each leaf of the pytree `parts`. Its values are pytrees of the same form.

    Example:
        >>> from jaxrl.distributions import Bernoulli, Categorical
        >>> Product(parts={"move": Categorical(logits=[0.0, 2.0]), "fire": Bernoulli(logits=[-1.0])}).mode()
        {'fire': Array([0], dtype=int32), 'move': Array(1, dtype=int32)}
    """

    parts: PyTree

    def __post_init__(self) -> None:
        leaves = self._flatten()[0]
        if not leaves or not all(isinstance(leaf, Distribution) for leaf in leaves):
            raise TypeError(f"parts must be a pytree of one or more distributions, but is {self.parts!r}.")

    def sample(self, key: Key) -> PyTree:
        return self.sample_and_log_prob(key)[0]

    def mode(self) -> PyTree:
        parts, structure = self._flatten()
        return structure.unflatten(part.mode() for part in parts)

    def log_prob(self, value: PyTree) -> Array:
        parts, structure = self._flatten()
        return self._total(part.log_prob(x) for part, x in zip(parts, structure.flatten_up_to(value), strict=True))

    def entropy(self) -> Array:
        return self._total(part.entropy() for part in self._flatten()[0])

    def kl(self, other: Self) -> Array:
        parts, structure = self._flatten()
        return self._total(p.kl(q) for p, q in zip(parts, structure.flatten_up_to(other.parts), strict=True))

    def sample_and_log_prob(self, key: Key) -> tuple[PyTree, Array]:
        parts, structure = self._flatten()
        keys = jax.random.split(key, len(parts))
        values, log_probs = zip(*(p.sample_and_log_prob(k) for p, k in zip(parts, keys, strict=True)), strict=True)
        return structure.unflatten(values), self._total(log_probs)

    def _flatten(self) -> tuple[list[Distribution], jax.tree_util.PyTreeDef]:
        return jax.tree.flatten(self.parts, is_leaf=_is_distribution)

    def _total(self, terms: Iterable[Array]) -> Array:
        paths = jax.tree.leaves_with_path(self.parts, is_leaf=_is_distribution)
        names = [f"the batch of {validate.leaf_name('parts', path)}" for path, _ in paths]
        first, *rest = validate.same_shape(**dict(zip(names, terms, strict=True)))
        return sum(rest, start=first)


def _is_distribution(node: object) -> bool:
    return isinstance(node, Distribution)
