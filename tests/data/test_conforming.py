"""Fitting data to spaces, and guessing spaces from data."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple, flatten

import jaxrl
from jaxrl.data import Dataset, Episode, Steps
from jaxrl.data.conforming import conform, spec_of

UNIT = Box(-1.0, 1.0, (1,))


def restored(space, row):
    steps = Steps(obs=[row], actions=[0], next_obs=[row])
    found = conform(steps, jaxrl.Spec(observation_space=space, action_space=Discrete(2)))
    return jax.tree.map(lambda leaf: leaf[0].tolist(), found.obs)


def test_a_key_order_that_the_values_do_not_show_is_asked_for():
    space, row = Dict(speed=UNIT, arm=Tuple([Dict(y=UNIT, x=UNIT)])), [0.25, 0.5, 1.0]
    with pytest.raises(ValueError, match="Say which order they have"):
        restored(space, row)
    spec = jaxrl.Spec(observation_space=space, action_space=Discrete(2))
    for order, (x, y, speed) in {"sorted": (0.25, 0.5, 1.0), "declared": (1.0, 0.5, 0.25)}.items():
        steps = jaxrl.data.unflatten([Episode(obs=[row] * 2, actions=[0])], spec, key_order=order).flatten()
        found = jax.tree.map(np.ndarray.item, conform(steps, spec).obs)
        assert found == {"arm": ({"x": x, "y": y},), "speed": speed}


def test_nothing_is_asked_where_the_order_is_certain():
    assert restored(Dict(angle=UNIT, speed=UNIT), [0.25, 0.5]) == {"angle": [0.25], "speed": [0.5]}
    space, value = Dict(speed=UNIT, gear=MultiDiscrete([2, 3], start=[1, 0])), {"speed": [0.5], "gear": [2, 0]}
    assert restored(space, flatten(space, value)) == restored(space, [0, 1, 1, 0, 0, 0.5]) == value
    with pytest.raises(ValueError, match="not one-hot"):
        restored(space, [0.5] * 6)


def test_the_declared_order_is_taken_if_only_that_keeps_to_the_bounds():
    assert restored(Dict(speed=Box(0.0, 50.0, (1,)), angle=UNIT), [30, 0.5]) == {"angle": [0.5], "speed": [30]}


def test_a_saved_file_keeps_the_declared_order_of_its_flattened_values(tmp_path):
    spec = jaxrl.Spec(observation_space=Dict(speed=Box(0.0, 50.0, (1,)), angle=UNIT), action_space=Discrete(2))
    jaxrl.data.save(tmp_path / "a.npz", Dataset([Episode(obs=[[30, 0.5]] * 2, actions=[0])], spec=spec))
    loaded = jaxrl.data.load(tmp_path / "a.npz")
    assert conform(loaded.flatten(), loaded.spec).obs["speed"].tolist() == [[30]]


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([[0], [2]], Discrete(3)),
        ([[True], [False]], Discrete(2)),
        ([[-1, 0], [1, 4]], MultiDiscrete([3, 5], start=[-1, 0])),
        ([[0.0], [2.0]], Box(0.0, 2.0, (1,))),
    ],
)
def test_integer_actions_are_taken_to_be_discrete(actions, space):
    episodes = Dataset([Episode(obs=np.zeros((3, 1)), actions=actions)])
    with pytest.warns(UserWarning, match="do not say their spaces"):
        spec = spec_of(episodes)
    assert spec.action_space == space
    assert all(map(space.contains, conform(episodes.flatten(), spec).actions))
