"""One run on a JAX environment, over several devices."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrl.core import footprint
from jaxrl.core.arrays import strongly_typed
from jaxrl.envs.playing import key_from
from jaxrl.training import loop, sharding
from jaxrl.training.compiling import calls_lapack, donating
from jaxrl.training.drivers.base import Driver
from jaxrl.training.drivers.compiled import Compiled
from jaxrl.training.runs import Run


@contextlib.contextmanager
def driving(runs: Sequence[Run], cohort: dict[int, Run]) -> Iterator[Driver]:
    (run,) = runs
    plan, mesh = run.plan, run.plan.mesh
    agent, env = strongly_typed((run.agent, plan.env))
    if len(mesh.local_devices) > 1 and calls_lapack(env):
        raise ValueError(
            "this environment calls LAPACK, which can deadlock on several CPU devices; use one, or workers."
        )
    if run.state is None:
        warmup, prefill = loop.warmup_iterations(agent, env, plan.steps), loop.recorded(agent, env, plan.prefill)
        start = footprint.guarded(sharding.start)
        state = start(key_from(run.seed), agent, env, float(plan.steps), warmup, prefill, mesh)
    else:
        state, run.state = sharding.placed(run.state, mesh), None
    state.fault.raise_if_found()
    yield _Sharded(state, functools.partial(donating(sharding.advance, "rows", "mesh"), agent, env, mesh=mesh))


class _Sharded(Compiled):
    def learner(self, slot: int) -> Any:
        return sharding.local_learner(self._state)
