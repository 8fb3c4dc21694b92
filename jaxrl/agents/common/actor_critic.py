"""The base of PPO and APPO: an actor and a critic under one optimiser, and the preparation of a rollout."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrl import parallel, spaces
from jaxrl.agents import rules
from jaxrl.agents.common.learner import Learner, update_normalizers
from jaxrl.agents.common.on_policy import OnPolicyAgent, fill_padding
from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.agents.common.train_state import Minimized, TrainState
from jaxrl.arrays import masked_mean
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.distributions import Distribution
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.spaces import Spec


class ActorCriticLearner(Learner):
    """An `ActorCriticAgent`'s learner.

    Attributes:
        networks: Its `params` are by part: "actor", and "critic" unless the actor's network has both heads.
        kl_scale: The factor by which the KL penalty's weight has adapted.
        target: APPO's lagged actor, and with `target_phase` how long it has lagged.
    """

    networks: TrainState
    kl_scale: Array
    target: PyTree = None
    target_phase: Array | None = None


class ActorCriticDefaults:
    """As `base.Defaults`."""

    shared_network: bool = False
    critic_rate_factor: Scalar = 1.0


class ActorCriticAgent(ActorCriticDefaults, OnPolicyAgent[ActorCriticLearner]):
    """A `BaseAgent` with a stochastic policy for any action space, and a value function. A subclass defines `learn`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("critic_only", "actor_network", "critic_network"):
            if self.shared_network and getattr(self, name) not in (None, ()):
                raise ValueError(f"{name} needs separate networks; turn shared_network off.")

    def init_learner(self, key: Key, spec: Spec) -> ActorCriticLearner:
        """The weights, the optimiser and the normalisers."""
        self.check_spec(spec)
        parts = self._models(spec)
        keys = jax.random.split(key, len(parts))
        params = {part: model.init_params(key) for key, (part, model) in zip(keys, parts.items(), strict=True)}
        networks, normalizers = TrainState.init(params, self.make_optimizer()), self.make_normalizers(spec)
        return ActorCriticLearner(spec=spec, networks=networks, normalizers=normalizers, kl_scale=jnp.float32(1))

    def policy(self, learner: ActorCriticLearner, *, explore: bool) -> NetworkPolicy:
        """Samples the actor's distribution, or takes its mode."""
        parts, params = self._models(learner.spec), learner.networks.params
        critics = (parts["critic"], (params["critic"],)) if explore and "critic" in parts else None
        rule = rules.Sample() if explore else rules.Mode()
        return self.make_policy(learner, rule, (parts["actor"], params["actor"]), critics)

    def value(self, learner: ActorCriticLearner, obs: PyTree) -> Array:
        """The critic's prediction. With memory, pass a `Rollout`."""
        _, values = self.forward(learner.spec, learner.networks.params, *self.model_inputs(learner, obs))
        return learner.normalizers.to_task_units(values)

    def forward(self, spec: Spec, params: PyTree, obs: PyTree, inputs: PyTree) -> tuple[Distribution, Array]:
        """The policy's distribution and the values, for what `model_inputs` or `sequence_inputs` gave."""
        outputs = {part: model.run(params[part], inputs) for part, model in self._models(spec).items()}
        distribution, values = outputs["actor"] if self.shared_network else (outputs["actor"], outputs["critic"])
        return spaces.masked(spec, obs, distribution), values

    def next_values(self, learner: ActorCriticLearner, rollout: Rollout) -> Array:
        """The values of `next_obs`, each with the hidden state that its own step left, also where an episode ended."""
        part = "actor" if self.shared_network else "critic"
        outputs = self.next_outputs(learner, self._models(learner.spec)[part], learner.networks.params[part], rollout)
        return learner.normalizers.to_task_units(outputs[1] if self.shared_network else outputs)

    def extra_terms(
        self, params: PyTree, batch: PyTree, distribution: Distribution, log_probs: Array, values: Array
    ) -> tuple[Scalar, dict[str, Metrics]]:
        """The sum of `extra_term` for the actor and the critic, and its metrics by part."""
        actor = self.extra_term("actor", params["actor"], batch, distribution=distribution, log_probs=log_probs)
        critic = self.extra_term("critic", params.get("critic", params["actor"]), batch, values=values)
        return actor[0] + critic[0], {"actor": actor[1], "critic": critic[1]}

    def minimize(
        self, learner: ActorCriticLearner, loss: Callable[[PyTree], tuple[Array, Metrics]], progress: Scalar
    ) -> tuple[TrainState, Minimized[Metrics]]:
        """One step of the optimiser on both networks, of which the critic's is `critic_rate_factor` times as long."""
        networks, step = learner.networks.minimize(loss, self.make_optimizer(), progress=progress, train=False)
        if self.shared_network:
            return networks, step
        old, new = learner.networks.weights, networks.weights
        critic = jax.tree.map(
            lambda x, y: y + (jnp.asarray(self.critic_rate_factor, y.dtype) - 1) * (y - x), old["critic"], new["critic"]
        )
        return networks.with_weights(new | {"critic": critic}), step

    def update_statistics(self, key: Key, learner: ActorCriticLearner, rollout: Rollout) -> ActorCriticLearner:
        """With a rollout taken into the normalisers, and into the networks' own statistics, such as BatchNorm's.

        Call it after the epochs: the updates must see what the policy saw, or the ratios would not start at 1.
        """
        learner = update_normalizers(self, learner, rollout)

        def forward(params: PyTree) -> object:
            return self.forward(learner.spec, params, *self.model_inputs(learner, mask_padding(rollout)))

        return learner.replace(networks=learner.networks.refresh(forward, key=key))

    def adapt_kl(self, learner: ActorCriticLearner, kl: Array, target: Scalar) -> ActorCriticLearner:
        """Move the KL penalty's weight, given this device's mean KL."""
        kl = parallel.mean(kl)
        factor = jnp.select([kl > 2.0 * target, kl < 0.5 * target], [1.5, 0.5], 1.0)
        # Bounded, because a weight that has underflowed to 0 could never grow again.
        return learner.replace(kl_scale=jnp.clip(factor * learner.kl_scale, 1e-6, 1e6))

    def _models(self, spec: Spec) -> dict[str, Model]:
        actor, critic = heads.ActionDistribution(spec=spec), heads.Value(gain=1.0)
        if self.shared_network:
            return {"actor": self.make_model(spec, (actor, critic), part="actor", orthogonal=True)}
        return {
            "actor": self.make_model(spec, actor, part="actor", orthogonal=True),
            "critic": self.make_model(spec, critic, part="critic", orthogonal=True),
        }


def mask_padding(rollout: Rollout) -> Rollout:
    """A rollout of a policy that samples, checked, with its padding made harmless."""
    filled = fill_padding(rollout)
    if not isinstance(rollout.extras, dict) or not {"sample", "log_prob"} <= rollout.extras.keys():
        raise ValueError("rollout.extras must hold the extras of the exploring policy's decisions.")
    return filled


def standardize(values: Array, valid: Array | None = None) -> Array:
    """With mean 0 and standard deviation 1, over the valid values of all devices."""
    centred = values - parallel.mean(masked_mean(values, valid))
    return centred / (jnp.sqrt(parallel.mean(masked_mean(centred**2, valid))) + 1e-8)
