"""What PPO and APPO share: an actor and a critic under one optimiser, and the preparation of a rollout."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.agents import support
from jaxrl.agents.common import network_factory, recurrent
from jaxrl.agents.common.hyperparameters import Settings
from jaxrl.agents.common.normalizers import Normalizers, without_running_returns
from jaxrl.agents.common.policies import Mode, NetworkPolicy, Sample
from jaxrl.agents.common.train_state import TrainState, UpdateOutput, extra_term, with_extra_metrics
from jaxrl.core import shards
from jaxrl.core.arrays import masked_mean, merge_axes, select
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.distributions import Distribution
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.schedules import value_at


class Learner(Record):
    spec: Spec = static()
    networks: TrainState  # By part: "actor", and "critic" unless the actor's network has both heads.
    normalizers: Normalizers
    kl_scale: Array
    target: PyTree = None  # APPO's lagged actor.
    target_phase: Array | None = None


class State(Record):
    """Of any agent without replay."""

    learner: Any


def init(agent: Settings, key: Key, spec: Spec) -> State:
    """A new learner; nothing else is kept."""
    return State(learner=agent.init_learner(key, spec))


def init_learner(agent: Settings, key: Key, spec: Spec) -> Learner:
    """The weights, the optimiser and the normalisers."""
    support.check(agent, spec)
    parts = models_of(agent, spec)
    keys = jax.random.split(key, len(parts))
    params = {part: model.init_params(key) for key, (part, model) in zip(keys, parts.items(), strict=True)}
    networks = TrainState.init(params, agent.optimizer, agent.learning_rate)
    return Learner(spec=spec, networks=networks, normalizers=Normalizers.init(agent, spec), kl_scale=jnp.float32(1))


def policy(agent: Settings, learner: Learner, *, explore: bool) -> NetworkPolicy:
    """Draws from the actor's distribution, or takes its greedy action."""
    parts, params = models_of(agent, learner.spec), learner.networks.params
    critics = (parts["critic"], (params["critic"],)) if explore and "critic" in parts else None
    return recurrent.policy(agent, learner, Sample() if explore else Mode(), (parts["actor"], params["actor"]), critics)


def value(agent: Settings, learner: Learner, obs: PyTree) -> Array:
    """The critic's prediction. With memory, pass a `Rollout`."""
    return forward(agent, learner.spec, learner.networks.params, *recurrent.inputs_of(agent, learner, obs))[1]


def end_episodes(agent: Settings, state: State) -> State:
    """Take the running episodes as cut short, since the next rollout begins new ones."""
    return State(learner=without_running_returns(state.learner))


def per_device(agent: Settings, devices: int) -> Any:
    """The agent that each of several devices runs. Its batches follow from the environments there."""
    return agent


def models_of(agent: Settings, spec: Spec) -> dict[str, Model]:
    actor, critic = heads.ActionDistribution(spec=spec), heads.Value(gain=1.0)
    if agent.shared_network:
        return {"actor": network_factory.build(agent, spec, (actor, critic), part="actor", orthogonal=True)}
    return {
        "actor": network_factory.build(agent, spec, actor, part="actor", orthogonal=True, withheld=agent.critic_only),
        "critic": network_factory.build(agent, spec, critic, part="critic", orthogonal=True),
    }


def forward(agent: Settings, spec: Spec, params: PyTree, obs: PyTree, inputs: PyTree) -> tuple[Distribution, Array]:
    outputs = {part: model.run(params[part], inputs) for part, model in models_of(agent, spec).items()}
    distribution, values = outputs["actor"] if agent.shared_network else (outputs["actor"], outputs["critic"])
    return network_factory.masked(spec, obs, distribution), values


def next_values(agent: Settings, learner: Learner, rollout: Rollout) -> Array:
    part = "actor" if agent.shared_network else "critic"
    model, params = models_of(agent, learner.spec)[part], learner.networks.params[part]
    outputs = recurrent.run_on_successors(agent, learner, model, params, rollout)
    return outputs[1] if agent.shared_network else outputs


def mask_padding(rollout: Rollout) -> Rollout:
    """A rollout of the exploring policy, checked, with its filler steps made harmless."""
    rollout._checked_shape()
    if not isinstance(rollout.extras, dict) or not {"sample", "log_prob"} <= rollout.extras.keys():
        raise ValueError("rollout.extras must hold the extras of the exploring policy's decisions.")
    if rollout.valid is None:
        return rollout
    # Filler steps may hold anything, and a NaN would get past a mask in the gradient.
    valid = jnp.asarray(rollout.valid)
    real = jax.tree.map(lambda x: jnp.broadcast_to(merge_axes(x, 2)[valid.ravel().argmax()], x.shape), rollout)
    rollout = select(valid, rollout, real).replace(valid=valid)
    return rollout.replace(truncated=rollout.truncated | ~jnp.roll(valid, -1, axis=0))


def standardized(advantages: Array, valid: Array | None) -> Array:
    centred = advantages - shards.mean(masked_mean(advantages, valid))
    return centred / (jnp.sqrt(shards.mean(masked_mean(centred**2, valid))) + 1e-8)


def total_loss(
    agent: Settings, params: PyTree, batch: Any, each: Metrics, outputs: dict[str, Any], progress: Scalar
) -> tuple[Array, Metrics]:
    """From "policy_loss", "value_loss", "entropy" and other metrics of each example."""
    means = {name: masked_mean(values, batch.valid) for name, values in each.items()}
    of_actor = {name: outputs[name] for name in ("distribution", "log_probs")}
    actor_term, actor_extra = extra_term(agent, "actor", params["actor"], batch, **of_actor)
    critic_term, critic_extra = extra_term(
        agent, "critic", params.get("critic", params["actor"]), batch, values=outputs["values"]
    )
    bonus = value_at(agent.entropy_coef, progress) * means["entropy"]
    loss = means["policy_loss"] + agent.value_coef * means["value_loss"] - bonus + actor_term + critic_term
    return loss, with_extra_metrics(means | {"loss": loss}, actor=actor_extra, critic=critic_extra)


def descended(agent: Settings, learner: Learner, objective: Any, progress: Scalar) -> tuple[Learner, UpdateOutput]:
    """One gradient step on `objective(params) -> (loss, metrics)`."""
    grads, metrics = jax.grad(objective, has_aux=True)(learner.networks.params)
    rate = value_at(agent.learning_rate, progress)
    networks, grad_norm = learner.networks.step(grads, agent.optimizer, rate, agent.max_grad_norm)
    metrics = with_extra_metrics({"grad_norm": grad_norm}, update=metrics)
    return learner.replace(networks=networks), UpdateOutput(metrics=metrics)


def with_adapted_kl(learner: Learner, kl: Array, target: Scalar) -> Learner:
    """Move the penalty's weight, given this device's mean KL."""
    kl = shards.mean(kl)
    factor = jnp.select([kl > 2.0 * target, kl < 0.5 * target], [1.5, 0.5], 1.0)
    # Bounded, because a weight that has underflowed to 0 could never grow again.
    return learner.replace(kl_scale=jnp.clip(factor * learner.kl_scale, 1e-6, 1e6))
