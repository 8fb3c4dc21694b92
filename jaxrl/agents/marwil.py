"""Monotonic advantage re-weighted imitation learning."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import losses, normalize, returns
from jaxrl.agents.bc import BC, Learner
from jaxrl.agents.common import batches, network_factory
from jaxrl.agents.common.train_state import TrainState, UpdateOutput, extra_term, with_extra_metrics
from jaxrl.core.arrays import floats
from jaxrl.core.record import static
from jaxrl.core.spaces import Spec
from jaxrl.core.steps import Steps
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.replay import Transitions
from jaxrl.schedules import Scheduled, value_at


class MARWIL(BC):
    """MARWIL (Wang et al., 2018): cloning in which an action counts exp(beta A / c), with A its return less V."""

    beta: Scheduled = 1.0
    gamma: Scalar = 0.99
    max_weight: Scalar = 20.0
    scale_rate: Scalar = 0.01
    normalize_rewards: bool = static(default=False)

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, the optimisers and the normalisers."""
        actor_key, critic_key = jax.random.split(key)
        critic = TrainState.init(self._critic(spec).init_params(critic_key), self.optimizer, self.learning_rate)
        learner = super().init_learner(actor_key, spec)
        return learner.replace(critic=critic, mean_square=jnp.float32(0), batches_seen=jnp.float32(0))

    def value(self, learner: Any, obs: PyTree) -> Array:
        """The critic's prediction of the recorded behaviour's return."""
        return self._critic(learner.spec).run(learner.critic.params, learner.normalizers.obs(obs))

    def make_batch(self, steps: Steps) -> Transitions:
        """A transition from each step of `dataset.flatten()` to its episode's end. Take any rows as a minibatch."""
        if steps.rewards is None:
            raise ValueError("MARWIL needs rewards, and these episodes have none; use BC.")
        time, ends = jnp.arange(len(steps)), {"terminated": steps.terminated, "truncated": steps.truncated}
        last = jax.lax.cummin(jnp.where(steps.terminated | steps.truncated, time, len(steps) - 1), reverse=True)
        return Transitions(
            obs=steps.obs,
            actions=steps.actions,
            rewards=returns.discounted(rewards=steps.rewards, gamma=self.gamma, **ends),
            discounts=jnp.where(jnp.asarray(steps.terminated)[last], 0.0, self.gamma ** floats(last - time + 1)),
            next_obs=jax.tree.map(lambda leaf: jnp.asarray(leaf)[last], steps.next_obs),
        )

    def update(
        self, key: Key, learner: Any, batch: Transitions, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step each of the critic and the actor."""
        critic, given, batch = self._critic(learner.spec), batch, batches.prepare(self, learner, batch)
        if self.normalize_rewards:  # The usual clip suits one reward, but would level whole returns.
            batch = batch.replace(
                rewards=normalize.scale(learner.normalizers.return_stats, jnp.asarray(given.rewards), clip=None)
            )
        targets = batch.rewards + batch.discounts * critic.run(learner.critic.params, batch.next_obs)

        def objective(params: PyTree) -> tuple[Array, tuple[Array, Metrics]]:
            values = critic.run(params, batch.obs)
            term, extra = extra_term(self, "critic", params, batch, values=values)
            return batch.weighted_mean(losses.marwil_value(values=values, targets=targets)) + term, (values, extra)

        (loss, (values, critic_extra)), grads = jax.value_and_grad(objective, has_aux=True)(learner.critic.params)
        trained, norm = learner.critic.step(
            grads, self.optimizer, value_at(self.learning_rate, progress), self.max_grad_norm
        )

        # A plain mean at first, so that c starts from the data.
        advantages, seen = targets - values, learner.batches_seen + 1
        square = learner.mean_square + jnp.maximum(self.scale_rate, 1 / seen) * (
            jnp.square(advantages).mean() - learner.mean_square
        )
        scale, beta = jnp.sqrt(square) + 1e-8, value_at(self.beta, progress)

        def weighted(log_probs: Array) -> Array:
            return losses.marwil_policy(
                log_probs=log_probs, advantages=advantages, beta=beta, scale=scale, max_weight=self.max_weight
            )

        learner = learner.replace(critic=trained, mean_square=square, batches_seen=seen)
        learner, metrics, actor_extra = self._update_actor(learner, batch, progress, weighted)
        metrics |= {"critic_loss": loss, "critic_grad_norm": norm, "advantage_scale": scale}
        return learner, UpdateOutput(metrics=with_extra_metrics(metrics, actor=actor_extra, critic=critic_extra))

    def _critic(self, spec: Spec) -> Model:
        return network_factory.build(self, spec, heads.Value(gain=1.0), part="critic", orthogonal=True)
