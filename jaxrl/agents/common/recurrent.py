"""What every agent with `memory` shares: its policy, and how experience becomes a `History` for its networks."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.agents.common import parameter_noise
from jaxrl.agents.common.hyperparameters import Settings
from jaxrl.agents.common.policies import NetworkPolicy, Rule, seen_by
from jaxrl.core import actions
from jaxrl.core.arrays import merge_axes
from jaxrl.core.protocols import Decision
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.networks.model import Model
from jaxrl.networks.recurrent import History, RecurrentModel


class Memory(Record):
    """What a recurrent policy carries.

    Attributes:
        states: Of the cells, as in `History`.
        last_action: As the cells are fed it; of size 0 if they are not.
        noise: The rule's own.
    """

    states: dict[str, tuple[PyTree, ...]]
    last_action: Array
    noise: PyTree


class Feed(Record):
    """What the cells are told of the step before."""

    action: bool = static()
    reward: bool = static()

    def of_action(self, spec: Spec, action: PyTree) -> Array:
        features = actions.features(spec.action_space, action)
        return features if self.action else features[..., :0]

    def joined(self, action: Array, reward: Array | None, first: Array) -> Array:
        """`[..., P]` from what `of_action` gave; 0 on an episode's first step."""
        if self.reward:
            if reward is None:
                raise TypeError("this policy was trained with feed_reward, so act needs last_reward=.")
            # Squashed, since rewards come in any scale.
            action = jnp.concatenate([action, (jnp.sign(reward) * jnp.log1p(jnp.abs(reward)))[..., None]], axis=-1)
        return jnp.where(first[..., None], 0.0, action).astype(jnp.float32)


class RecurrentPolicy(NetworkPolicy):
    """While it explores it also runs the critics' cells, so that a rollout has every network's state at every step."""

    feed: Feed
    critic: RecurrentModel | None = static()
    critic_params: tuple[PyTree, ...]
    is_random: bool = static(default=False)

    def init_memory(self, key: Key, num_envs: int) -> Memory:
        states = {model.part: (model.initial_state(num_envs),) * len(each) for model, each in self._networks()}
        size = actions.feature_size(self.spec.action_space) * self.feed.action
        last_action = jnp.zeros((num_envs, size), jnp.float32)
        return Memory(states=states, last_action=last_action, noise=self.rule.init(self.spec, num_envs))

    def act(
        self, key: Key, memory: Memory, obs: PyTree, *, first: Array | None = None, last_reward: Array | None = None
    ) -> Decision:
        if not isinstance(memory, Memory):
            raise TypeError("memory must come from policy.init_memory(key, num_envs), or from the last decision.")
        seen, batch_shape = self.model.conform(obs)
        if batch_shape != memory.last_action.shape[:1]:
            raise ValueError(f"obs has the batch shape {batch_shape}, but memory is for {len(memory.last_action)}.")
        starts = jnp.zeros(batch_shape, bool) if first is None else jnp.asarray(first, bool)
        previous = self.feed.joined(memory.last_action, last_reward, starts)

        unrolled = {}
        for model, each in self._networks():
            step = jax.tree.map(lambda x: x[None], (seen_by(model, self.obs_stats, obs), previous, starts))
            history = History(obs=step[0], previous=step[1], first=step[2], states=memory.states)
            unrolled[model.part] = [merge_axes(model.unroll(params, history, i), 2) for i, params in enumerate(each)]
        actor: Any = self.model
        output = self._masked(seen, actor.head_over_time(self.params, unrolled[actor.part][0][0]))

        decision = self._decide(key, memory.noise, seen, output, first, at_random=self.is_random)
        states = {part: tuple(state for _, state in each) for part, each in unrolled.items()}
        last_action = self.feed.of_action(self.spec, decision.action)
        return decision.replace(memory=Memory(states=states, last_action=last_action, noise=decision.memory))

    def at_random(self) -> "RecurrentPolicy":
        return self.replace(is_random=True)

    def _has_memory(self) -> bool:
        return True

    def _networks(self) -> list[tuple[Any, tuple[PyTree, ...]]]:
        return [(self.model, (self.params,))] + [(self.critic, self.critic_params)] * (self.critic is not None)


def policy(
    agent: Settings, learner: Any, rule: Rule, actor: tuple[Model, PyTree], critics: tuple[Model, PyTree] | None = None
) -> NetworkPolicy:
    """An agent's policy, from models and their weights. Only one that explores needs the critics."""
    fields = {"model": actor[0], "params": actor[1], "obs_stats": learner.normalizers.obs_stats, "rule": rule}
    if agent.memory is None:
        return NetworkPolicy(**fields)
    critic, params = critics or (None, ())
    return RecurrentPolicy(**fields, feed=feed_of(agent), critic=critic, critic_params=params)  # type: ignore[arg-type]


