"""Comparing an ONNX file with the policy that it was made from."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Space

from jaxrl import spaces
from jaxrl.deploy import onnx_samples
from jaxrl.deploy.onnx_samples import ROWS, Leaf
from jaxrl.system import extras

Arrays = dict[str, np.ndarray]

_STEPS, _PERTURBATIONS = 3, 16


class Tolerance(NamedTuple):
    """How far a file may be from the policy.

    Attributes:
        error: The largest error, as a share of an output's scale.
        mismatches: The share of random observations at which rounding may change a discrete action.
        rounding: A relative change of the inputs and weights that outweighs the rounding errors.
    """

    error: float
    mismatches: float
    rounding: float


FLOAT32, SHORT_FLOATS = Tolerance(1e-3, 0.03, 1e-5), Tolerance(5e-2, 0.15, 1e-2)


@dataclasses.dataclass
class Reference:
    """The policy, with its inputs and outputs named as in the file. A leaf with no name is not in the file."""

    function: Callable[..., object]
    arguments: Sequence[object]
    input_names: Sequence[str]
    output_names: Sequence[str]

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._outputs(self._compiled[0], self._leaves(inputs))

    def perturbed(self, inputs: Arrays, size: float, rng: np.random.Generator) -> Arrays:
        """The outputs after a random relative change of all floats. Weights of 0 move too, which breaks exact ties."""

        def moved(x: np.ndarray, at_zero: float) -> np.ndarray:
            if not jnp.issubdtype(dtype := jnp.result_type(x), jnp.floating):
                return x
            x, noise = np.asarray(x, float), size * rng.uniform(-1, 1, np.shape(x))
            return np.where(x == 0, x + at_zero * noise if at_zero else x, x * (1 + noise)).astype(dtype)

        return self._outputs([moved(x, 1) for x in self._compiled[0]], [moved(x, 0) for x in self._leaves(inputs)])

    def zeros(self) -> Arrays:
        return {
            name: np.zeros(x.shape, x.dtype) for name, x in zip(self.input_names, self._shapes, strict=True) if name
        }

    def _leaves(self, inputs: Arrays) -> list[np.ndarray]:
        named = zip(self.input_names, self._shapes, strict=True)
        return [inputs[name] if name else np.zeros(x.shape, x.dtype) for name, x in named]

    def _outputs(self, weights: list[np.ndarray], leaves: list[np.ndarray]) -> Arrays:
        results = self._compiled[1](weights, leaves)
        return {name: np.asarray(x) for name, x in zip(self.output_names, results, strict=True) if name}

    @functools.cached_property
    def _shapes(self) -> list[jax.ShapeDtypeStruct]:
        leaves = jax.tree.leaves(self.arguments)
        return [jax.ShapeDtypeStruct((ROWS, *x.shape[1:]) if x.shape else (), x.dtype) for x in leaves]

    @functools.cached_property
    def _compiled(self) -> tuple[list[np.ndarray], Callable[..., list[jax.Array]]]:
        traced = jax.make_jaxpr(self.function)(*jax.tree.unflatten(jax.tree.structure(self.arguments), self._shapes))
        return list(traced.consts), jax.jit(lambda weights, given: jax.core.eval_jaxpr(traced.jaxpr, weights, *given))


@jax.default_matmul_precision("highest")  # A GPU would round the factors of products.
@jax.debug_nans(False)  # Extreme observations may overflow.
@jax.debug_infs(False)
def check(content: bytes, policy: Reference, observation_space: Space, tolerance: Tolerance) -> None:
    """Raise a `ValueError` unless the file acts as the policy does, at random observations and at extreme ones."""
    model, rng = _session(content), np.random.default_rng(0)
    inputs, mismatches, scales = policy.zeros(), [], dict[str, np.ndarray]()
    for step in range(_STEPS):
        inputs |= _step_inputs(rng, policy, observation_space, onnx_samples.sample, step)
        expected = policy(inputs)
        scales = {name: np.maximum(scales.get(name, 1), _largest(x)) for name, x in _floats(expected).items()}
        for rows in (ROWS, 1):
            found = _run(model, inputs, expected, rows)
            is_mismatch = _action_mismatches(found, expected)
            mismatches += is_mismatch.tolist()
            limits = {name: tolerance.error * _largest(x) for name, x in _floats(expected).items()}
            _compare_floats(found, expected, limits, is_mismatch, inputs)
        inputs |= {name.removeprefix("next_"): x for name, x in expected.items() if name.startswith("next_memory.")}
    if np.mean(mismatches) > tolerance.mismatches:
        raise _refusal(f"it chose another action for {sum(mismatches)} of {len(mismatches)} observations")

    for step, sample in enumerate((onnx_samples.sample_edges, onnx_samples.sample_large), _STEPS):
        inputs |= _step_inputs(rng, policy, observation_space, sample, step)
        _check_extremes(model, policy, inputs, scales, tolerance)


def _check_extremes(
    model: Callable[[Arrays], Arrays], policy: Reference, inputs: Arrays, scales: Arrays, tolerance: Tolerance
) -> None:
    """Here a network may amplify rounding errors without limit, so an error counts only beyond the policy's own."""
    expected, rng = policy(inputs), np.random.default_rng(0)
    found = _run(model, inputs, expected, ROWS)
    limits = {name: tolerance.error * np.fmax(scale, abs(expected[name])) for name, scale in scales.items()}
    is_unstable = np.zeros(ROWS, bool)

    if not _action_mismatches(found, expected).any() and not _float_mismatch(found, expected, limits, is_unstable):
        return
    with np.errstate(all="ignore"):
        for _ in range(_PERTURBATIONS):
            nearby = policy.perturbed(inputs, tolerance.rounding, rng)
            is_unstable |= _action_mismatches(nearby, expected)
            for name, limit in limits.items():
                limits[name] = np.maximum(limit, 4 * abs(nearby[name].astype(float) - expected[name]))
    if (is_wrong := _action_mismatches(found, expected) & ~is_unstable).any():
        raise _refusal(f"it chose another action at {_describe(inputs, int(is_wrong.argmax()))}")
    _compare_floats(found, expected, limits, is_unstable, inputs)


