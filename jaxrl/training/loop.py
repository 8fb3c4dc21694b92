"""The pure training loop. A whole run can go under `jit` and `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import checks
from jaxrl.core.protocols import Agent
from jaxrl.core.types import Array, Key, Metrics
from jaxrl.envs import registry
from jaxrl.envs.collecting import collect
from jaxrl.envs.registry import Env
from jaxrl.envs.vector import VectorEnv
from jaxrl.training import iteration
from jaxrl.training.iteration import Row
from jaxrl.training.state import RunState


def start(key: Key, agent: Agent, env: VectorEnv, *, steps: int) -> RunState:
    """Set up a run, and do the agent's warm-up of random actions.

    Args:
        steps: The horizon: schedules see progress 1 after this many environment steps, the warm-up included.
    """
    registry.check(env, compiled=True)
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
    registry.check(env, compiled=True)
    return _run(agent, env, state, checks.count("iterations", iterations))


def checked_steps(agent: Agent, env: Env, steps: int) -> int:
    """`steps` as an int, provided that the agent and the environment are what they should be."""
    if isinstance(agent, type) or not hasattr(agent, "learn"):
        raise TypeError(f"agent must be an instance, such as jaxrl.PPO(), but is {agent!r}.")
    registry.check(env)
    return checks.count("steps", steps)


def iterations_for(agent: Agent, env: Env, steps: int) -> int:
    """How many iterations it takes to reach at least this many environment steps."""
    return -(-steps // (agent.rollout_length * env.num_envs))


def warmup_iterations(agent: Agent, env: Env, steps: int) -> int:
    return iterations_for(agent, env, min(getattr(agent, "warmup_steps", 0), steps))


@functools.partial(jax.jit, static_argnames="warmup")
def _start(key: Key, agent: Any, env: VectorEnv, horizon: float, warmup: int) -> RunState:
    state = iteration.initial(key, agent, env.spec, horizon, env.reset)
    if warmup:
        state, _ = _repeat(lambda state: _iterate(agent, env, state, learns=False), state, warmup, warmup)
    return state


@functools.partial(jax.jit, static_argnames="iterations")
def _run(agent: Agent, env: VectorEnv, state: RunState, iterations: int) -> tuple[RunState, Metrics]:
    return advance(agent, env, state, iterations, iterations)


def advance(
    agent: Agent, env: VectorEnv, state: RunState, iterations: int | Array, rows: int
) -> tuple[RunState, Metrics]:
    """`run`, with room for `rows` rows of metrics. `iterations` may be traced, so one program serves every length."""
    state, metrics = _repeat(lambda state: _iterate(agent, env, state, learns=True), state, iterations, rows)
    return state.replace(fault=iteration.weight_fault(agent, state.learner, state.fault, state.count)), metrics


def _iterate(agent: Agent, env: VectorEnv, state: RunState, *, learns: bool) -> tuple[RunState, Row]:
    policy = iteration.collecting_policy(agent, state.learner, env.spec, learns=learns)
    key = iteration.collect_key(state.key)
    collector, rollout, episode_metrics = collect(key, env, policy, state.collector, agent.rollout_length)
    return iteration.absorb(
        agent, env.spec, state.replace(collector=collector), rollout, episode_metrics, learns=learns
    )


def _repeat(
    once: Callable[[RunState], tuple[RunState, Row]], state: RunState, iterations: int | Array, rows: int
) -> tuple[RunState, Metrics]:
    once = jax.jit(once, inline=True)  # So that asking for its shapes and running it share one trace.
    _, form = jax.eval_shape(once, state)

    def body(index: Array, carry: tuple[RunState, Array]) -> tuple[RunState, Array]:
        state, row = once(carry[0])
        return state, jax.lax.dynamic_update_index_in_dim(carry[1], row.values, index, 0)

    # With a fixed number of iterations, this is a `lax.scan`.
    end, table = jax.lax.fori_loop(0, iterations, body, (state, jnp.zeros((rows, *form.values.shape), jnp.float32)))
    fault = iteration.first_fault(state.fault, state.count, form, table, iterations)
    return end.replace(fault=fault), form.columns(table)
