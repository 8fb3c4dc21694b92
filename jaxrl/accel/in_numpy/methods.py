"""A record's method that runs in NumPy when that is quicker than a jitted call."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrl.accel.in_numpy import stages
from jaxrl.accel.in_numpy.program import Leaves
from jaxrl.accel.in_numpy.stages import Stages
from jaxrl.core.types import ArrayLike, PyTree


@dataclasses.dataclass(frozen=True)
class _Prepared:
    weights: list[ArrayLike]
    form: tuple[PyTreeDef, list[tuple[int, ...]]]
    staged: Stages
    fixed: Leaves


def in_numpy_if_quicker(method: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
    """For NumPy inputs whose dtypes follow from the record. It may give NumPy arrays, which must not be changed."""
    jitted, latest = jax.jit(method), dict[int, _Prepared | None]()  # By the record's `id`, while that lives.

    @jax.jit
    def prepare(record: PyTree, inputs: PyTree) -> tuple[Stages, list[ArrayLike]]:
        staged = Stages(lambda record, _, inputs: (method(record, inputs), None), record, None, inputs)
        return staged, staged.ahead(record, None)[0]

    def look_up(record: PyTree, inputs: PyTree, shapes: list[tuple[int, ...]]) -> _Prepared | None:
        weights, structure = jax.tree.flatten(record)
        known = latest.get(id(record))
        # A record is frozen, but a dict within it is not.
        if known and known.form == (structure, shapes) and all(map(operator.is_, weights, known.weights)):
            return known
        if any(isinstance(leaf, np.ndarray | jax.core.Tracer) for leaf in weights):  # These may change unnoticed.
            return None
        staged, fixed = prepare(record, inputs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in fixed):
            return None
        if id(record) not in latest:
            weakref.finalize(record, latest.pop, id(record))
        latest[id(record)] = _Prepared(weights, (structure, shapes), staged, [*map(np.array, fixed)])
        return latest[id(record)]

    @functools.wraps(method)
    def call(record: PyTree, inputs: PyTree) -> PyTree:
        leaves = jax.tree.leaves(inputs)
        ready = look_up(record, inputs, [leaf.shape for leaf in leaves]) if stages.is_allowed() else None
        if ready is None or ready.staged.program is None:
            return jitted(record, inputs)
        return ready.staged.now.unflatten(ready.staged.program(ready.fixed, leaves)[0])

    return call
