"""The agents' networks: a torso from observations to features, and the head that an algorithm needs."""

from jaxrl.networks import heads
from jaxrl.networks.encoders import CNN
from jaxrl.networks.torsos import MLP

__all__ = ["CNN", "MLP", "heads"]
