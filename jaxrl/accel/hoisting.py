"""A scan that draws its random numbers ahead of the loop, in one batch."""

from collections.abc import Callable, Iterable

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxrl.accel.jaxprs import all_equations
from jaxrl.core.types import PyTree

# Primitives, and jitted functions of `jax.random`, that `vmap` serves and that need little room beyond their results.
_KEYS = ("random_split", "random_fold_in", "random_bits", "slice", "squeeze", "unstack", "reshape", "broadcast_in_dim")
_DRAWS = ("_bernoulli", "_gumbel", "_normal", "_randint", "_uniform")


def scan(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, inputs: PyTree, *, max_bytes: int
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, with the same results. A small loop pays for each operation, and a draw takes several.

    The draws that follow from `inputs` alone are hoisted, unless they would take more than `max_bytes`.
    """
    if jax.config.values["jax_disable_jit"] or jax.debug_key_reuse.value:  # That check cannot follow keys through vmap.
        return jax.lax.scan(step, carry, inputs)
    leaves = jax.tree.leaves(inputs)
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(carry, jax.tree.map(lambda x: x[0], inputs))
    if [x.dtype for x in jax.tree.leaves(shapes[0])] != [jax.typeof(x).dtype for x in jax.tree.leaves(carry)]:
        return jax.lax.scan(step, carry, inputs)  # It promotes a weakly typed carry.

    whole, length = traced.jaxpr, len(leaves[0])
    carried, given = whole.invars[: -len(leaves)], whole.invars[-len(leaves) :]
    constant, hoisted = _early(whole.eqns, carried, given)
    made = [variable for equation in hoisted for variable in equation.outvars]
    if length * sum(x.aval.size * x.aval.dtype.itemsize for x in made if isinstance(x.aval, ShapedArray)) > max_bytes:
        hoisted, made = [], []
    moved = set(hoisted)
    kept = [equation for equation in whole.eqns if equation not in moved]
    passed, unnamed = [*given, *made], whole.debug_info.with_unknown_names()
    ahead = whole.replace(
        invars=given, outvars=passed, eqns=constant + hoisted, effects=frozenset(), debug_info=unnamed
    )
    body = whole.replace(invars=[*carried, *passed], eqns=kept, debug_info=unnamed)

    def run(part: Jaxpr, *arguments: PyTree) -> list[PyTree]:
        return jax.core.eval_jaxpr(part, traced.consts, *jax.tree.leaves(arguments))

    rows, structure = jax.vmap(lambda row: run(ahead, row))(leaves), jax.tree.structure(shapes)
    # Unrolling spares most copies of the carry. It pays for its compilation only in a long loop of tiny operations.
    unroll = 4 if length >= 64 and jax.default_backend() == "cpu" and _is_tiny(body) else 1
    return jax.lax.scan(lambda now, row: jax.tree.unflatten(structure, run(body, now, row)), carry, rows, unroll=unroll)


def _is_tiny(jaxpr: Jaxpr) -> bool:
    made = [variable.aval for equation in all_equations(jaxpr) for variable in equation.outvars]
    return len(made) <= 300 and all(isinstance(x, ShapedArray) and x.size <= 256 for x in made)


def _early(
    equations: Iterable[JaxprEqn], carried: Iterable[Var], given: Iterable[Var]
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """The equations that give the same in every step, and the draws that need only those and the step's inputs."""
    late, varying, constant, draws = set(carried), set(given), [], []
    for equation in equations:
        read, name = {atom for atom in equation.invars if isinstance(atom, Var)}, equation.primitive.name
        is_draw = name in _KEYS or (name == "jit" and equation.params["name"] in _DRAWS)
        if equation.effects or read & late or (read & varying and not is_draw):
            late.update(equation.outvars)
        elif read & varying:
            varying.update(equation.outvars)
            draws.append(equation)
        else:
            constant.append(equation)
    return constant, draws
