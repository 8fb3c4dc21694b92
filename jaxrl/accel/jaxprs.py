"""What the readers of jaxprs share."""

from collections.abc import Callable

from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params, subjaxprs

# The primitives that only call another jaxpr.
CALLS = ("jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")


def callee(equation: JaxprEqn) -> ClosedJaxpr | Jaxpr:
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def all_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    return [*jaxpr.eqns, *(equation for inner in subjaxprs(jaxpr) for equation in all_equations(inner))]


def operations(jaxpr: Jaxpr) -> int:
    """How many equations it runs, as a rough cost. A loop of unknown length counts once, and so does each branch."""
    return _total(jaxpr, lambda equation: 1)


def elements(jaxpr: Jaxpr) -> int:
    """How many elements those equations write."""
    return _total(jaxpr, _written)


def _written(equation: JaxprEqn) -> int:
    if (name := equation.primitive.name) in ("reshape", "squeeze"):
        return 0
    changes = equation.invars[1:] if name.startswith(("scatter", "dynamic_update_slice")) else equation.outvars
    return sum(each.aval.size for each in changes if isinstance(each.aval, ShapedArray))


def _total(jaxpr: Jaxpr, cost: Callable[[JaxprEqn], int]) -> int:
    def of_equation(equation: JaxprEqn) -> int:
        inner = [_total(each, cost) for each in jaxprs_in_params(equation.params) if each.eqns]
        if not inner or equation.primitive.name.startswith("scatter"):
            return cost(equation)
        return sum(inner) * (equation.params["length"] if equation.primitive.name == "scan" else 1)

    return sum(map(of_equation, jaxpr.eqns))
