"""What the training loop asks of environments, policies and agents.

An ability is a protocol, and the code that serves it asks with `isinstance`. So an agent with a new need gets a new
protocol, and no other agent changes.
"""

from collections.abc import Callable
from typing import Protocol, Self, TypeVar, runtime_checkable

from gymnasium import Space

from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.steps import Steps
from jaxrl.core.types import Array, ArrayLike, Key, Metrics, PyTree, Scalar
from jaxrl.spaces import Spec

StateT = TypeVar("StateT")
LearnerT_contra = TypeVar("LearnerT_contra", contravariant=True)


class Step(Record):
    """What one action led to.

    Attributes:
        obs: The next observation.
        reward: One number. A team, whose actions are a `Dict` or a `Tuple`, may give a number for each part. A
            game gives one for each of its two players.
        terminated: The episode reached an ending.
        truncated: The episode is cut short. The library adds the time limit, so most environments leave this out.
        info: Any pytree of arrays, with the same shapes at every step.
        score: What an episode's reported return counts, if not the reward.
    """

    obs: PyTree
    reward: PyTree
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


@runtime_checkable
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


@runtime_checkable
class FollowsWarmup(Protocol):
    """A policy whose memory must follow the warm-up's random actions."""

    def at_random(self) -> Policy:
        """The policy for the warm-up."""


@runtime_checkable
class KnowsSpaces(Policy, Protocol):
    """A policy that can be checked against an environment, and exported."""

    @property
    def spec(self) -> Spec: ...


class Simulator(Protocol):
    """A JAX environment's step, for a search."""

    def __call__(self, key: Key, states: PyTree, actions: PyTree, /) -> tuple[PyTree, Step]:
        """Where `[B, ...]` actions lead from these states. Nothing is reset."""


@runtime_checkable
class Searches(Protocol):
    """A policy without memory that looks ahead in a JAX environment, when it collects or plays a match."""

    def act_by_search(self, key: Key, simulator: Simulator, states: PyTree, obs: PyTree) -> Decision: ...


class TrainedPolicy(Policy, Protocol):
    """The greedy policy of a built-in agent, or of one that uses `make_policy`."""

    @property
    def spec(self) -> Spec:
        """The spaces that it acts in."""

    def __call__(self, obs: PyTree) -> PyTree:
        """The greedy action for one observation or a batch. A policy with memory refuses; use `act`."""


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

    state: PyTree
    metrics: Metrics
    rollout: Rollout
    episode_metrics: Metrics


class HasPolicy(Protocol):
    """What every agent has, however it learns."""

    def init(self, key: Key, spec: Spec) -> PyTree:
        """The agent's state: a pytree with the attribute `learner`."""

    def policy(self, learner: PyTree, *, explore: bool) -> Policy:
        """The policy to collect with, or with `explore=False` the greedy one."""


@runtime_checkable
class Agent(Protocol[StateT, LearnerT_contra]):
    """An immutable pytree of hyperparameters. It owns no environment and no loop.

    These four members are all that `train` needs. Each further ability is a protocol of its own, such as `HasReplay`,
    which an agent follows by having its members. `isinstance` tells whether it does.
    """

    @property
    def rollout_length(self) -> int:
        """Steps of each environment between two calls of `learn`."""

    def init(self, key: Key, spec: Spec) -> StateT:
        """The agent's state: a pytree with the attribute `learner`, and replay if there is any."""

    def policy(self, learner: LearnerT_contra, *, explore: bool) -> Policy:
        """The policy to collect with, or with `explore=False` the greedy one."""

    def learn(self, key: Key, state: StateT, rollout: Rollout, progress: Scalar) -> tuple[StateT, Metrics]:
        """Learn from one rollout. `progress` runs from 0 to 1 over a run, and each metric is one number."""


@runtime_checkable
class MetaAgent(HasPolicy, Protocol):
    """An agent that chooses what to collect, so that it has `iterate` in place of `learn`."""

    @property
    def rollout_length(self) -> int: ...

    @property
    def rollouts(self) -> int:
        """How many times `rollout_length` steps of `num_envs` instances an iteration takes."""

    def iterate(self, key: Key, state: PyTree, tasks: TaskFamily, progress: Scalar) -> IterateOutput:
        """Collect from tasks of the family, and learn."""


@runtime_checkable
class Updatable(Protocol):
    """An agent whose single updates can be called without a loop."""

    def init_learner(self, key: Key, spec: Spec) -> PyTree:
        """What `update` changes: the state's `learner`, without any replay."""

    def update(self, key: Key, learner: PyTree, batch: PyTree, *, progress: Scalar = 0.0) -> tuple[PyTree, PyTree]:
        """One gradient step, and an `UpdateOutput`."""


