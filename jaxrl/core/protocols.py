"""What the training loop asks of environments, policies and agents."""

from typing import Any, Protocol

from gymnasium import Space

from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, ArrayLike, Key, Metrics, PyTree, Scalar


class Step(Record):
    """What one action led to.

    Attributes:
        obs: The next observation.
        reward: One number. A team, whose actions are a `Dict`, may give a dict with a number for each of those keys.
        terminated: The episode reached an ending.
        truncated: The episode is cut short. The library adds the time limit, so most environments leave this out.
        info: Any pytree of arrays, with the same shapes at every step.
        score: What an episode's reported return counts, if not the reward.
    """

    obs: PyTree
    reward: Any
    terminated: ArrayLike = False
    truncated: ArrayLike = False
    info: PyTree = None
    score: ArrayLike | None = None
    _bad_flags: dict[str, Array] | None = None  # Where a flag that came as a float was not finite, by its name.


class Environment(Protocol):
    """One instance of a task, as two pure functions on a pytree whose leaves are its physics.

    A family of tasks also has `sample_task(key)`, which returns a copy with other leaves.
    """

    @property
    def observation_space(self) -> Space: ...

    @property
    def action_space(self) -> Space: ...

    def reset(self, key: Key) -> tuple[PyTree, PyTree]:
        """A new episode's state and first observation."""

    def step(self, key: Key, state: PyTree, action: PyTree) -> tuple[PyTree, Step]:
        """The next state, and what the agent learns of it."""


class Decision(Record):
    """A policy's answer for a batch of observations.

    Attributes:
        action: In the environment's units.
        memory: To be passed to the next `act`.
        extras: What learning needs later, such as log-probabilities. It ends up in `Rollout.extras`.
    """

    action: PyTree
    memory: PyTree = None
    extras: PyTree = None


class Policy(Protocol):
    """A pytree of all that acting needs, and nothing else.

    One whose memory must follow the warm-up's random actions also has `at_random()`, which gives the policy for that.
    """

    def init_memory(self, key: Key, num_envs: int) -> PyTree:
        """What the policy carries from step to step, such as a noise process; `None` if nothing."""

    def act(
        self, key: Key, memory: PyTree, obs: PyTree, *, first: Array | None = None, last_reward: Array | None = None
    ) -> Decision:
        """Act on `[B, ...]` observations.

        The policy clears its own memory where `first` marks the start of an episode. So the memory that it returns
        at an episode's last step still belongs to that episode's final observation.
        """


class TaskFamily(Protocol):
    """What an agent's own `iterate` is given of the environment."""

    @property
    def num_envs(self) -> int:
        """The instances to share out among the tasks."""

    def draw(self, key: Key) -> PyTree:
        """A task of the family."""

    def collect(self, key: Key, task: PyTree, policy: Policy, *, num_envs: int, length: int) -> tuple[Rollout, Metrics]:
        """A rollout that begins with new episodes; and their `episodes`, `episode_return` and `episode_length`."""


class IterateOutput(Record):
    """What an agent's own `iterate` did.

    Attributes:
        rollout: Every step that it took, `[rollouts * rollout_length, num_envs, ...]`, to be counted and checked.
        episode_metrics: Those to report of what `collect` gave, each as `[N]`. The loop pools them.
    """

    state: Any
    metrics: Metrics
    rollout: Rollout
    episode_metrics: Metrics


class Agent(Protocol):
    """An immutable pytree of settings. It owns no environment and no loop.

    An agent that wants random experience before it learns also has a static `warmup_steps`, and a method
    `store(state, rollout) -> state` that takes a rollout in without learning from it. One whose state follows
    episodes from rollout to rollout has `end_episodes(state) -> state`, for when Python environments start anew.

    The loop also reads `init_learner`, `updates` and `buffer_size`, if it has them, with their meanings in the built-in
    agents. If it can learn from an older policy's rollouts, `allows_policy_lag` is true. Only the built-in agents, and
    their subclasses, run on several devices.

    One that must choose what to collect has `iterate(key, state, tasks, progress)` in place of `learn`. That is given a
    `TaskFamily`, and returns an `IterateOutput`. It also has a static `rollouts`: how many times `rollout_length` steps
    of `num_envs` instances that takes.
    """

    @property
    def rollout_length(self) -> int:
        """Steps of each environment between two calls of `learn`."""

    def init(self, key: Key, spec: Spec) -> Any:
        """The agent's state: a pytree with the attribute `learner`, and replay if there is any."""

    def policy(self, learner: Any, *, explore: bool) -> Policy:
        """The policy to collect with, or with `explore=False` the greedy one."""

    def learn(self, key: Key, state: Any, rollout: Rollout, progress: Scalar) -> tuple[Any, Metrics]:
        """Learn from one rollout. `progress` runs from 0 to 1 over a run, and each metric is one number."""
