"""Small operations on arrays and pytrees, for writing agents."""

from jaxrl.core.arrays import masked_mean, merge_axes, pick, pick_row, select, weighted
from jaxrl.core.checks import same_shape

__all__ = ["masked_mean", "merge_axes", "pick", "pick_row", "same_shape", "select", "weighted"]
