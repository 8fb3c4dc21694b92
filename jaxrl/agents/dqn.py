"""Deep Q-learning."""

import jax
import jax.numpy as jnp
import optax
from gymnasium import Space
from gymnasium.spaces import Discrete

from jaxrl import exploration, losses, parallel, schedules, spaces, targets
from jaxrl.agents import checks, rules
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.learner import Learner
from jaxrl.agents.common.noisy_policy import NoisyPolicy
from jaxrl.agents.common.off_policy import OffPolicyAgent
from jaxrl.agents.common.outputs import ExtraLoss, UpdateOutput, merge_metrics
from jaxrl.agents.common.parameter_noise import PerturbedPolicy
from jaxrl.agents.common.policies import NetworkPolicy
from jaxrl.agents.common.train_state import TrainState
from jaxrl.agents.settings.hyperparameters import setting, standard
from jaxrl.distributions import Categorical
from jaxrl.networks import MLP, heads, noisy
from jaxrl.networks.model import Model
from jaxrl.replay import Hindsight, Sequences, Transitions, Uniform
from jaxrl.schedules import value_at
from jaxrl.spaces import Spec
from jaxrl.types import (
    Activation,
    Array,
    Cell,
    Key,
    LearningRate,
    Metrics,
    Module,
    OptimizerFactory,
    PyTree,
    Sampler,
    Scalar,
    Scheduled,
)


class DQNLearner(Learner):
    critic: TrainState
    target: PyTree
    target_phase: Array
    progress: Array
    noise_scale: Array | None


