"""CrossQ."""

import functools

import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxrl import spaces
from jaxrl.agents import checks
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.common.train_state import Optimizer
from jaxrl.agents.sac import SAC, SACLearner
from jaxrl.agents.settings.hyperparameters import fixed, setting
from jaxrl.core.record import static
from jaxrl.networks import MLP
from jaxrl.networks.model import Model
from jaxrl.spaces import Spec
from jaxrl.types import Array, Cell, Key, LearningRate, PyTree, Scalar


class CrossQ(SAC):
    """SAC with no target network. Its critics have batch renormalisation, and see both ends of a step in one batch.

    For a bounded `Box` of actions.

    References:
        Bhatt et al., CrossQ: Batch Normalization in Deep RL for Greater Sample Efficiency and Simplicity, 2024.
        https://arxiv.org/abs/1902.05605
    """

    critic_hidden: tuple[int, ...] = setting(
        (1024, 1024), check=checks.sizes(), static=True, help="The critics' hidden layers; hidden is the actor's."
    )
    adam_b1: Scalar | None = setting(
        0.5,
        check=checks.optional(checks.number(low=0.0, high=1.0)),
        help="The optimiser's b1; none for one that has no such argument.",
    )
    policy_delay: int = static(default=3)

    choose_from: str | None = fixed(None)
    tau: Scalar = fixed(1.0)
    target_period: int = fixed(1)
    target_critics: int | None = fixed(None)
    layer_norm: bool = fixed(False)
    dropout: float = fixed(0.0)
    shared_encoder: bool = fixed(False)
    memory: Cell | None = fixed(None)
    memory_size: int = fixed(1)
    feed_action: bool = fixed(False)
    feed_reward: bool = fixed(False)
    sequence_length: int = fixed(1)
    burn_in: int = fixed(0)

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return spaces.is_bounded_box(action_space)

    def init_learner(self, key: Key, spec: Spec) -> SACLearner:
        """The weights, the temperature, the optimisers and the normalisers."""
        return super().init_learner(key, spec).replace(target=None)

    def make_optimizer(self, learning_rate: LearningRate | None = None) -> Optimizer:
        """As `BaseAgent.make_optimizer`, with `adam_b1`."""
        made = super().make_optimizer(learning_rate)
        with_b1 = functools.partial(made.factory, b1=self.adam_b1)  # type: ignore[call-arg]
        return made if self.adam_b1 is None else made.replace(factory=with_b1)

    def _now_and_next(
        self, key: Key, learner: SACLearner, batch: Batch, params: PyTree, next_actions: Array | None
    ) -> tuple[Array, Array]:
        """In two passes, each half would be normalised by its own statistics, and the values would not match."""
        now, following = (batch.inputs, batch.actions), (batch.next_inputs, next_actions)
        joint = jax.tree.map(lambda *halves: jnp.concatenate(halves), now, following)
        q_values, next_q = jnp.split(self._critic(learner.spec).run_ensemble(params, *joint), 2, axis=1)
        return q_values, jax.lax.stop_gradient(next_q)

    def _sync_target(self, learner: SACLearner) -> SACLearner:
        return learner

    def _critic(self, spec: Spec) -> Model:
        mlp = MLP(hidden=self.critic_hidden, activation=self.activation, batch_renorm=True)
        return super()._critic(spec).clone(mlp=mlp)
