"""Truncated quantile critics."""

import jax.numpy as jnp
from gymnasium import Space

from jaxrl import losses, spaces
from jaxrl.agents import checks
from jaxrl.agents.common.batches import Batch
from jaxrl.agents.sac import SAC, SACLearner
from jaxrl.agents.settings.hyperparameters import fixed, setting
from jaxrl.arrays import weighted
from jaxrl.networks import heads
from jaxrl.spaces import Spec
from jaxrl.types import Array, Key, Module, PyTree


class TQC(SAC):
    """SAC whose critics learn quantiles. Dropping the highest of their pooled targets curbs overestimation.

    For a bounded `Box` of actions.

    References:
        Kuznetsov et al., Controlling Overestimation Bias with Truncated Mixture of Continuous Distributional Quantile
        Critics, 2020. https://arxiv.org/abs/2005.04269
    """

    quantiles: int = setting(25, check=checks.size(), static=True, help="How many quantiles each critic has.")
    dropped_quantiles: int = setting(
        2, check=checks.size(minimum=0), static=True, help="The pooled targets lose this many for each critic."
    )
    target_critics: int | None = fixed(None)
    choose_from: str | None = fixed(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError(f"dropped_quantiles is {self.dropped_quantiles}, but must be below {self.quantiles}.")

    @classmethod
    def supports(cls, action_space: Space) -> bool:
        return spaces.is_bounded_box(action_space)

    def _td_loss(
        self, key: Key, learner: SACLearner, batch: Batch, params: PyTree, following: dict[str, PyTree]
    ) -> tuple[losses.TDLoss, Array]:
        quantiles, next_quantiles = self._now_and_next(key, learner, batch, params, following["actions"])
        pooled = jnp.concatenate(list(next_quantiles), axis=-1)
        kept = jnp.sort(pooled)[..., : self.critics * (self.quantiles - self.dropped_quantiles)]
        soft = kept - self._alpha(learner) * following["log_probs"][..., None]
        targets = batch.rewards[..., None] + weighted(batch.discounts[..., None], soft)
        summed = losses.quantile_regression(
            quantiles=quantiles,
            fractions=jnp.broadcast_to(losses.quantile_fractions(self.quantiles), quantiles.shape),
            targets=jnp.broadcast_to(targets, (self.critics, *targets.shape)),
            huber_delta=learner.normalizers.to_loss_units(self.huber_delta),
        )
        return losses.TDLoss(loss=summed / self.quantiles, td_error=summed / self.quantiles), quantiles.mean(-1)

    def _q_values(
        self, spec: Spec, critics: PyTree, inputs: PyTree, actions: Array | None, key: Key | None = None
    ) -> Array:
        return self._run_fixed(key, spec, critics, inputs, actions).mean(-1)

    def _pooled(self, q_values: Array) -> Array:
        return q_values.mean(0)

    def _critic_head(self, spec: Spec) -> Module:
        return heads.Quantiles(quantiles=self.quantiles)
