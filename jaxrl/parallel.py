"""Collectives over the devices that share one learner in `train(..., devices=)`. On one device they do nothing.

`TrainState` averages gradients itself. Pass through here whatever else a learner takes from its device's data.
"""

from jaxrl.core.shards import anywhere, drawn, mean, own_key, total

__all__ = ["anywhere", "drawn", "mean", "own_key", "total"]
