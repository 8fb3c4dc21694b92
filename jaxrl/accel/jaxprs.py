"""What the readers of jaxprs share."""

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

# The primitives that only call another jaxpr.
CALLS = ("jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")


def callee(equation: JaxprEqn) -> ClosedJaxpr | Jaxpr:
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def operations(jaxpr: Jaxpr) -> int:
    """How many equations it runs, as a rough cost. A loop of unknown length counts once, and so does each branch."""
    inner = ((each, sum(map(operations, jaxprs_in_params(each.params)))) for each in jaxpr.eqns)
    return sum(count * (each.params["length"] if each.primitive.name == "scan" else 1) or 1 for each, count in inner)
