"""Fitting data to spaces, and guessing spaces from data."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple, flatten

import jaxrl
from jaxrl.data import Dataset, Episode, Steps
from jaxrl.data.conforming import conformed, spec_of

UNIT = Box(-1.0, 1.0, (1,))


def restored(space, row):
    steps = Steps(obs=[row], actions=[0], next_obs=[row])
    found = conformed(steps, jaxrl.Spec(observation_space=space, action_space=Discrete(2)))
    return jax.tree.map(lambda leaf: leaf[0].tolist(), found.obs)


def test_a_flattened_dict_is_read_in_sorted_order_at_every_depth_with_a_warning():
    space = Dict(speed=UNIT, arm=Tuple([Dict(y=UNIT, x=UNIT)]))
    with pytest.warns(UserWarning, match="are read in sorted order"):
        assert restored(space, [0.25, 0.5, 1.0]) == {"arm": ({"x": [0.25], "y": [0.5]},), "speed": [1.0]}


@pytest.mark.filterwarnings("error")
def test_there_is_no_warning_where_the_order_is_certain():
    assert restored(Dict(angle=UNIT, speed=UNIT), [0.25, 0.5]) == {"angle": [0.25], "speed": [0.5]}
    space, value = Dict(speed=UNIT, gear=MultiDiscrete([2, 3], start=[1, 0])), {"speed": [0.5], "gear": [2, 0]}
    assert restored(space, flatten(space, value)) == restored(space, [0, 1, 1, 0, 0, 0.5]) == value
    with pytest.raises(ValueError, match="not one-hot"):
        restored(space, [0.5] * 6)


def test_the_declared_order_is_taken_if_only_that_keeps_to_the_bounds():
    with pytest.warns(UserWarning, match="are read in declared order"):
        assert restored(Dict(speed=Box(0.0, 50.0, (1,)), angle=UNIT), [30, 0.5]) == {"angle": [0.5], "speed": [30]}


def test_a_saved_file_keeps_the_declared_order_of_its_flattened_values(tmp_path):
    spec = jaxrl.Spec(observation_space=Dict(speed=Box(0.0, 50.0, (1,)), angle=UNIT), action_space=Discrete(2))
    jaxrl.data.save(tmp_path / "a.npz", Dataset([Episode(obs=[[30, 0.5]] * 2, actions=[0])], spec=spec))
    loaded = jaxrl.data.load(tmp_path / "a.npz")
    with pytest.warns(UserWarning, match="are read in declared order"):
        assert conformed(loaded.flatten(), loaded.spec).obs["speed"].tolist() == [[30]]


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
    assert all(map(space.contains, conformed(episodes.flatten(), spec).actions))
