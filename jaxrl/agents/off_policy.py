"""The iteration that DQN, DDPG, TD3 and SAC share: store the rollout, then sample and update."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.agents.normalizers import update_normalizers, without_running_returns
from jaxrl.agents.settings import Settings
from jaxrl.core import actions, checks, memory, spaces
from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, Scalar
from jaxrl.replay import TransitionBuffer, Transitions
from jaxrl.replay.base import BufferState
from jaxrl.schedules import Scheduled


class State(Record):
    learner: Any
    replay: BufferState


def buffer(agent: Settings) -> TransitionBuffer:
    return TransitionBuffer(capacity=agent.buffer_size, sampler=agent.sampler, n_step=agent.n_step, gamma=agent.gamma)


def init(agent: Settings, key: Key, spec: Spec) -> State:
    """A new learner and an empty buffer."""
    learner = agent.init_learner(key, spec)

    def empty() -> BufferState:
        obs, action = spaces.zeros(spec.observation_space), spaces.zeros(spec.action_space)
        stack_axes = spaces.map_leaves(spaces.stack_axis, spec.observation_space)
        return buffer(agent).init(obs=obs, action=action, num_envs=spec.num_envs, stack_axes=stack_axes)

    form = jax.eval_shape(empty)
    if agent.buffer_size < (needed := (1 + form.storage.stacks.depth) * agent.rollout_length * spec.num_envs):
        raise ValueError(
            f"buffer_size is {agent.buffer_size}, but {spec.num_envs} environments with rollout_length "
            f"{agent.rollout_length} need at least {needed}."
        )
    memory.check_fits(f"a buffer_size of {agent.buffer_size:,}", memory.size_of(form))
    return State(learner=learner, replay=empty())


def store(agent: Settings, state: State, rollout: Rollout) -> State:
    """Take a rollout into the buffer and the normalisers, without learning from it."""
    replay = buffer(agent).add(state.replay, rollout)
    return State(learner=update_normalizers(agent, state.learner, rollout), replay=replay)


def end_episodes(agent: Settings, state: State) -> State:
    """Take the running episodes as cut short, since the next rollout begins new ones."""
    return State(learner=without_running_returns(state.learner), replay=buffer(agent).end_episodes(state.replay))


def learn(agent: Settings, key: Key, state: State, rollout: Rollout, progress: Scalar) -> tuple[State, Metrics]:
    """Store the rollout, then take `updates` gradient steps. The metrics are their means."""
    replay = buffer(agent)

    def step(state: State, keys: Key) -> tuple[State, Metrics]:
        sample = replay.sample(keys[0], state.replay, agent.batch_size, progress=progress)
        learner, out = agent.update(keys[1], state.learner, sample.data, progress=progress)
        updated = replay.update_priorities(state.replay, sample.ids, out.priorities)
        return State(learner=learner, replay=updated), out.metrics

    state, metrics = jax.lax.scan(step, store(agent, state, rollout), jax.random.split(key, (agent.updates, 2)))
    return state, jax.tree.map(jnp.mean, metrics)


def prepare(learner: Any, batch: Transitions) -> Transitions:
    """The batch as the networks see it: normalised, and with actions in network units."""
    if not isinstance(batch, Transitions):
        raise TypeError(f"batch must be a jaxrl.replay.Transitions, but is a {type(batch).__name__}.")
    weights = jnp.ones(jnp.shape(batch.rewards)) if batch.weights is None else batch.weights
    rewards, discounts, weights = checks.same_shape(rewards=batch.rewards, discounts=batch.discounts, weights=weights)
    return batch.replace(
        obs=learner.normalizers.obs(batch.obs),
        actions=actions.from_env(learner.spec.action_space, batch.actions),
        rewards=learner.normalizers.rewards(rewards),
        discounts=discounts,
        next_obs=learner.normalizers.obs(batch.next_obs),
        weights=weights,
    )


def weighted_mean(batch: Transitions, loss: Array) -> Array:
    """The mean over the batch of a [B] loss, or the sum of those means for [N, B], one row per critic."""
    weights = jnp.asarray(batch.weights)
    return (weights * loss).sum() / weights.size


def actor_learning_rate(agent: Settings) -> Scheduled:
    return agent.learning_rate if agent.actor_learning_rate is None else agent.actor_learning_rate