@runtime_checkable
class WarmsUp(Protocol):
    """An agent that gets a warm-up of random actions, and `prefill=`."""

    @property
    def warmup_steps(self) -> int:
        """Environment steps before the first call of `learn`."""

    def store(self, state: PyTree, rollout: Rollout) -> PyTree:
        """Take a rollout in without learning from it."""


@runtime_checkable
class FollowsEpisodes(Protocol):
    """An agent whose state follows episodes from rollout to rollout."""

    def end_episodes(self, state: PyTree) -> PyTree:
        """Take the running episodes as cut short, since Python environments start anew, as after a resume."""


@runtime_checkable
class HasReplay(Agent[PyTree, PyTree], Updatable, WarmsUp, FollowsEpisodes, Protocol):
    """An agent that can train offline from its own replay.

    For `train_offline` to size it, it must be a `Record` with the fields `buffer_size`, `warmup_steps` and
    `rollout_length`.
    """

    @property
    def buffer_size(self) -> int: ...

    @property
    def updates(self) -> int:
        """Gradient steps in each call of `learn`."""

    def replace(self, **changes: object) -> Self:
        """A copy with other fields, as a `Record` gives."""

    def sample_batch(self, key: Key, state: PyTree) -> PyTree:
        """A batch for `update`."""


@runtime_checkable
class Validates(Protocol):
    """An agent with replay whose validation losses come from another form of it."""

    def for_validation(self) -> Self:
        """The agent whose every `update` reports all of its losses."""


@runtime_checkable
class TrainsOffline(HasPolicy, Updatable, Protocol):
    """An agent without replay that `train_offline` runs: each update gets `batch_size` random rows of one batch."""

    @property
    def batch_size(self) -> int: ...

    def make_batch(self, steps: Steps) -> PyTree:
        """What `update` takes, for all of a data set's steps."""


@runtime_checkable
class DataParallel(Protocol):
    """An agent that runs with `devices=`. Its state and its learner are `Record`s, and the learner has a `spec`.

    The learner must stay equal on all devices, which the loop checks. The rest of the state is each device's own.
    """

    def per_device(self, devices: int) -> Self:
        """The agent that each device runs, with its share of any batch and buffer."""


@runtime_checkable
class ToleratesLag(Protocol):
    """An agent that says whether it can learn from an older policy's rollouts, for `max_policy_lag=`."""

    @property
    def allows_policy_lag(self) -> bool: ...


@runtime_checkable
class PrefersLag(ToleratesLag, Protocol):
    """An agent whose workers run ahead unless they are told otherwise."""

    @property
    def default_policy_lag(self) -> int: ...


@runtime_checkable
class HasScope(Protocol):
    """An agent that says what it is for, as a `BaseAgent` does. Any other is taken to be for every task."""

    @property
    def maximizes_reward(self) -> bool:
        """Whether to suggest it for learning a task online."""

    def supports(self, action_space: Space) -> bool: ...


@runtime_checkable
class PlaysGames(Protocol):
    """An agent for games in which two players take turns, and for nothing else. Its policy plays both seats."""

    @property
    def uses_search(self) -> bool:
        """Whether its exploring policy `Searches`, which needs a compiled game that hides nothing."""


@runtime_checkable
class HasPrivilegedCritic(Protocol):
    """An agent whose policy does without some keys of the observation, so that `eval_env` may lack them."""

    @property
    def critic_only(self) -> tuple[str, ...]: ...


@runtime_checkable
class ReadsInfo(Protocol):
    """An agent that learns from numbers in each step's `info`. A step that lacks one is an error."""

    @property
    def required_info(self) -> tuple[str, ...]:
        """Their keys. `learn` finds each as [T, B] at `rollout.info[key]`, also a key such as "a.b"."""


@runtime_checkable
class NeedsLabels(Protocol):
    """An agent that asks a function for an action at each observation, which JAX may be unable to trace."""

    @property
    def labeler(self) -> Callable[[PyTree], PyTree] | None:
        """A run that collects outside its compiled program puts the actions at `rollout.extras["labels"]`."""


AnyAgent = Agent[PyTree, PyTree] | MetaAgent
OfflineAgent = HasReplay | TrainsOffline
AgentT = TypeVar("AgentT", bound=AnyAgent | Updatable)
OnlineT = TypeVar("OnlineT", bound=AnyAgent)
OfflineT = TypeVar("OfflineT", bound=OfflineAgent)
