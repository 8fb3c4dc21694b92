"""Calling a linen module whose `params` may hold a `NetworkState`."""

import inspect
from collections.abc import Callable, Mapping

import flax.errors
import flax.linen as nn
import jax

from jaxrl.accel import precision
from jaxrl.core.types import PyTree
from jaxrl.network_state import NetworkState

STATE = "state"

_NEEDS_TRAIN = "give its __call__ an argument train: bool, and pass {}=not train to that layer."


def takes(function: Callable[..., PyTree] | None, argument: str) -> bool:
    """Whether a module's `__call__` names this argument."""
    return function is not None and argument in inspect.signature(function.__call__).parameters  # type: ignore[operator]


def packed(variables: Mapping[str, PyTree], *, has_training_mode: bool) -> dict[str, PyTree]:
    """What `Module.init` gave, as one pytree of `params`."""
    others = {name: part for name, part in variables.items() if name != "params"}
    weights = dict(variables["params"])
    return weights | {STATE: NetworkState(variables=others)} if others or has_training_mode else weights


@precision.in_networks()
def apply(module: nn.Module, params: PyTree, *inputs: PyTree, method: str | None = None) -> PyTree:
    """Call a method that takes `train=`. It is true only where `network_state.in_training` gave these `params`."""
    state = params.get(STATE)
    training = None if state is None else state.training
    try:
        if training is None:
            return module.apply(variables_of(params), *inputs, method=method)
        key, variables = (
            training.next_key(),
            variables_of({**params, STATE: NetworkState(variables=training.variables)}),
        )
        # flax draws a stream of any name, such as "dropout", from "params" if it is not given.
        streams, mutable = {} if key is None else {"params": key}, sorted(variables.keys() - {"params"})
        outputs, changed = module.apply(variables, *inputs, method=method, train=True, rngs=streams, mutable=mutable)
    except flax.errors.InvalidRngError as error:
        advice = _NEEDS_TRAIN.format("deterministic") if training is None else "pass key= to minimize."
        raise ValueError(f"the network draws random numbers, as dropout does, where it has no key; {advice}") from error
    except flax.errors.ModifyScopeVariableError as error:
        advice = _NEEDS_TRAIN.format("use_running_average")
        raise ValueError(f"the network changes its state, such as batch_stats, in evaluation mode; {advice}") from error
    training.keep(dict(changed))
    return outputs


def variables_of(params: PyTree) -> dict[str, PyTree]:
    """`params` as flax takes them. A state's own "params" are weights that this network uses but does not train."""
    if STATE not in params:
        return {"params": params}
    fixed = jax.lax.stop_gradient(params[STATE].variables)
    return fixed | {"params": {name: part for name, part in params.items() if name != STATE} | fixed.get("params", {})}


def in_evaluation(params: PyTree) -> PyTree:
    """One network's `params`, out of training mode."""
    return {**params, STATE: params[STATE].replace(training=None)} if STATE in params else params
