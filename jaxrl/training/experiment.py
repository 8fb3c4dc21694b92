"""`train`: the loop in chunks, with progress, evaluation and callbacks between them."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.agents.updating import copy
from jaxrl.core import checks
from jaxrl.core.protocols import Agent
from jaxrl.envs import registry
from jaxrl.envs.host.env import shares_instances
from jaxrl.envs.registry import Env
from jaxrl.training import loop
from jaxrl.training.drivers import driving
from jaxrl.training.evaluation import evaluate, key_from
from jaxrl.training.history import History
from jaxrl.training.progress import progress_bar
from jaxrl.training.state import RunState


class StopTraining(Exception):
    """Raise this in a callback to end the run there. `train` then returns what it has."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What a callback is given for each row of the history. It may be kept.

    Attributes:
        step: Environment steps so far.
        metrics: The row.
        learner: For `agent.value` and the like.
        policy: The greedy policy.
    """

    step: int
    metrics: dict[str, float]
    learner: Any = dataclasses.field(repr=False)
    policy: Any = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run.

    Attributes:
        steps: The environment steps that were taken.
        policy: The greedy policy. Call it on an observation, or pass it to `evaluate`.
        history: Arrays of equal length, by name. Each row covers the steps since the one before: `step`; how many
            `episodes` ended, and their mean `episode_return` and `episode_length` (repeated from the row before if
            none did); the means of the agent's metrics; and with `eval_every`, `eval_return` (NaN in between).
        state: The loop's state, which `run` can take further.
    """

    steps: int
    policy: Any = dataclasses.field(repr=False)
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    state: RunState = dataclasses.field(repr=False)


def train(
    agent: Agent,
    env: Env,
    *,
    steps: int,
    seed: int = 0,
    progress: bool = True,
    log_every: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    eval_env: Env | None = None,
    callbacks: Sequence[Callable[[Report], object]] = (),
) -> Result:
    """Train an agent. Nothing but the agent, the environment, `steps` and `seed` affects what it learns.

    Args:
        steps: Environment steps over all instances, rounded up to a whole iteration. So are the intervals.
        progress: Show a bar, if the output is a terminal or a notebook.
        log_every: Steps between rows of the history; by default a hundredth of the run.
        eval_every: Steps between evaluations of the greedy policy. If it is set, there is one at the end too.
        eval_env: Where to evaluate; by default on fresh instances of `env`. It is needed if `env` was made from
            instances, which cannot be made afresh.
        callbacks: Each is called with a `Report` at every row, and may raise `StopTraining`.

    Raises:
        TrainingError: An observation, an action, a reward, a metric or a weight became NaN or infinite.
    """
    steps = loop.checked_steps(agent, env, steps)
    intervals = [max(steps // 100, 1) if log_every is None else checks.count("log_every", log_every)]
    intervals += [] if eval_every is None else [checks.count("eval_every", eval_every)]
    eval_episodes = checks.count("eval_episodes", eval_episodes)
    eval_env = _checked_eval_env(env, eval_env)
    if eval_every is not None and shares_instances(env, eval_env):
        raise ValueError("evaluating would disturb the instances that train; pass an eval_env with its own.")
    if callable(callbacks) or not all(map(callable, callbacks := list(callbacks))):
        raise TypeError(f"callbacks must be a list of functions, but is {callbacks!r}.")

    stride = agent.rollout_length * env.num_envs
    total, step = stride * loop.iterations_for(agent, env, steps), stride * loop.warmup_iterations(agent, env, steps)
    history = History()
    key = key_from(seed)
    with progress_bar(type(agent).__name__, total, enabled=progress) as show, driving(key, agent, env) as driver:
        state = driver.start(steps)
        if step == total:
            warnings.warn(f"the warm-up takes all {total} steps, so nothing is learned; raise steps.", stacklevel=2)
            history.close_row(step)

        while step < total:
            due = [min((step // interval + 1) * interval, total) for interval in intervals]
            iterations = min(loop.iterations_for(agent, env, min(due) - step), driver.chunk)
            state, metrics = driver.advance(state, iterations)
            history.add(metrics)
            step += iterations * stride
            show(step, history.recent_return())
            if step < min(due):
                continue

            measured = {} if eval_every is None else {"eval_return": math.nan}
            if measured and step >= due[1]:
                policy = agent.policy(state.learner, explore=False)
                measured["eval_return"] = evaluate(policy, eval_env, episodes=eval_episodes, seed=seed).mean_return
            if _should_stop(callbacks, agent, state, step, history.close_row(step, **measured)):
                break
    return Result(steps=step, policy=agent.policy(state.learner, explore=False), history=history.columns(), state=state)


def _checked_eval_env(env: Env, eval_env: Env | None) -> Env:
    if eval_env is None:
        return env
    registry.check(eval_env)
    for name in ("observation_space", "action_space"):
        if getattr(eval_env, name) != getattr(env, name):
            raise ValueError(f"eval_env's {name} is {getattr(eval_env, name)}, but env's is {getattr(env, name)}.")
    return eval_env


def _should_stop(
    callbacks: Sequence[Callable[[Report], object]], agent: Agent, state: RunState, step: int, row: dict[str, float]
) -> bool:
    """Call every callback, and say whether any asked to stop."""
    if not callbacks:
        return False
    learner = _copy(state.learner)  # The next chunk takes over the state's memory.
    report = Report(step=step, metrics=row, learner=learner, policy=agent.policy(learner, explore=False))
    stop = False
    for callback in callbacks:
        try:
            callback(report)
        except StopTraining:
            stop = True
    return stop


_copy = jax.jit(copy)
