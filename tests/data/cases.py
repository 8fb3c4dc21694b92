"""Episodes that the tests of data share. It imports nothing that the other libraries' environment lacks."""

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

import jaxrl
from jaxrl.data import Dataset, Episode

NESTED = jaxrl.Spec(
    observation_space=Dict(
        arm=Box(-1.0, 1.0, (2, 2)),
        more=Tuple([Discrete(4, start=-1), Dict(bits=MultiBinary(3), dice=MultiDiscrete([2, 5]))]),
    ),
    action_space=Tuple([Box(0.0, 2.0, (1,), np.float64), Discrete(3)]),
)
FLAT = jaxrl.Spec(observation_space=Box(-1.0, 1.0, (3,)), action_space=Discrete(2))
ENDS = [(True, False), (False, True), (True, True)]


def drawn(spec, lengths=(3, 1, 5), *, rewards=True):
    """Random episodes, which end in each of the three ways."""
    rng = np.random.default_rng(0)

    def sample(space, count):
        many = batch_space(space, count)
        many.seed(int(rng.integers(1000)))
        return many.sample()

    episodes = [
        Episode(
            obs=sample(spec.observation_space, length + 1),
            actions=sample(spec.action_space, length),
            rewards=rng.normal(size=length) if rewards else None,
            terminated=ENDS[index % 3][0],
            truncated=ENDS[index % 3][1],
            info={"cost": rng.random(length)},
        )
        for index, length in enumerate(lengths)
    ]
    return Dataset(episodes, spec=spec)


def assert_same(found, expected, *, info=True):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        fields = [name for name in vars(ours) if info or name != "info"]
        jax.tree.map(
            np.testing.assert_array_equal, *([getattr(each, name) for name in fields] for each in (ours, theirs))
        )