def feed_of(agent: Settings) -> Feed:
    return Feed(action=agent.feed_action, reward=agent.feed_reward)


def starts_of(agent: Settings, rollout: Rollout) -> dict[str, PyTree]:
    """For each step, what a `History` that begins there needs of the time before."""
    memory = parameter_noise.unwrapped(rollout.memory)
    if not isinstance(memory, Memory) or rollout.first is None:
        raise ValueError("with memory, a rollout needs first, and the memory of the agent's exploring policy.")
    previous = feed_of(agent).joined(memory.last_action, rollout.last_rewards, rollout.first)
    return {"states": memory.states, "previous": previous}


def after_steps(agent: Settings, spec: Spec, steps: Any) -> Array:
    """The `previous` of the successors of these steps."""
    feed = feed_of(agent)
    return feed.joined(feed.of_action(spec, steps.actions), steps.rewards, jnp.zeros(jnp.shape(steps.rewards), bool))


def inputs_of(agent: Settings, learner: Any, given: PyTree) -> tuple[PyTree, PyTree]:
    """The normalised observations of a rollout, or those given; and what the networks take for them."""
    obs = learner.normalizers.obs(given.obs if isinstance(given, Rollout) else given)
    if agent.memory is None:
        return obs, obs
    if not isinstance(given, Rollout):
        raise TypeError("with memory, an observation has no value alone; pass a Rollout of the exploring policy.")
    return obs, resumed(obs, starts_of(agent, given) | {"first": jnp.asarray(given.first)})


def run_on_successors(agent: Settings, learner: Any, model: Any, params: PyTree, rollout: Rollout) -> PyTree:
    """A model's outputs on `next_obs`, each with the memory that its own step left, also where an episode ended."""
    next_obs = learner.normalizers.obs(rollout.next_obs)
    if agent.memory is None:
        return model.run(params, next_obs)
    _, states = model.unroll(params, inputs_of(agent, learner, rollout)[1])
    steps = (next_obs, after_steps(agent, learner.spec, rollout), jnp.zeros(rollout.rewards.shape, bool))
    obs, previous, first = jax.tree.map(lambda x: x[None], merge_axes(steps, 2))
    history = History(obs=obs, previous=previous, first=first, states={model.part: (merge_axes(states, 2),)})
    return jax.tree.map(lambda x: x.reshape(*rollout.rewards.shape, *x.shape[2:]), model.run(params, history))


def blank_start(agent: Settings, learner: Any, batch_size: int) -> dict[str, PyTree]:
    """What `starts_of` gives at the start of an episode."""
    memory = parameter_noise.unwrapped(agent.policy(learner, explore=True).init_memory(jax.random.key(0), batch_size))
    previous = feed_of(agent).joined(memory.last_action, jnp.zeros(batch_size), jnp.ones(batch_size, bool))
    return {"states": memory.states, "previous": previous}


def cut(agent: Settings, tree: PyTree) -> PyTree:
    """[T, B, ...] leaves as sequences: [sequence_length, N, ...]. A shorter rollout is one sequence."""

    def pieces(leaf: Array) -> Array:
        length = min(agent.sequence_length, len(leaf))
        if len(leaf) % length:
            raise ValueError(f"sequence_length ({length}) must divide rollout_length ({len(leaf)}).")
        count = len(leaf) // length
        return (
            leaf.reshape(count, length, *leaf.shape[1:])
            .swapaxes(0, 1)
            .reshape(length, count * leaf.shape[1], *leaf.shape[2:])
        )

    return jax.tree.map(pieces, tree)


def cut_memory(agent: Settings, rollout: Rollout) -> dict[str, PyTree]:
    """What `resumed` needs for the sequences that `cut` makes. The states keep a time axis, of length 1."""
    memory = cut(agent, starts_of(agent, rollout) | {"first": rollout.first})
    return memory | {"states": jax.tree.map(lambda x: x[:1], memory["states"])}


def resumed(obs: PyTree, memory: dict[str, PyTree] | None) -> PyTree:
    """What the networks take for these observations."""
    if memory is None:
        return obs
    states = jax.tree.map(lambda x: x[0], memory["states"])
    return History(obs=obs, previous=memory["previous"], first=memory["first"], states=states)
