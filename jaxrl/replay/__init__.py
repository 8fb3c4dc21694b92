"""Replay as immutable state, to be carried through `lax.scan`.

A buffer is a record of settings whose methods take a state and return a new one. Inside `jit` the compiler updates
the arrays in place. Storage and sampling are separate parts, so every buffer takes every sampler.
"""

from jaxrl.replay import sum_tree
from jaxrl.replay.base import Sample
from jaxrl.replay.items import Buffer
from jaxrl.replay.samplers import Prioritized, Uniform
from jaxrl.replay.shuffling import minibatches
from jaxrl.replay.transitions import TransitionBuffer, Transitions

__all__ = ["Buffer", "Prioritized", "Sample", "TransitionBuffer", "Transitions", "Uniform", "minibatches", "sum_tree"]
