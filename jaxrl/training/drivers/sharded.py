"""One run on a JAX environment, over several devices."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from jaxrl.accel import memory_limits
from jaxrl.arrays import strongly_typed
from jaxrl.core.types import PyTree
from jaxrl.envs.evaluation_checks import key_from
from jaxrl.loop import data_parallel, online
from jaxrl.training import curriculum
from jaxrl.training.drivers.base import Driver
from jaxrl.training.drivers.compiled import Compiled
from jaxrl.training.drivers.jit_options import calls_lapack, jit_donated
from jaxrl.training.session import Run


@contextlib.contextmanager
def open_driver(runs: Sequence[Run], cohort: dict[int, Run]) -> Iterator[Driver]:
    (run,) = runs
    plan, mesh = run.plan, run.plan.mesh
    assert mesh is not None
    agent, env = strongly_typed((run.agent, curriculum.applied(plan.env, run.task_settings)))
    if len(mesh.local_devices) > 1 and calls_lapack(env):
        raise ValueError(
            "this environment calls LAPACK, which can deadlock on several CPU devices; use one, or workers."
        )
    if run.state is None:
        warmup, prefill = online.warmup_iterations(agent, env, plan.steps), online.recorded(agent, env, plan.prefill)
        start = memory_limits.guarded(data_parallel.start)
        state = start(key_from(run.seed), agent, env, float(plan.steps), warmup, prefill, plan.transfer, mesh)
    else:
        state, run.state = data_parallel.placed(run.state, mesh), None
    state.fault.raise_if_found()
    yield _Sharded(state, functools.partial(jit_donated(data_parallel.advance, "rows", "mesh"), agent, mesh=mesh), env)


class _Sharded(Compiled):
    def learner(self, slot: int) -> PyTree:
        return data_parallel.local_learner(self._state)
