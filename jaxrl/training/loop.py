"""The pure training loop. A whole run can go under `jit` and `vmap`."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxrl.agents.policies import RandomPolicy
from jaxrl.core import checks
from jaxrl.core.arrays import strongly_typed
from jaxrl.core.counter import Counter
from jaxrl.core.protocols import Agent, Policy
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, Key, Metrics, Scalar
from jaxrl.envs import vector
from jaxrl.envs.collecting import Collector, collect
from jaxrl.envs.vector import VectorEnv
from jaxrl.training import faults
from jaxrl.training.faults import Fault

EPISODE_METRICS = ("episodes", "episode_return", "episode_length")
_RESERVED = ("step", "eval_return", *EPISODE_METRICS)

Learn: TypeAlias = Callable[[Key, Any, Rollout, Scalar], tuple[Any, Metrics]]


class RunState(Record):
    """Everything that a run carries. Beyond the members below, its layout is private."""

    key: Key
    agent: Any
    collector: Collector
    count: Counter
    horizon: Array
    fault: Fault

    @property
    def learner(self) -> Any:
        """For `agent.policy`, `agent.value` and `agent.update`."""
        return self.agent.learner

    @property
    def steps(self) -> Any:
        """The exact number of environment steps so far. Read it outside `jit`."""
        return self.count.exact()

    @property
    def diverged(self) -> Array:
        """Whether any quantity has become NaN or infinite."""
        return self.fault.found

    def check(self) -> None:
        """Raise `TrainingError` if the run, or any of several vmapped ones, has diverged. Call it outside `jit`."""
        for member in zip(*jnp.atleast_1d(self.diverged).nonzero(), strict=True):
            index = member[: self.diverged.ndim]
            jax.tree.map(lambda leaf, index=index: leaf[index], self.fault).raise_if_found()


def start(key: Key, agent: Agent, env: VectorEnv, *, steps: int) -> RunState:
    """Set up a run, and do the agent's warm-up of random actions.

    Args:
        steps: The horizon: schedules see progress 1 after this many environment steps, the warm-up included.
    """
    steps = checked_steps(agent, env, steps)
    return _start(key, agent, env, float(steps), warmup_iterations(agent, env, steps))


def run(agent: Agent, env: VectorEnv, state: RunState, *, iterations: int) -> tuple[RunState, Metrics]:
    """Repeat "take the policy, collect a rollout, learn" in a `lax.scan`.

    Returns:
        The new state, and each metric as `[iterations]`: the agent's own, `step` (a float32, so rounded past 2**24),
        and `episodes`, `episode_return` and `episode_length` for the episodes that ended in that iteration. The last
        two are NaN where none did.

    Example:
        >>> import jaxrl
        >>> agent, env = jaxrl.PPO(rollout_length=32), jaxrl.make("CartPole-v1", num_envs=4)
        >>> state = start(jax.random.key(0), agent, env, steps=1280)
        >>> state, metrics = run(agent, env, state, iterations=10)
        >>> state.steps, metrics["episode_return"].shape
        (1280, (10,))
    """
    vector.check(env)
    return _run(agent, env, state, checks.count("iterations", iterations))


def checked_steps(agent: Agent, env: VectorEnv, steps: int) -> int:
    """`steps` as an int, provided that the agent and the environment are what they should be."""
    if isinstance(agent, type) or not hasattr(agent, "learn"):
        raise TypeError(f"agent must be an instance, such as jaxrl.PPO(), but is {agent!r}.")
    vector.check(env)
    return checks.count("steps", steps)


def iterations_for(agent: Agent, env: VectorEnv, steps: int) -> int:
    """How many iterations it takes to reach at least this many environment steps."""
    return -(-steps // (agent.rollout_length * env.num_envs))


def warmup_iterations(agent: Agent, env: VectorEnv, steps: int) -> int:
    return iterations_for(agent, env, min(getattr(agent, "warmup_steps", 0), steps))


@functools.partial(jax.jit, static_argnames="warmup")
def _start(key: Key, agent: Any, env: VectorEnv, horizon: float, warmup: int) -> RunState:
    key, agent_key, reset_key, memory_key = jax.random.split(key, 4)
    state = RunState(
        key=key,
        agent=strongly_typed(agent.init(agent_key, env.spec)),
        collector=Collector(episodes=env.reset(reset_key), memory=None),
        count=Counter.of(0),
        horizon=jnp.float32(horizon),
        fault=Fault.none(),
    )
    if warmup:

        def store(key: Key, agent_state: Any, rollout: Rollout, progress: Scalar) -> tuple[Any, Metrics]:
            return agent.store(agent_state, rollout), {}

        def iteration(state: RunState) -> tuple[RunState, _Row]:
            return _iterate(env, state, RandomPolicy(spec=env.spec), store, agent.rollout_length)

        state, _ = _repeat(iteration, state, warmup, warmup)
    memory = agent.policy(state.learner, explore=True).init_memory(memory_key, env.num_envs)
    return state.replace(collector=state.collector.replace(memory=strongly_typed(memory)))


@functools.partial(jax.jit, static_argnames="iterations")
def _run(agent: Agent, env: VectorEnv, state: RunState, iterations: int) -> tuple[RunState, Metrics]:
    return advance(agent, env, state, iterations, iterations)


def advance(
    agent: Agent, env: VectorEnv, state: RunState, iterations: int | Array, rows: int
) -> tuple[RunState, Metrics]:
    """`run`, with room for `rows` rows of metrics. `iterations` may be traced, so one program serves every length."""

    def iteration(state: RunState) -> tuple[RunState, _Row]:
        return _iterate(env, state, agent.policy(state.learner, explore=True), agent.learn, agent.rollout_length)

    state, metrics = _repeat(iteration, state, iterations, rows)
    # Bad weights show in the next iteration's metrics, but the last update has no next iteration.
    broken = faults.any_in(agent.policy(state.learner, explore=False))
    return state.replace(fault=state.fault.note(["a policy weight"], 0, state.count, found=broken)), metrics


class _Row(Record):
    """What an iteration reports, as one vector, so that keeping it costs one write.

    The vector holds the position that `faults.first_in` found, and then the metrics.
    """

    values: Array
    metrics: tuple[str, ...] = static()
    watched: tuple[str, ...] = static()
    shape: tuple[int, ...] = static()


def _iterate(env: VectorEnv, state: RunState, policy: Policy, learn: Learn, length: int) -> tuple[RunState, _Row]:
    key, collect_key, learn_key = jax.random.split(state.key, 3)
    progress = jnp.minimum(state.count.approximate() / state.horizon, 1.0)
    collector, rollout, episode_metrics = collect(collect_key, env, policy, state.collector, length)
    agent_state, metrics = learn(learn_key, state.agent, rollout, progress)
    count = state.count.add(length * env.num_envs)

    if taken := sorted(metrics.keys() & _RESERVED):
        raise ValueError(f"the agent reports {taken[0]!r}, which is one of the loop's own metrics; rename it.")
    checks.scalars(**metrics)
    # Losses first: of the metrics that turn NaN together, they are the cause.
    metrics = dict(sorted(metrics.items(), key=lambda item: ("loss" not in item[0], "actor" in item[0], item[0])))
    metrics |= episode_metrics | {"step": count.approximate()}
    row = _Row(
        values=jnp.array([faults.first_in(rollout), *metrics.values()], jnp.float32),
        metrics=tuple(metrics),
        watched=tuple(name for name, _ in faults.watched(rollout)),
        shape=rollout.rewards.shape,
    )
    return state.replace(key=key, agent=agent_state, collector=collector, count=count), row


def _repeat(
    iteration: Callable[[RunState], tuple[RunState, _Row]], state: RunState, iterations: int | Array, rows: int
) -> tuple[RunState, Metrics]:
    iteration = jax.jit(iteration, inline=True)  # So that asking for its shapes and running it share one trace.
    _, form = jax.eval_shape(iteration, state)

    def body(index: Array, carry: tuple[RunState, Array]) -> tuple[RunState, Array]:
        state, row = iteration(carry[0])
        return state, jax.lax.dynamic_update_index_in_dim(carry[1], row.values, index, 0)

    # With a fixed number of iterations, this is a `lax.scan`.
    end, table = jax.lax.fori_loop(0, iterations, body, (state, jnp.zeros((rows, *form.values.shape), jnp.float32)))
    metrics = dict(zip(form.metrics, table[:, 1:].T, strict=True))
    return end.replace(fault=_first_fault(state, form, table, iterations)), metrics


def _first_fault(before: RunState, form: _Row, table: Array, iterations: int | Array) -> Fault:
    """Search the finished table, which spares the loop from doing so."""
    length, num_envs = form.shape
    time, place = jnp.divmod(table[:, 0].astype(jnp.int32), len(form.watched))
    must_be_finite = jnp.array([name not in EPISODE_METRICS for name in form.metrics])
    bad = jnp.column_stack([time < length, ~jnp.isfinite(table[:, 1:]) & must_be_finite])
    bad &= (jnp.arange(len(table)) < iterations)[:, None]
    row = bad.any(1).argmax()
    column = bad[row].argmax()
    which = jnp.where(column == 0, place[row], len(form.watched) + column - 1)
    step = before.count.add_product(row * length + jnp.minimum(time[row] + 1, length), num_envs)
    return before.fault.note(form.watched + form.metrics, which, step, found=bad.any())
