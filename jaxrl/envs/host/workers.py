"""A pool of single environments, shared out among subprocesses.

Gymnasium's `AsyncVectorEnv` is not used for this. It forks, which is unsafe once JAX has threads, or else runs the
user's script again in each child. It also needs a process for every instance, and hangs on an exception that cannot be
pickled. A worker here is a fresh interpreter that is sent its factories.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle
import jax
import numpy as np

from jaxrl.core.spaces import Spec
from jaxrl.envs.host import instances
from jaxrl.envs.host.episodes import FROM_ENVIRONMENT
from jaxrl.envs.host.instances import Factory, Instances
from jaxrl.envs.host.pool import Leaves, Outcome

Reply = TypeVar("Reply")

_SECONDS_TO_CLOSE = 10.0
_SECONDS_BETWEEN_CHECKS = 0.5
# Once its input ends, it asks the worker to close, and then kills their process group.
_REAPER = "read _; kill -TERM $PPID; sleep 2; kill -KILL 0"


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.is_busy = False
        # The accelerator is the learner's. In a session of its own, a worker is spared the terminal's Ctrl-C.
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "JAX_PLATFORMS": "cpu"}
        watched, self.lifeline = multiprocessing.Pipe(duplex=False)  # It closes when this process dies.
        with theirs, watched:
            ends = theirs.fileno(), watched.fileno()
            program = f"import {__name__} as workers; workers.serve{ends}"
            command = [sys.executable, "-P", "-c", program, *sys.argv[1:]]
            self.process = subprocess.Popen(command, pass_fds=ends, env=variables, start_new_session=True)

    def send(self, message: Any) -> None:
        self.is_busy = True
        with contextlib.suppress(OSError):  # `receive` will say why.
            self.connection.send(message)

    def receive(self) -> Any:
        try:
            if not self.connection.poll():
                raise EOFError
            reply = self.connection.recv()
        except (EOFError, OSError):
            death = RuntimeError(f"environment worker {self.process.pid} died: {self._cause()}.")
            death.add_note(FROM_ENVIRONMENT)
            raise death from None
        self.is_busy = False
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def _cause(self) -> str:
        try:
            status = self.process.wait(_SECONDS_TO_CLOSE)
        except subprocess.TimeoutExpired:
            return "it closed its connection"
        return f"it exited with status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"


class Workers:
    """Gives what `Instances` would, however many workers there are."""

    instances = ()

    def __init__(self, workers: list[_Worker], shares: list[slice]) -> None:
        self._workers, self._shares, self.size = workers, shares, shares[-1].stop

    def call(
        self,
        function: Callable[..., Reply],
        arguments: Callable[[slice], Sequence[object]],
        while_waiting: Callable[[], None] = lambda: None,
    ) -> list[Reply]:
        """Each worker's `function(its_instances, *arguments(their_rows))`."""
        return _ask(self._workers, [(function, *arguments(share)) for share in self._shares], while_waiting)

    def reset(self, seeds: list[int]) -> Leaves:
        return _joined(self.call(Instances.reset, lambda share: [seeds[share]]))

    def render(self) -> Any:
        return _ask(self._workers[:1], [(Instances.render,)])[0]

    def watch(self, keys: tuple[str, ...], every_step: bool) -> None:
        self.call(Instances.watch, lambda _: [keys, every_step])

    def set_attributes(self, values: Mapping[str, object]) -> None:
        self.call(Instances.set_attributes, lambda _: [values])

    def step(self, actions: Leaves) -> Outcome:
        parts = self.call(Instances.step, lambda share: [[leaf[share] for leaf in actions]])
        fields = [field.name for field in dataclasses.fields(Outcome) if field.name != "infos"]
        outcome = Outcome(**_joined([{name: getattr(part, name) for name in fields} for part in parts]))
        for share, part in zip(self._shares, parts, strict=True):
            outcome.infos |= {share.start + index: values for index, values in part.infos.items()}
        return outcome


@contextlib.contextmanager
def opened(
    factories: Sequence[Factory], spec: Spec, max_episode_steps: int | None, processes: int
) -> Iterator[Workers]:
    """Workers that have made their instances. None outlives the block, or this process."""
    count = min(processes, len(factories))
    shares = [slice(len(factories) * i // count, len(factories) * (i + 1) // count) for i in range(count)]
    try:
        orders = [cloudpickle.dumps((factories[share], spec, max_episode_steps)) for share in shares]
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"a factory must be picklable to go to another process, but: {error}.") from None
    workers: list[_Worker] = []
    try:
        for _ in shares:
            workers.append(_Worker())
        _ask(workers, orders)
        yield Workers(workers, shares)
    finally:
        _stop(workers)


def _ask(workers: list[_Worker], messages: Sequence[Any], meanwhile: Callable[[], None] = lambda: None) -> list[Any]:
    """Each worker's reply. They are read as they come, so that one's failure is not hidden by another's slowness."""
    for worker, message in zip(workers, messages, strict=True):
        worker.send(message)
    replies = {}
    while waiting := [worker for worker in workers if worker.is_busy]:
        meanwhile()
        ready = wait([worker.connection for worker in waiting], _SECONDS_BETWEEN_CHECKS)
        for worker in waiting:
            # A dead worker's connection stays open if a child of the environment has inherited it.
            if worker.connection in ready or worker.process.poll() is not None:
                replies[worker] = worker.receive()
    return [replies[worker] for worker in workers]


def _stop(workers: list[_Worker]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    try:
        for worker in workers:
            if worker.is_busy:
                worker.process.terminate()
            worker.connection.close()
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            # Its whole group, in case the environment had started processes and could not close them.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.process.pid, signal.SIGKILL)
            worker.process.wait()
            worker.lifeline.close()


def _joined(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


@contextlib.contextmanager
def _tied_to_parent(lifeline: int) -> Iterator[None]:
    """A shell ends this worker if its parent is killed. A thread could not, if native code hung with the GIL."""
    parent, quiet = os.getppid(), subprocess.DEVNULL
    reaper = subprocess.Popen(["/bin/sh", "-c", _REAPER], stdin=lifeline, stdout=quiet, stderr=quiet)
    os.close(lifeline)
    try:
        yield
    finally:
        if os.getppid() == parent:
            reaper.kill()
            reaper.wait()


def serve(descriptor: int, lifeline: int) -> None:
    """A worker's whole life. It closes its instances when the connection ends, as it does if the parent dies."""
    os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with _tied_to_parent(lifeline), Connection(descriptor) as connection, contextlib.ExitStack() as stack:
        pool = None
        try:
            while True:
                message = connection.recv()
                try:
                    if pool is None:
                        pool, reply = stack.enter_context(instances.opened(*pickle.loads(message))), None
                    else:
                        reply = message[0](pool, *message[1:])
                except Exception as error:
                    reply = _portable(error)
                connection.send(reply)
        except (EOFError, OSError):
            pass
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Closing is under way.


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note; or a stand-in, if it would not arrive with the same message."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = None
    if copy is None or str(copy) != str(error):
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.__notes__ = [*getattr(error, "__notes__", ())]
    copy.add_note(f"In environment worker {os.getpid()}:\n{trace}")
    return copy
