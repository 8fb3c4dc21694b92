"""Deep Q-learning."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import exploration, losses, schedules, targets
from jaxrl.agents import support
from jaxrl.agents.common import batches, hyperparameters, network_factory, off_policy, parameter_noise, recurrent
from jaxrl.agents.common.normalizers import Normalizers
from jaxrl.agents.common.policies import Argmax, EpsilonGreedy
from jaxrl.agents.common.train_state import (
    ExtraLoss,
    TrainState,
    UpdateOutput,
    copy,
    extra_term,
    tick,
    with_extra_metrics,
)
from jaxrl.core import actions, masks, shards
from jaxrl.core.record import Record, static
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, Metrics, PyTree, Scalar
from jaxrl.distributions import Categorical
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import Activation, Module
from jaxrl.replay import Sequences, Transitions
from jaxrl.replay.samplers import Sampler, Uniform
from jaxrl.schedules import Scheduled, value_at


class Learner(Record):
    spec: Spec = static()
    critic: TrainState
    target: PyTree
    normalizers: Normalizers
    target_phase: Array
    progress: Array
    noise_scale: Array | None


class DQN(Record):
    """DQN (Mnih et al., 2015), with double Q-learning, dueling heads, n-step returns and priorities as settings.

    For `Discrete` actions. `jaxrl train dqn --help` explains each setting.
    """

    learning_rate: Scheduled = 1e-3
    gamma: Scalar = 0.99
    double: bool = static(default=True)
    dueling: bool = static(default=False)
    epsilon: Scheduled = schedules.Linear(start=1.0, end=0.05, until=0.2)
    parameter_noise: Scalar | None = None

    rollout_length: int = static(default=1)
    updates: int = static(default=1)
    batch_size: int = static(default=128)
    buffer_size: int = static(default=100_000)
    warmup_steps: int = static(default=1_000)
    n_step: int = static(default=1)
    sampler: Sampler = Uniform()
    tau: Scalar = 1.0
    target_period: int = 100
    huber_delta: Scalar | None = None

    memory: hyperparameters.Cell | None = static(default=None)
    memory_size: int = static(default=64)
    feed_action: bool = static(default=False)
    feed_reward: bool = static(default=False)
    sequence_length: int = static(default=16)
    burn_in: int = static(default=4)

    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Activation = static(default="relu")
    network: Module | None = static(default=None)
    optimizer: hyperparameters.Optimizer = static(default=optax.adam)
    max_grad_norm: Scalar | None = 10.0
    normalize_observations: bool = static(default=False)
    normalize_rewards: bool = static(default=False)
    extra_loss: ExtraLoss | None = static(default=None)

    init = off_policy.init
    store = off_policy.store
    learn = off_policy.learn
    end_episodes = off_policy.end_episodes
    for_replay = off_policy.for_replay
    sample_batch = off_policy.sample_batch
    _per_device = off_policy.per_device
    allows_policy_lag = True

    def __post_init__(self) -> None:
        hyperparameters.check(self)
        parameter_noise.check(self, "epsilon", self.epsilon)

    def init_learner(self, key: Key, spec: Spec) -> Learner:
        """The weights, their target, the optimiser and the normalisers."""
        support.check(self, spec)
        params = self._model(spec).init_params(key)
        return Learner(
            spec=spec,
            critic=TrainState.init(params, self.optimizer, self.learning_rate),
            target=copy(params),
            normalizers=Normalizers.init(self, spec),
            target_phase=jnp.int32(0),
            progress=jnp.float32(0),
            noise_scale=parameter_noise.first_scale(self),
        )

    def policy(self, learner: Learner, *, explore: bool) -> Any:
        """Greedy; or exploring, by parameter noise or else epsilon-greedy at the progress of the latest update."""
        network = self._model(learner.spec), learner.critic.params
        greedy = recurrent.policy(self, learner, Argmax(), network)
        if not explore:
            return greedy
        if learner.noise_scale is not None:
            return parameter_noise.PerturbedPolicy(greedy=greedy, scale=learner.noise_scale)
        epsilon = value_at(self.epsilon, learner.progress)
        return greedy.replace(rule=EpsilonGreedy(epsilon=epsilon, masked=masks.present(learner.spec)))

    def q_values(self, learner: Learner, obs: PyTree) -> Array:
        """[..., A] the value of each action; -inf for one that is not allowed. With memory, pass a `Rollout`."""
        obs, inputs = recurrent.inputs_of(self, learner, obs)
        return network_factory.masked(learner.spec, obs, self._model(learner.spec).run(learner.critic.params, inputs))

    def value(self, learner: Learner, obs: PyTree) -> Array:
        """The value of the greedy action."""
        return self.q_values(learner, obs).max(-1)

    def update(
        self, key: Key, learner: Learner, batch: Transitions | Sequences, *, progress: Scalar = 0.0
    ) -> tuple[Learner, UpdateOutput]:
        """One gradient step, and a target sync if one is due."""
        model, batch = self._model(learner.spec), batches.prepare(self, learner, batch)
        next_target_q = model.run(learner.target, batch.next_inputs)
        next_q = model.run(learner.critic.params, batch.next_inputs) if self.double else next_target_q

        def objective(params: PyTree) -> tuple[Array, tuple[Array, Array, Metrics]]:
            q_values = model.run(params, batch.inputs)
            td = losses.double_dqn(
                q_values=q_values,
                actions=batch.actions,
                rewards=batch.rewards,
                discounts=batch.discounts,
                next_target_q_values=next_target_q,
                next_q_values=network_factory.masked(learner.spec, batch.next_obs, next_q),
                huber_delta=self.huber_delta,
            )
            term, extra = extra_term(self, "critic", params, batch, q_values=q_values)
            return batch.weighted_mean(td.loss) + term, (td.td_error, q_values, extra)

        (loss, (td_error, q_values, extra)), grads = jax.value_and_grad(objective, has_aux=True)(learner.critic.params)
        rate = value_at(self.learning_rate, progress)
        critic, grad_norm = learner.critic.step(grads, self.optimizer, rate, self.max_grad_norm)

        phase = tick(learner.target_phase, self.target_period)
        target = targets.sync(
            online=critic.params, target=learner.target, tau=self.tau, step=phase, period=self.target_period
        )
        learner, noise_metrics = self._adapt_noise(key, learner, batch, q_values, progress)
        learner = learner.replace(critic=critic, target=target, target_phase=phase, progress=jnp.float32(progress))
        metrics = {
            "loss": loss,
            "q_value": batch.mean(q_values.mean(-1)),
            "grad_norm": grad_norm,
            "epsilon": jnp.float32(value_at(self.epsilon, progress)),
        }
        return learner, UpdateOutput(
            metrics=with_extra_metrics(metrics | noise_metrics, critic=extra), priorities=batch.priorities(td_error)
        )

    def _adapt_noise(
        self, key: Key, learner: Learner, batch: batches.Batch, q_values: Array, progress: Scalar
    ) -> tuple[Learner, Metrics]:
        """The noise should move the softmax of Q as far as epsilon would move a greedy policy."""
        if learner.noise_scale is None:
            return learner, {}
        allowed = masks.allowed(learner.spec, batch.obs)

        def distance_to(params: PyTree) -> Array:
            noisy = Categorical(logits=self._model(learner.spec).run(params, batch.inputs), mask=allowed)
            return shards.mean(batch.mean(Categorical(logits=q_values, mask=allowed).kl(noisy)))

        choices = jnp.full(batch.rewards.shape, q_values.shape[-1]) if allowed is None else allowed.sum(-1)
        each = exploration.epsilon_greedy_kl(epsilon=value_at(self.epsilon, progress), num_actions=choices)
        return parameter_noise.adapted(key, learner, learner.critic.params, distance_to, batch.mean(each))

    def _model(self, spec: Spec) -> Model:
        head = heads.QValues(actions=actions.choices(spec.action_space), dueling=self.dueling)
        return network_factory.build(self, spec, head, part="critic")
