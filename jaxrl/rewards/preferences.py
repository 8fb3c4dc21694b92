"""Comparisons between segments of episodes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import modes, validate
from jaxrl.core.record import Record
from jaxrl.core.steps import Steps, as_arrays
from jaxrl.data.episodes import Episode, as_dataset
from jaxrl.rewards.functions import Reward, bare
from jaxrl.rewards.meshes import evaluated


class Preferences(Record):
    """N pairs of segments of equal length.

    Attributes:
        steps: That the segments are made of, such as `dataset.flatten()`.
        first: [N, T] the indices in `steps` of one segment of each pair.
        second: [N, T] of the other.
        labels: [N] the probability that the first is preferred: 1, 0, or 0.5 for a tie.
    """

    steps: Steps
    first: Any
    second: Any
    labels: Any

    def __post_init__(self) -> None:
        size = len(bare(self.steps))
        for name in ("first", "second", "labels"):
            object.__setattr__(self, name, as_arrays(name, getattr(self, name)))
        validate.same_shape(
            first=validate.extra_axes("first", self.first, last="T", labels=self.labels), second=self.second
        )
        if self.first.ndim != 2 or not self.first.size:
            raise ValueError(f"first has shape {self.first.shape}, but should be [N, T], with at least one pair.")
        validate.number("labels", self.labels.astype(np.float32), low=0.0, high=1.0)
        for name in ("first", "second"):
            validate.number(name, validate.integers(name, getattr(self, name)), low=0, high=size - 1)

    def __len__(self) -> int:
        return len(self.labels)


@modes.on_host()
def synthetic_preferences(
    episodes: Sequence[Episode],
    count: int,
    *,
    length: int,
    reward: Reward | None = None,
    temperature: float = 0.0,
    seed: int = 0,
) -> Preferences:
    """`count` pairs of random segments of `length` steps, labelled by their sums of rewards.

    Args:
        reward: By default, the episodes' own rewards count.
        temperature: At 0 the larger sum wins. Above, it wins with probability sigmoid(the difference / temperature).
    """
    data, rng = as_dataset("episodes", episodes), np.random.default_rng(validate.seed("seed", seed))
    steps, length = data.flatten(), validate.count("length", length)
    if reward is None and steps.rewards is None:
        raise ValueError("these episodes have no rewards; pass reward=.")
    starts = np.flatnonzero(np.repeat(data.lengths.cumsum(), data.lengths) - np.arange(len(steps)) >= length)
    if not len(starts):
        raise ValueError(f"length is {length}, but the longest episode has {data.lengths.max()} steps.")
    first, second = rng.choice(starts, (2, validate.count("count", count), 1)) + np.arange(length)
    values = np.asarray(steps.rewards if reward is None else evaluated(reward, steps), np.float64)
    margins = values[first].sum(1) - values[second].sum(1)
    if validate.number("temperature", temperature, low=0.0):
        margins += rng.logistic(scale=temperature, size=len(margins))
    return Preferences(
        steps=jax.tree.map(np.asarray, bare(steps)), first=first, second=second, labels=(np.sign(margins) + 1) / 2
    )
