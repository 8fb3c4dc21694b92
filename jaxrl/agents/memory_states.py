"""Memory as a part of the observation and the action: the policy that writes it, and the replay that stores it.

Replay observes {"obs", "memory", "gradient", "first"}. A write is the next row's memory, so it is stored once.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict

from jaxrl.agents.common import off_policy
from jaxrl.agents.common.hyperparameters import Settings
from jaxrl.agents.common.normalizers import update_normalizers, without_running_returns
from jaxrl.agents.common.policies import NetworkPolicy, seen_by
from jaxrl.core.arrays import select
from jaxrl.core.protocols import Decision
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.networks.model import Model
from jaxrl.replay import SequenceBuffer, Sequences, Uniform
from jaxrl.replay.base import BufferState

_EPISODES_COUNTED = 10_000


class WritingPolicy(NetworkPolicy):
    """An action head, and a writer that sees the action before any noise. `extras` are the writes."""

    writer: Model = static()
    writer_params: PyTree
    write_noise: Scalar | None
    size: int = static()
    is_random: bool = static(default=False)

    def init_memory(self, key: Key, num_envs: int) -> dict[str, PyTree]:
        return {"written": jnp.zeros((num_envs, self.size), jnp.float32), "noise": self.rule.init(self.spec, num_envs)}

    def act(
        self, key: Key, memory: PyTree, obs: PyTree, *, first: Array | None = None, last_reward: Array | None = None
    ) -> Decision:
        (act_key, write_key), obs = jax.random.split(key), seen_by(self.model, self.obs_stats, obs)
        written = memory["written"] if first is None else jnp.where(jnp.asarray(first)[:, None], 0.0, memory["written"])
        action, write = self.step(obs, written)
        if self.write_noise is not None:
            write = jnp.clip(
                write + self.write_noise * jax.random.normal(write_key, write.shape, write.dtype), -1.0, 1.0
            )
        decision = self._decide(act_key, memory["noise"], obs, action, first, at_random=self.is_random)
        return decision.replace(memory={"written": write, "noise": decision.memory}, extras=write)

    def step(self, obs: PyTree, memory: Array) -> tuple[Array, Array]:
        """The action and the write, for normalised observations."""
        action = self.model.run(self.params, obs, memory)
        return action, self.writer.run(self.writer_params, obs, jnp.concatenate([action, memory], axis=-1))

    def at_random(self) -> "WritingPolicy":
        return self.replace(is_random=True)

    def _has_memory(self) -> bool:
        return True


class State(Record):
    learner: Any
    replay: BufferState
    held_out: BufferState | None
    episodes: Array
    refresh_phase: Array


def for_replay(agent: Settings, rollout: Rollout) -> Rollout:
    """A rollout of the exploring policy, as replay stores it. Recorded steps, which have no memory, get zeros."""
    if rollout.memory is None:
        blank = jnp.zeros((*rollout.rewards.shape, agent.memory_size), jnp.float32)
        rollout = rollout.replace(memory={"written": blank}, extras=blank)
    if not isinstance(rollout.memory, dict) or rollout.first is None or rollout.extras is None:
        raise ValueError("a rollout needs first, and the memory and extras of MemoryDDPG's exploring policy.")
    first, zeros = jnp.asarray(rollout.first, jnp.uint8), jnp.zeros_like(rollout.extras)
    memory = jnp.where(first[..., None], 0.0, rollout.memory["written"])
    return rollout.replace(
        obs={"obs": rollout.obs, "memory": memory, "gradient": zeros, "first": first},
        next_obs={"obs": rollout.next_obs, "memory": rollout.extras, "gradient": zeros, "first": 0 * first},
    )


def init(agent: Settings, key: Key, spec: Spec) -> State:
    """A new learner and empty buffers."""
    learner, vector = agent.init_learner(key, spec), Box(-np.inf, np.inf, (agent.memory_size,))
    space = Dict(obs=spec.observation_space, memory=vector, gradient=vector, first=Box(0, 1, (), np.uint8))
    stored = Spec(observation_space=space, action_space=spec.action_space, num_envs=spec.num_envs)
    replay = off_policy.empty(_buffer(agent), stored, agent.rollout_length)
    held_out = None
    if agent.validation_share:
        least = _buffer(agent).rows_needed(agent.rollout_length, frames=replay.storage.rows.stacks.depth)
        capacity = max(int(agent.validation_share * agent.buffer_size), least * spec.num_envs)
        held_out = off_policy.empty(_held_out(agent).replace(capacity=capacity), stored, agent.rollout_length)
    episodes = jnp.arange(spec.num_envs, dtype=jnp.int32)  # So that the environments take turns at being held out.
    return State(learner=learner, replay=replay, held_out=held_out, episodes=episodes, refresh_phase=jnp.int32(0))


def store(agent: Settings, state: State, rollout: Rollout) -> State:
    """Take a rollout into the buffers and the normalisers, without learning from it."""
    stored, state = (
        for_replay(agent, rollout),
        state.replace(learner=update_normalizers(agent, state.learner, rollout)),
    )
    if state.held_out is None:
        return state.replace(replay=_buffer(agent).add(state.replay, stored))
    valid = jnp.ones_like(rollout.ended) if rollout.valid is None else rollout.valid
    ends = (rollout.ended & valid).astype(jnp.int32)
    number = ((state.episodes[None] + ends.cumsum(0) - ends) % _EPISODES_COUNTED).astype(jnp.float32)
    is_held = jnp.floor((number + 1) * agent.validation_share) > jnp.floor(number * agent.validation_share)
    return state.replace(
        replay=_buffer(agent).add(state.replay, stored.replace(valid=valid & ~is_held)),
        held_out=_held_out(agent).add(state.held_out, stored.replace(valid=valid & is_held)),
        episodes=(state.episodes + ends.sum(0, jnp.int32)) % _EPISODES_COUNTED,
    )


def end_episodes(agent: Settings, state: State) -> State:
    """Take the running episodes as cut short, since the next rollout begins new ones."""
    return state.replace(
        learner=without_running_returns(state.learner),
        replay=_buffer(agent).end_episodes(state.replay),
        held_out=state.held_out and _held_out(agent).end_episodes(state.held_out),
    )


def learn(agent: Settings, key: Key, state: State, rollout: Rollout, progress: Scalar) -> tuple[State, Metrics]:
    """Store the rollout, take `updates` gradient steps, refresh some memories, and measure the validation losses."""
    state, (update_key, validation_key) = store(agent, state, rollout), jax.random.split(key)

    def write_back(replay: BufferState, ids: Array, out: Any) -> BufferState:
        if agent.write_back:
            replay = _buffer(agent).write(replay, ids, "obs", {"memory": out.writes}, shift=1)
        if agent.saved_gradients:
            replay = _buffer(agent).write(replay, ids, "obs", {"gradient": out.gradients})
        return replay

    state, metrics = off_policy.update_from_replay(agent, update_key, _buffer(agent), state, progress, write_back)
    if agent.refresh_period is not None:
        state = _refreshed(agent, state)
    if state.held_out is None:
        return state, metrics

    sample = _held_out(agent).sample(validation_key, state.held_out, off_policy.windows_per_batch(agent))
    measured, writes = agent._validate(state.learner, sample.data)
    if agent.write_back:
        state = state.replace(
            held_out=_held_out(agent).write(state.held_out, sample.ids, "obs", {"memory": writes}, shift=1)
        )
    measured = select(off_policy.is_ready(sample), measured, dict.fromkeys(measured, 0.0))
    return state, metrics | {f"validation_{name}": value for name, value in measured.items()}


def sample_batch(agent: Settings, key: Key, state: State) -> Sequences:
    """A batch for `update`, from the state's replay."""
    return off_policy.draw(agent, key, _buffer(agent), state, 0.0).data


def _refreshed(agent: Settings, state: State) -> State:
    """Each iteration does its share, which needs no conditional and so no copy of the buffer."""
    policy = agent.policy(state.learner, explore=False)

    def rewritten(before: PyTree, now: PyTree) -> PyTree:
        _, write = policy.step(state.learner.normalizers.obs(before["obs"]), before["memory"])
        return {"memory": jnp.where(now["first"][:, None], 0.0, write)}

    share = {"part": state.refresh_phase, "parts": agent.refresh_period}
    replay, held_out = (
        each and _buffer(agent).rewrite(each, rewritten, **share) for each in (state.replay, state.held_out)
    )
    return state.replace(
        replay=replay, held_out=held_out, refresh_phase=(state.refresh_phase + 1) % agent.refresh_period
    )


def _buffer(agent: Settings) -> SequenceBuffer:
    return SequenceBuffer(capacity=agent.buffer_size, sampler=agent.sampler, length=agent.sequence_length)


def _held_out(agent: Settings) -> SequenceBuffer:
    return SequenceBuffer(capacity=agent.buffer_size, sampler=Uniform(), length=agent.sequence_length)
