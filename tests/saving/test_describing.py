"""Objects as JSON."""

import enum
import functools
import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import jaxrl
from jaxrl.envs import StackedBox
from jaxrl.storage.fingerprint import describe
from jaxrl.storage.space_json import read_space, unordered, write_space

Mode = enum.Enum("Mode", "EASY HARD")


@pytest.mark.parametrize(
    "make",
    [
        jax.random.key,
        lambda n: np.arange(100) == 50 + n,
        lambda n: [np.inf, np.nan][n],
        np.longdouble,
        lambda n: list(Mode)[n],
        lambda n: {Path(str(n))},
        lambda n: Text(n + 1),
        lambda n: lambda rate: optax.adamw(rate, weight_decay=n),
        lambda n: functools.partial(optax.adam, b1=n),
    ],
)
def test_equal_things_are_described_alike_and_others_not(make):
    first, again, other = (json.dumps(describe(make(n)), allow_nan=False) for n in (0, 0, 1))
    assert first == again != other


def test_spaces_come_back_exactly():
    space = Dict(
        uneven=Box(np.array([-np.inf, 0.1]), np.array([0.3, np.inf]), dtype=np.float64),
        frames=StackedBox(Box(0, 255, (8, 8, 2), np.uint8), axis=-1),
        rest=Tuple(
            [Discrete(3, start=-1, dtype=np.int32), MultiDiscrete([[2, 3]], start=[[1, 0]]), MultiBinary((2, 2))]
        ),
        flags=Tuple([MultiBinary(3), Box(0, 1, (), bool), Box(-np.inf, np.inf, (2,), np.int64)]),
    )
    rebuilt = read_space(json.loads(json.dumps(write_space(space), allow_nan=False)))
    assert jaxrl.Spec(observation_space=rebuilt, action_space=space) == jaxrl.Spec(
        observation_space=space, action_space=space
    )


def test_a_dict_space_keeps_the_order_of_its_keys_and_is_compared_without_it():
    declared = write_space(Tuple([Dict([("throttle", Discrete(2)), ("brake", Discrete(3))])]))
    assert list(read_space(declared)[0]) == ["throttle", "brake"]
    assert unordered(declared) == write_space(Tuple([Dict([("brake", Discrete(3)), ("throttle", Discrete(2))])]))
