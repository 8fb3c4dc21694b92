"""The learner's side of the workers: asking for rollouts ahead of time, and replacing a worker that fails.

Each worker owns some columns of every rollout, so replay sees each environment's steps in order.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import cloudpickle
import jax
import numpy as np

from jaxrl.core.types import Array, Key, PyTree
from jaxrl.envs.registry import Env
from jaxrl.interfaces.protocols import AnyAgent
from jaxrl.interfaces.value_checks import InvalidValueError
from jaxrl.loop import iteration
from jaxrl.loop.state import RunState
from jaxrl.spaces import Spec
from jaxrl.training.drivers import ray_cluster
from jaxrl.training.drivers.ray_worker import Inherited, Worker
from jaxrl.training.drivers.sources import Collected, InvalidValueAt
from jaxrl.training.signals import Signals

# A worker is given up on at its third failure in a row, or within this time.
_MOST_FAILURES, _WITHIN_SECONDS = 3, 600.0
_STARTING_SECONDS, _CLOSING_SECONDS = 30, 5.0
_OWN_KEYS = 2**31  # Splitting the run's key would repeat the keys that the run itself takes.


@dataclasses.dataclass(kw_only=True)
class _Member:
    """`orders` are the rollouts that it owes, each with the iteration whose policy it has."""

    index: int
    actor: Any = None
    opening: object = None
    orders: collections.deque[tuple[object, int]] = dataclasses.field(default_factory=collections.deque)
    failures: list[float] = dataclasses.field(default_factory=list)
    is_new: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Orders:
    """`warmup` and `total` are the iterations that are still to come."""

    workers: int
    lag: int
    warmup: int
    total: int


@contextlib.contextmanager
def open_pool(agent: AnyAgent, env: Env, key: Key, orders: Orders, signals: Signals) -> Iterator["Pool"]:
    try:
        pickled = cloudpickle.dumps((agent, env))
    except Exception as error:
        raise TypeError(f"workers need an agent and an environment that can be pickled: {error}") from error
    with ray_cluster.joined(orders.workers) as ray:
        pool = Pool(ray, agent, env.spec, pickled, jax.random.fold_in(key, _OWN_KEYS), orders, signals)
        try:
            yield pool
            pool.close()
        finally:
            pool.dismiss()


class Pool:
    def __init__(
        self, ray: ModuleType, agent: AnyAgent, spec: Spec, pickled: bytes, key: Key, orders: Orders, signals: Signals
    ) -> None:
        self._ray, self._agent, self._spec, self._pickled, self._key = ray, agent, spec, pickled, key
        self._orders, self._signals, self._done = orders, signals, 0
        self._kind = ray.remote(num_cpus=1, num_gpus=0)(Worker)
        self._members = [_Member(index=index) for index in range(orders.workers)]
        for member in self._members:
            self._open(member)

    def collect(self, state: RunState, learner: PyTree, *, learns: bool) -> Collected:
        """The next iteration's rollout, by a policy that is at most `lag` iterations old."""
        leaves = jax.device_get(_policies(self._agent, learner, self._spec))
        shared = {flag: self._ray.put(leaves[flag]) for flag in {learns, True}}
        for member in self._members:
            self._order(member, shared)
        parts, lags, restarts = zip(*(self._receive(member, shared) for member in self._members), strict=True)
        self._done += 1

        for rollout, time_in_it, _ in parts:
            if isinstance(rollout, InvalidValueError):
                raise InvalidValueAt(rollout.quantity, time_in_it)
        ended = np.array([part[1] for part in parts], np.float32)
        count, sums = ended[:, 0].sum(), (ended[:, :1] * ended[:, 1:]).sum(0)
        totals = {name: sum(part[2][name] for part in parts) for name in parts[0][2]}
        return Collected(
            rollout=jax.tree.map(lambda *columns: np.concatenate(columns, axis=1), *(part[0] for part in parts)),
            ended=np.array([count, *sums / max(count, 1)], np.float32),
            memory=state.collector.memory,
            has_restarted=any(restarts),
            metrics=totals | {"policy_lag": float(np.mean(lags))},
        )

    def close(self) -> None:
        """Wait for every environment's `close()`, however slow, and raise what one of them raised."""
        errors = []
        for member, closing in [(member, member.actor.close.remote()) for member in self._members]:
            try:
                self._wait_for(closing, member)
            except self._ray.exceptions.RayTaskError as error:
                errors.append(error.cause)
            except self._ray.exceptions.RayError:
                logging.getLogger("jaxrl").warning(f"worker {member.index} died before it closed its environments.")
        if errors:
            raise errors[0]

    def dismiss(self) -> None:
        """After an error a worker may hang, so this waits only briefly."""
        self._ray.wait(
            [m.actor.close.remote() for m in self._members], num_returns=len(self._members), timeout=_CLOSING_SECONDS
        )
        for member in self._members:
            self._ray.kill(member.actor)

    def _open(self, member: _Member) -> None:
        size, (self._key, key) = self._spec.num_envs // len(self._members), jax.random.split(self._key)
        member.actor, member.is_new = self._kind.remote(), True
        member.opening = member.actor.open.remote(
            Inherited(), self._pickled, member.index * size, size, np.asarray(jax.random.key_data(key))
        )
        member.orders.clear()

    def _order(self, member: _Member, shared: dict[bool, object]) -> None:
        while len(member.orders) <= self._orders.lag and (due := self._done + len(member.orders)) < self._orders.total:
            learns = due >= self._orders.warmup
            order = member.actor.collect.remote(shared[learns], shared[True] if member.is_new else None, learns)
            member.orders.append((order, self._done))
            member.is_new = False

    def _receive(self, member: _Member, shared: dict[bool, object]) -> tuple[Any, int, bool]:
        """What the worker collected, how old its policy is, and whether it had to be replaced."""
        attempts = 0
        while True:
            order, version = member.orders.popleft()
            try:
                if member.opening is not None:
                    member.opening = self._wait_for(member.opening, member)
                return self._wait_for(order, member), self._done - version, attempts > 0
            except self._ray.exceptions.RayError as error:
                attempts, now = attempts + 1, time.monotonic()
                member.failures = [*(then for then in member.failures if now - then < _WITHIN_SECONDS), now]
                if max(attempts, len(member.failures)) >= _MOST_FAILURES:
                    raise _own_error(error, member.index) from error
                problem = repr(getattr(error, "cause", None) or type(error).__name__)
                logging.getLogger("jaxrl").warning(f"worker {member.index} failed with {problem}; replacing it.")
            self._ray.kill(member.actor)
            self._open(member)
            self._order(member, shared)

    def _wait_for(self, promise: object, member: _Member) -> Any:
        for seconds in itertools.count(1):
            if self._ray.wait([promise], timeout=1.0)[0]:
                return self._ray.get(promise)
            self._signals.leave_if_asked()
            if seconds == _STARTING_SECONDS and promise is member.opening:
                logging.getLogger("jaxrl").warning(
                    f"worker {member.index} has not started; it needs a free CPU in Ray."
                )


def _own_error(error: Exception, index: int) -> BaseException:
    """What the environment raised, if it raised anything."""
    cause = getattr(error, "cause", None)
    cause = cause if isinstance(cause, Exception) else ChildProcessError(f"worker {index} keeps dying.")
    cause.add_note(f"Worker {index} has failed {_MOST_FAILURES} times, so the run ends.")
    return cause


@jax.jit
def _policies(agent: AnyAgent, learner: PyTree, spec: Spec) -> list[list[Array]]:
    """The leaves of the warm-up's policy, and of the exploring one."""
    return [jax.tree.leaves(iteration.collecting_policy(agent, learner, spec, learns=flag)) for flag in (False, True)]
