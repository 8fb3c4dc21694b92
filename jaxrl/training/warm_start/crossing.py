"""One algorithm's policy as the arrays of another's learner, so that the two act alike."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from jaxrl.core.types import PyTree
from jaxrl.spaces import actions
from jaxrl.training.warm_start.parts import Leaf
from jaxrl.training.warm_start.source import Arrays

_LOG_SCALE = "_Scale_0/log_scale"
_HEAD, _SHARED_HEAD, _VALUE_HEAD = "weights/head/", "weights/head_0/", "weights/head_1/"
_NOISE = 0.1  # A deterministic actor has no standard deviation to give, so this is TD3's exploration noise.


def squash_of(names: Sequence[str], settings: Mapping[str, PyTree]) -> str:
    """How a policy with these arrays bounds a continuous action. A normal distribution's mean is clipped."""
    return "clip" if any(name.endswith(_LOG_SCALE) for name in names) else settings.get("squash", "tanh")


def is_optional(leaf: Leaf) -> bool:
    """Whether the greedy action does without this array of the policy."""
    return any(name.startswith(_VALUE_HEAD) or name.endswith(_LOG_SCALE) for name in leaf.in_policy)


def as_learner(policy: Arrays, leaves: Sequence[Leaf], there: Space, here: Space, *, is_linear: bool) -> Arrays:
    """The arrays of `policy`, under the names that the new learner has for them or would have.

    Args:
        there: The action space of the source, and `here` that of the new run.
        is_linear: The source's head is not squashed, so it can be moved to other bounds.
    """
    wanted = {name: leaf for leaf in leaves for name in leaf.in_policy}
    if any(name.startswith(_SHARED_HEAD) for name in wanted):
        head, policy = _SHARED_HEAD, {name.replace(_HEAD, _SHARED_HEAD): x for name, x in policy.items()}
    else:
        head = _HEAD
        policy = {name.replace(_SHARED_HEAD, _HEAD): x for name, x in policy.items() if _VALUE_HEAD not in name}
    if isinstance(there, Box) and isinstance(here, Box) and there.shape == here.shape:
        policy = _with_head(policy, wanted, head, there if is_linear else here, here)

    places = {"obs_stats": "normalizers/obs_stats"} | dict(_stems(name, leaf.name) for name, leaf in wanted.items())

    def moved(name: str) -> str:
        stem = next((stem for stem in places if f"{name}/".startswith(f"{stem}/")), None)
        return wanted[name].name if name in wanted else name if stem is None else places[stem] + name[len(stem) :]

    return {moved(name): array for name, array in policy.items()}


def _with_head(policy: Arrays, wanted: Mapping[str, Leaf], head: str, there: Box, here: Box) -> Arrays:
    """A head for a box gives the mean, and maybe a log standard deviation: as further outputs, or as a parameter."""
    kernel_name, bias_name, scale_name = (head + name for name in ("Dense_0/kernel", "Dense_0/bias", _LOG_SCALE))
    size = actions.size(here)
    if not all(name in side for name in (kernel_name, bias_name) for side in (policy, wanted)):
        return policy
    kernel, bias, (width,) = np.asarray(policy[kernel_name]), np.asarray(policy[bias_name]), wanted[bias_name].shape
    if not {len(bias), width} <= {size, 2 * size}:
        return policy

    (old_centre, old_radius), (centre, radius) = (map(np.ravel, actions.centre_and_radius(x)) for x in (there, here))
    radius = np.where(radius > 0, radius, 1.0)
    stretch, shift = old_radius / radius, (old_centre - centre) / radius
    log_stretch = np.log(np.where(stretch > 0, stretch, 1.0))
    kernels, biases = [kernel[:, :size] * stretch], [bias[:size] * stretch + shift]
    log_scale = np.asarray(policy[scale_name]) + log_stretch if scale_name in policy else None
    if width > size and len(bias) > size:
        kernels, biases = [*kernels, kernel[:, size:]], [*biases, bias[size:] + log_stretch]
    elif width > size:
        constant = np.full(size, math.log(_NOISE)) if log_scale is None else log_scale
        kernels, biases = [*kernels, np.zeros_like(kernels[0])], [*biases, constant]
    changed: PyTree = {kernel_name: np.concatenate(kernels, axis=1), bias_name: np.concatenate(biases)}
    if log_scale is not None and scale_name in wanted:
        changed[scale_name] = log_scale
    return {name: array for name, array in policy.items() if name != scale_name} | changed


def _stems(first: str, second: str) -> tuple[str, str]:
    """Two names of one array, less the words that they both end with."""
    ours, theirs = first.split("/"), second.split("/")
    while len(ours) > 1 and len(theirs) > 1 and ours[-1] == theirs[-1]:
        del ours[-1], theirs[-1]
    return "/".join(ours), "/".join(theirs)
