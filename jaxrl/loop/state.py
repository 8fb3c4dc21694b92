"""What a run carries."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import modes
from jaxrl.core.counter import Counter
from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs.collecting import Collector
from jaxrl.loop.divergence import Fault


class RunState(Record):
    """Everything that a run carries. Beyond its documented members, its layout is private."""

    key: Key
    agent: PyTree
    collector: Collector
    count: Counter
    horizon: Array
    fault: Fault

    @property
    def learner(self) -> PyTree:
        """For `agent.policy`, `agent.value` and `agent.update`."""
        return self.agent.learner

    @property
    def steps(self) -> Any:
        """The exact number of environment steps so far. Read it outside `jit`."""
        return self.count.exact()

    @property
    def progress(self) -> Array:
        """From 0 to 1, as schedules see it."""
        return jnp.minimum(self.count.approximate() / self.horizon, 1.0)

    @property
    def diverged(self) -> Array:
        """Whether any quantity has become NaN or infinite."""
        return self.fault.found

    @modes.on_host()
    def check(self) -> None:
        """Raise `TrainingError` if the run, or any of several vmapped ones, has diverged. Call it outside `jit`."""
        for member in zip(*jnp.atleast_1d(self.diverged).nonzero(), strict=True):
            index = member[: self.diverged.ndim]
            jax.tree.map(lambda leaf, index=index: leaf[index], self.fault).raise_if_found()
