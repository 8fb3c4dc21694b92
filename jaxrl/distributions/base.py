"""What all distributions offer."""

from typing import Self

from jaxrl.core.record import Record
from jaxrl.core.types import Array, Key, PyTree


class Distribution(Record):
    """The base of all distributions."""

    def sample(self, key: Key) -> PyTree:
        """One draw for each member of the batch. Continuous draws carry gradients to the parameters."""
        raise NotImplementedError

    def mode(self) -> PyTree:
        """The greedy action."""
        raise NotImplementedError

    def log_prob(self, value: PyTree) -> Array:
        """The log-probability, or log-density, of `value`; NaN for one that is not of the distribution's kind."""
        raise NotImplementedError

    def entropy(self) -> Array:
        """The entropy, in nats."""
        raise NotImplementedError

    def kl(self, other: Self) -> Array:
        """KL(self || other), exactly."""
        raise NotImplementedError

    def sample_and_log_prob(self, key: Key) -> tuple[PyTree, Array]:
        """A draw and its log-probability."""
        value = self.sample(key)
        return value, self.log_prob(value)
