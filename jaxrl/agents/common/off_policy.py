"""The iteration that the agents with replay share: store the rollout, then sample and update."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxrl.agents.common import recurrent
from jaxrl.agents.common.hyperparameters import Settings
from jaxrl.agents.common.normalizers import update_normalizers, without_running_returns
from jaxrl.core import memory_limits, shards, spaces
from jaxrl.core.arrays import select
from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.replay import Sample, SequenceBuffer, TransitionBuffer
from jaxrl.replay.base import BufferState
from jaxrl.replay.steps import StepBuffer
from jaxrl.schedules import Scheduled

# From a buffer's state, the sampled ids and what `update` reported, to the new state.
WriteBack: TypeAlias = Callable[[BufferState, Array, Any], BufferState]


class State(Record):
    learner: Any
    replay: BufferState


def buffer(agent: Settings) -> StepBuffer:
    common = {"capacity": agent.buffer_size, "sampler": agent.sampler}
    if agent.memory is None:
        return TransitionBuffer(**common, n_step=agent.n_step, gamma=agent.gamma)
    # Windows that do not overlap replay every step equally often, an episode's last as well.
    return SequenceBuffer(**common, length=agent.sequence_length, stride=agent.sequence_length, burn_in=agent.burn_in)


def init(agent: Settings, key: Key, spec: Spec) -> State:
    """A new learner and an empty buffer."""
    return init_keeping(agent, key, spec)


def init_keeping(agent: Settings, key: Key, spec: Spec, **examples: PyTree) -> State:
    """`init`, with a buffer that also keeps the parts of a rollout that there are `examples` of."""
    learner = agent.init_learner(key, spec)
    start = agent.memory and jax.tree.map(lambda x: x[0], recurrent.blank_start(agent, learner, 1))
    return State(learner=learner, replay=empty(buffer(agent), spec, agent.rollout_length, memory=start, **examples))


def empty(replay: StepBuffer, spec: Spec, rollout_length: int, **examples: PyTree) -> BufferState:
    """A buffer's first state, provided that its size suits the rollouts and the device."""
    stack_axes = spaces.map_leaves(spaces.stack_axis, spec.observation_space)

    def build() -> BufferState:
        obs, action = spaces.zeros(spec.observation_space), spaces.zeros(spec.action_space)
        return replay.init(obs=obs, action=action, num_envs=spec.num_envs, stack_axes=stack_axes, **examples)

    needed = replay.rows_needed(rollout_length, frames=spaces.stack_depth(spec.observation_space)) * spec.num_envs
    if replay.capacity < needed:
        raise ValueError(
            f"buffer_size is {replay.capacity}, but {spec.num_envs} environments with rollout_length "
            f"{rollout_length} need at least {needed}."
        )
    memory_limits.check_fits(f"a buffer_size of {replay.capacity:,}", memory_limits.size_of(jax.eval_shape(build)))
    return build()


def for_replay(agent: Settings, rollout: Rollout) -> Rollout:
    """A rollout of the exploring policy, with the `memory` that `update` needs of replayed sequences."""
    return rollout if agent.memory is None else rollout.replace(memory=recurrent.starts_of(agent, rollout))


def store(agent: Settings, state: State, rollout: Rollout) -> State:
    """Take a rollout into the buffer and the normalisers, without learning from it."""
    if agent.memory is not None and rollout.memory is None:  # Recorded steps. They rely on the burn-in.
        blank = recurrent.blank_start(agent, state.learner, rollout.rewards.shape[1])
        kept = rollout.replace(
            memory=jax.tree.map(lambda x: jnp.broadcast_to(x, (len(rollout.rewards), *x.shape)), blank)
        )
    else:
        kept = for_replay(agent, rollout)
    replay = buffer(agent).add(state.replay, kept)
    return State(learner=update_normalizers(agent, state.learner, rollout), replay=replay)


def end_episodes(agent: Settings, state: State) -> State:
    """Take the running episodes as cut short, since the next rollout begins new ones."""
    return State(learner=without_running_returns(state.learner), replay=buffer(agent).end_episodes(state.replay))


def learn(agent: Settings, key: Key, state: State, rollout: Rollout, progress: Scalar) -> tuple[State, Metrics]:
    """Store the rollout, then take `updates` gradient steps. The metrics are their means."""
    return update_from_replay(agent, key, buffer(agent), agent.store(state, rollout), progress)


def update_from_replay(
    agent: Settings, key: Key, replay: StepBuffer, state: Any, progress: Scalar, write_back: WriteBack | None = None
) -> tuple[Any, Metrics]:
    """Sample, update and set priorities, `updates` times."""

    def step(state: Any, keys: Key) -> tuple[Any, Metrics]:
        sample = draw(agent, keys[0], replay, state, progress)
        learner, out = agent.update(keys[1], state.learner, sample.data, progress=progress)
        stored, metrics = replay.update_priorities(state.replay, sample.ids, out.priorities), out.metrics
        if isinstance(replay, SequenceBuffer):  # The first may not be whole yet.
            idle = state.learner, dict.fromkeys(metrics, 0.0)
            learner, metrics = select(is_ready(sample), (learner, metrics), idle)
        return state.replace(
            learner=learner, replay=write_back(stored, sample.ids, out) if write_back else stored
        ), metrics

    state, metrics = jax.lax.scan(step, state, jax.random.split(key, (agent.updates, 2)))
    return state, jax.tree.map(jnp.mean, metrics)


def sample_batch(agent: Settings, key: Key, state: State) -> Any:
    """A batch for `update`, from the state's replay."""
    return draw(agent, key, buffer(agent), state, 0.0).data


def draw(agent: Settings, key: Key, replay: StepBuffer, state: Any, progress: Scalar) -> Sample:
    count = windows_per_batch(agent) if isinstance(replay, SequenceBuffer) else agent.batch_size
    return replay.sample(shards.own(key), state.replay, count, progress=progress)


def is_ready(sample: Sample) -> Array:
    """Whether every device had something to draw."""
    return ~shards.anywhere(~sample.valid.any())


def per_device(agent: Settings, devices: int) -> Any:
    """The agent that each of several devices runs, with its share of the batch and of the buffer."""
    length = 1 if getattr(agent, "memory", "") is None else agent.sequence_length
    share, remainder = divmod(count := -(-agent.batch_size // length), devices)
    if remainder:
        what = "batch_size" if length == 1 else "the windows in a batch, batch_size / sequence_length"
        raise ValueError(f"the {devices} devices must divide {what}, {count}.")
    return agent.replace(batch_size=share * length, buffer_size=-(-agent.buffer_size // devices))


def windows_per_batch(agent: Settings) -> int:
    return -(-agent.batch_size // agent.sequence_length)


def actor_learning_rate(agent: Settings) -> Scheduled:
    return agent.learning_rate if agent.actor_learning_rate is None else agent.actor_learning_rate
