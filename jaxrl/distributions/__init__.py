"""Probability distributions over actions, as pytrees.

Parameters are `[..., A]`: the last axis belongs to one draw, and the leading axes are the batch. `log_prob`,
`entropy` and `kl` give one number for each member of the batch.
"""

from jaxrl.distributions.base import Distribution
from jaxrl.distributions.continuous import Normal, TanhNormal
from jaxrl.distributions.discrete import Bernoulli, Categorical
from jaxrl.distributions.product import Product

__all__ = ["Bernoulli", "Categorical", "Distribution", "Normal", "Product", "TanhNormal"]