class DQN(OffPolicyAgent[DQNLearner]):
    """Deep Q-learning: off-policy and value-based, for `Discrete` actions.

    It acts epsilon-greedily, and regresses Q-values from a replay buffer on TD targets from a target network. Double
    Q-learning, a dueling head, n-step returns and prioritised replay are hyperparameters.

    References:
        Mnih et al., Human-Level Control through Deep Reinforcement Learning, 2015. https://doi.org/10.1038/nature14236
        van Hasselt et al., Deep Reinforcement Learning with Double Q-Learning, 2016. https://arxiv.org/abs/1509.06461
        Wang et al., Dueling Network Architectures for Deep RL, 2016. https://arxiv.org/abs/1511.06581
    """

    learning_rate: LearningRate = standard(schedules.Linear(start=1e-3, end=1e-4))
    gamma: Scalar = standard(0.99)
    double: bool = setting(True, static=True, help="Let the online network choose the next action.")
    dueling: bool = setting(False, static=True, help="Split Q into a value and advantages.")
    epsilon: Scheduled = standard(schedules.Linear(start=1.0, end=0.05, until=0.2))
    parameter_noise: Scalar | None = standard(None)
    noisy_layers: Scalar | None = setting(
        None,
        check=checks.optional(checks.positive()),
        help="Make the dense layers noisy, with this first scale; 0.5 is usual. Epsilon still applies.",
    )

    rollout_length: int = standard(1)
    updates: int = standard(1)
    batch_size: int = standard(128)
    buffer_size: int = standard(100_000)
    warmup_steps: int = standard(1_000)
    n_step: int | None = standard(None)
    sampler: Sampler = standard(Uniform())
    hindsight: Hindsight | None = standard(None)
    recorded_share: float | None = standard(None)
    tau: Scalar = standard(1.0)
    target_period: int = standard(100)
    huber_delta: Scalar | None = standard(None)

    memory: Cell | None = standard(None)
    memory_size: int = standard(64)
    feed_action: bool = standard(False)
    feed_reward: bool = standard(False)
    sequence_length: int = standard(16)
    burn_in: int = standard(4)

    hidden: tuple[int, ...] = standard((64, 64))
    activation: Activation = standard("relu")
    layer_norm: bool = standard(True)
    network: Module | None = standard(None)
    scale_bytes: bool = standard(True)
    sets: tuple[str, ...] = standard(())
    choose_from: str | None = standard(None)
    optimizer: OptimizerFactory = standard(optax.adam)
    max_grad_norm: Scalar | None = standard(10.0)
    normalize_observations: bool = standard(True)
    normalize_integers: bool = standard(True)
    normalize_rewards: bool = standard(True)
    scale_free: bool = standard(True)
    extra_loss: ExtraLoss | None = standard(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parameter_noise is not None:
            if self.noisy_layers is not None:
                raise ValueError("parameter_noise and noisy_layers both explore by noise on the weights; choose one.")
            PerturbedPolicy.check_threshold("epsilon", self.epsilon)

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return isinstance(action_space, Discrete)

    def init_learner(self, key: Key, spec: Spec) -> DQNLearner:
        """The weights, their target, the optimiser and the normalisers."""
        self.check_spec(spec)
        params = self._model(spec).init_params(key)
        params = params if self.noisy_layers is None else noisy.init(params, self.noisy_layers)
        return DQNLearner(
            spec=spec,
            normalizers=self.make_normalizers(spec),
            critic=TrainState.init(params, self.make_optimizer()),
            target=targets.init(params),
            target_phase=jnp.int32(0),
            progress=jnp.float32(0),
            noise_scale=None if self.parameter_noise is None else jnp.float32(self.parameter_noise),
        )

    def policy(self, learner: DQNLearner, *, explore: bool) -> NetworkPolicy | PerturbedPolicy | NoisyPolicy:
        """Greedy; or exploring, by parameter noise or else epsilon-greedy at the progress of the latest update."""
        greedy = self.make_policy(learner, rules.Argmax(), (self._model(learner.spec), learner.critic.params))
        if not explore:
            return greedy.replace(params=noisy.mean(greedy.params))
        if learner.noise_scale is not None:
            return PerturbedPolicy(greedy=greedy, scale=learner.noise_scale)
        epsilon = value_at(self.epsilon, learner.progress)
        policy = greedy.replace(rule=rules.EpsilonGreedy(epsilon=epsilon, spec=learner.spec))
        return policy if self.noisy_layers is None else NoisyPolicy(policy=policy)

    def q_values(self, learner: DQNLearner, obs: PyTree) -> Array:
        """[..., A] the value of each action; -inf for one that is not allowed. With memory, pass a `Rollout`."""
        obs, inputs = self.model_inputs(learner, obs)
        q_values = self._q_values(learner, learner.critic.params, inputs)
        return spaces.masked(learner.spec, obs, learner.normalizers.to_task_units(q_values))

    def value(self, learner: DQNLearner, obs: PyTree) -> Array:
        """The value of the greedy action."""
        return self.q_values(learner, obs).max(-1)

    def update(
        self, key: Key, learner: DQNLearner, batch: Transitions | Sequences, *, progress: Scalar = 0.0
    ) -> tuple[DQNLearner, UpdateOutput]:
        """One gradient step, and a target sync if one is due."""
        spec, batch = learner.spec, self.prepare_batch(learner, batch)
        online_key, choosing_key, target_key, loss_key = jax.random.split(jax.random.fold_in(key, 1), 4)
        lagged = noisy.sample(target_key, learner.target)
        choosing = noisy.sample(choosing_key, learner.critic.params) if self.double else lagged
        next_q = spaces.masked(spec, batch.next_obs, self._q_values(learner, choosing, batch.next_inputs))

        def loss(params: PyTree) -> tuple[Array, tuple[Array, Array, Metrics]]:
            td, q_values = self._td_loss(loss_key, learner, batch, noisy.sample(online_key, params), lagged, next_q)
            term, extra = self.extra_term("critic", params, batch, q_values=q_values)
            return batch.weighted_mean(td.loss) + term, (td.td_error, q_values, extra)

        critic, step = learner.critic.minimize(loss, self.make_optimizer(), progress=progress, key=key)
        td_error, q_values, extra = step.aux

        phase = targets.tick(learner.target_phase, self.target_period)
        target = targets.sync(
            online=critic.params, target=learner.target, tau=self.tau, step=phase, period=self.target_period
        )
        learner, metrics = self._adapt_noise(key, learner, batch, q_values, progress)
        learner = learner.replace(critic=critic, target=target, target_phase=phase, progress=jnp.float32(progress))
        metrics |= {
            "loss": step.loss,
            "q_value": learner.normalizers.to_task_units(batch.mean(q_values.mean(-1))),
            "grad_norm": step.grad_norm,
        }
        metrics |= {"epsilon": jnp.float32(value_at(self.epsilon, progress))}
        return learner, UpdateOutput(
            metrics=merge_metrics(metrics, critic=extra), priorities=batch.priorities(td_error)
        )

    def _td_loss(
        self, key: Key, learner: DQNLearner, batch: Batch, params: PyTree, target: PyTree, next_q: Array
    ) -> tuple[losses.TDLoss, Array]:
        """Each example's loss, and the Q-values. `next_q` chooses the next action."""
        q_values = self._q_values(learner, params, batch.inputs)
        td = losses.double_dqn(
            q_values=q_values,
            actions=batch.actions,
            rewards=batch.rewards,
            discounts=batch.discounts,
            next_target_q_values=self._q_values(learner, target, batch.next_inputs),
            next_q_values=next_q,
            huber_delta=learner.normalizers.to_loss_units(self.huber_delta),
        )
        return td, q_values

    def _q_values(self, learner: DQNLearner, params: PyTree, inputs: PyTree) -> Array:
        return self._model(learner.spec).run(params, inputs)

    def _adapt_noise(
        self, key: Key, learner: DQNLearner, batch: Batch, q_values: Array, progress: Scalar
    ) -> tuple[DQNLearner, Metrics]:
        """The noise should move the softmax of Q as far as epsilon would move a greedy policy."""
        if not isinstance(policy := self.policy(learner, explore=True), PerturbedPolicy):
            return learner, {}
        allowed = spaces.allowed(learner.spec, batch.obs)

        def distance_to(params: PyTree) -> Array:
            perturbed = Categorical(logits=self._q_values(learner, params, batch.inputs), mask=allowed)
            return parallel.mean(batch.mean(Categorical(logits=q_values, mask=allowed).kl(perturbed)))

        choices = jnp.full(batch.rewards.shape, q_values.shape[-1]) if allowed is None else allowed.sum(-1)
        each = exploration.epsilon_greedy_kl(epsilon=value_at(self.epsilon, progress), num_actions=choices)
        scale, metrics = policy.adapt_scale(key, distance_to, batch.mean(each))
        return learner.replace(noise_scale=scale), metrics

    def _model(self, spec: Spec) -> Model:
        mlp = MLP(hidden=self.hidden, activation=self.activation, layer_norm=self.layer_norm)
        return self.make_model(spec, self._head(spec), part="critic").clone(mlp=mlp)

    def _head(self, spec: Spec) -> Module:
        return heads.QValues(actions=spaces.action_size(spec), dueling=self.dueling)
