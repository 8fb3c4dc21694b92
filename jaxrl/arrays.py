"""Small operations on arrays and pytrees, for writing agents."""

from jaxrl.core.arrays import masked_mean, merge_axes, pick, select
from jaxrl.core.checks import same_shape

__all__ = ["masked_mean", "merge_axes", "pick", "same_shape", "select"]
