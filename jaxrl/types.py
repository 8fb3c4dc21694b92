"""Type aliases, for annotating an agent or a network of your own."""

from collections.abc import Callable
from typing import TypeAlias

import optax

from jaxrl.core.steps import Steps
from jaxrl.core.types import Array, ArrayLike, Key, Metrics, PyTree, Scalar
from jaxrl.networks.torsos import Activation, Module
from jaxrl.replay.base import BufferState
from jaxrl.replay.samplers import Sampler
from jaxrl.schedules import LearningRate, Scheduled

Cell: TypeAlias = str | Module
OptimizerFactory: TypeAlias = Callable[[Array], optax.GradientTransformation]

__all__ = [
    "Activation",
    "Array",
    "ArrayLike",
    "BufferState",
    "Cell",
    "Key",
    "LearningRate",
    "Metrics",
    "Module",
    "OptimizerFactory",
    "PyTree",
    "Sampler",
    "Scalar",
    "Scheduled",
    "Steps",
]
