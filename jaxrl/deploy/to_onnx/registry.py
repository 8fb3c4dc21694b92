"""The table from the names of JAX's primitives to their translations."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar, cast

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxrl.deploy.to_onnx.graph import Value

# It is called with the graph, the equation and a value for each operand.
Rule: TypeAlias = Callable[..., Value | Sequence[Value]]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}


def rule(*primitives: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def operand(equation: JaxprEqn, index: int = 0) -> ShapedArray:
    return cast(ShapedArray, equation.invars[index].aval)


def result(equation: JaxprEqn, index: int = 0) -> ShapedArray:
    return cast(ShapedArray, equation.outvars[index].aval)
