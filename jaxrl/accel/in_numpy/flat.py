"""A traced function as one list of equations over numbered values, with its calls inlined."""

import dataclasses
import enum
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxrl.accel import jaxprs
from jaxrl.core.types import Array, ArrayLike


class Depends(enum.IntEnum):
    """The latest thing that a value needs."""

    ON_WEIGHTS = 0
    ON_KEY = 1
    ON_STEP = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    source: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Flat:
    """The arguments are the first values."""

    def __init__(self, traced: ClosedJaxpr, depends: Sequence[Depends]) -> None:
        self.types: list[ShapedArray] = []
        self.depends: list[Depends] = []
        self.equations: list[Equation] = []
        self._constants: dict[int, ArrayLike] = {}
        self.results = self._inline(traced, [*map(self._new, traced.jaxpr.invars, depends)])

    def needed(self, wanted: Iterable[int], known: Collection[int] = ()) -> list[Equation]:
        """The equations that lead from the known values to the wanted ones."""
        missing, found = set(wanted).difference(known), []
        for equation in reversed(self.equations):
            if missing.intersection(equation.outputs):
                missing.update(value for value in equation.inputs if value not in known)
                found.append(equation)
        return found[::-1]

    def in_jax(self, wanted: Sequence[int], known: Mapping[int, Array]) -> list[ArrayLike]:
        values = {**self._constants, **known}
        for equation in self.needed(wanted, known):
            primitive = equation.source.primitive
            results = primitive.bind(*(values[value] for value in equation.inputs), **equation.source.params)
            values.update(zip(equation.outputs, results if primitive.multiple_results else [results], strict=True))
        return [values[value] for value in wanted]

    def _new(self, variable: Var | Literal, depends: Depends, constant: ArrayLike | None = None) -> int:
        if constant is not None:
            self._constants[len(self.types)] = constant
        self.types.append(variable.aval)  # type: ignore[arg-type]
        self.depends.append(depends)
        return len(self.types) - 1

    def _inline(self, traced: ClosedJaxpr | Jaxpr, arguments: Sequence[int]) -> list[int]:
        jaxpr, constants = (traced.jaxpr, traced.consts) if isinstance(traced, ClosedJaxpr) else (traced, [])
        known = {v: self._new(v, Depends.ON_WEIGHTS, x) for v, x in zip(jaxpr.constvars, constants, strict=True)}
        known.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Var | Literal) -> int:
            if isinstance(atom, Literal):
                return self._new(atom, Depends.ON_WEIGHTS, np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
            return known[atom]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self._add(equation, [*map(read, equation.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _add(self, equation: JaxprEqn, inputs: Sequence[int]) -> Sequence[int]:
        name, params = equation.primitive.name, equation.params
        depends = max((self.depends[value] for value in inputs), default=Depends.ON_WEIGHTS)
        if name in ("reduce_or", "reduce_and") and not params["axes"]:
            return inputs
        if name in jaxprs.CALLS:
            return self._inline(jaxprs.callee(equation), inputs)
        if name == "cond" and None in (platforms := params.get("branches_platforms") or ()):
            return self._inline(params["branches"][platforms.index(None)], inputs[1:])
        if name == "jaxrl_kernel" and depends is Depends.ON_STEP:
            types = (jax.ShapeDtypeStruct(self.types[value].shape, self.types[value].dtype) for value in inputs)
            return self._inline(jax.make_jaxpr(functools.partial(equation.primitive.impl, **params))(*types), inputs)
        outputs = tuple(self._new(variable, depends) for variable in equation.outvars)
        self.equations.append(Equation(equation, tuple(inputs), outputs))
        return outputs