def _session(content: bytes) -> Callable[[Arrays], Arrays]:
    # ONNX Runtime's official builds report to Microsoft unless this is set when they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = extras.load("onnxruntime", extra="export")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(inputs: Arrays) -> Arrays:
        given = {each.name: inputs[each.name] for each in session.get_inputs()}
        try:
            results = session.run(None, given)
        except Exception as error:  # Its errors have no common base class.
            raise _refusal(f"ONNX Runtime failed with {error}") from error
        return {each.name: x for each, x in zip(session.get_outputs(), results, strict=True)}

    return run


def _run(model: Callable[[Arrays], Arrays], inputs: Arrays, expected: Arrays, rows: int) -> Arrays:
    found = model({name: x[:rows] if x.ndim else x for name, x in inputs.items()})
    for name, x in expected.items():
        if found[name].shape != x[:rows].shape:
            raise _refusal(f"{name} has the shape {found[name].shape}, not {x[:rows].shape}")
    return found


def _floats(arrays: Arrays) -> Arrays:
    return {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}


def _largest(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(x).max(0, initial=1, where=np.isfinite(x)), float)


def _action_mismatches(found: Arrays, expected: Arrays) -> np.ndarray:
    """The rows in which a discrete output differs."""
    is_mismatch = np.zeros(rows := len(next(iter(found.values()))), bool)
    for name in found.keys() - _floats(found):
        is_mismatch |= (found[name] != expected[name][:rows]).reshape(rows, -1).any(1)
    return is_mismatch


def _float_mismatch(
    found: Arrays, expected: Arrays, limits: Arrays, skipped_rows: np.ndarray
) -> tuple[str, int] | None:
    """The first error beyond its limit, in words, and its row. A limit of NaN lets anything pass."""
    for name, limit in limits.items():
        ours, theirs = found[name].astype(float), expected[name][: len(skipped_rows)].astype(float)
        with np.errstate(invalid="ignore"):
            is_right = (abs(ours - theirs) <= limit) | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        is_wrong = ~is_right & ~np.isnan(limit)
        is_wrong[skipped_rows] = False
        if is_wrong.any():
            place = tuple(np.argwhere(is_wrong)[0])
            return f"{name} is {ours[place]:g} where the policy gives {theirs[place]:g}", place[0]
    return None


def _compare_floats(found: Arrays, expected: Arrays, limits: Arrays, skipped_rows: np.ndarray, inputs: Arrays) -> None:
    if mismatch := _float_mismatch(found, expected, limits, skipped_rows):
        raise _refusal(f"{mismatch[0]}, at {_describe(inputs, mismatch[1])}")


def _describe(inputs: Arrays, row: int) -> str:
    shown = {
        name: np.array2string(x[row].ravel(), threshold=12) for name, x in inputs.items() if name.startswith("obs")
    }
    return ", ".join(f"{name} = {values}" for name, values in shown.items())


def _refusal(problem: str) -> ValueError:
    return ValueError(
        f"the ONNX model does not act as the policy does, so it was not written: {problem}. A name that ends in .jax "
        "gives JAX's own format."
    )


def _step_inputs(
    rng: np.random.Generator,
    policy: Reference,
    observation_space: Space,
    sample: Callable[[np.random.Generator, Leaf], np.ndarray],
    step: int,
) -> Arrays:
    """All but the memory."""
    obs = jax.tree.leaves(spaces.map_leaves(functools.partial(sample, rng), observation_space))
    return dict(zip(policy.input_names, obs, strict=False)) | {
        "first": rng.random(ROWS) < (0.25 if step else 1),
        "last_reward": sample(rng, Box(-np.inf, np.inf, ())),
        "seed": np.array(step, np.uint32),
    }
