import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxrl
from jaxrl import replay

EPISODE = np.array([5, 6, 7])


@pytest.mark.parametrize(
    ("shifts", "options", "expected"),
    [
        (range(-1, 1), {}, [[0, 5], [5, 6], [6, 7]]),
        ([-2, 0], {"fill": "repeat"}, [[5, 5], [5, 6], [5, 7]]),
        (1, {}, [6, 7, 0]),
        ([0, 1], {"every": 2, "fill": "repeat"}, [[5, 6], [7, 7]]),
        (-1, {"episode_ids": [3, 3, 4]}, [0, 5, 0]),
    ],
)
def test_a_view_shifts_within_the_episode(shifts, options, expected):
    assert replay.view(EPISODE, shifts, **options).tolist() == expected


def test_a_rollouts_episode_ids_change_after_either_flag():
    column = np.zeros((4, 1))
    flags = {"terminated": np.array([[1], [0], [0], [0]], bool), "truncated": np.array([[0], [0], [1], [0]], bool)}
    rollout = jaxrl.Rollout(obs=column, actions=column, rewards=column, next_obs=column, **flags)
    assert rollout.episode_ids.ravel().tolist() == [0, 1, 1, 2]


def test_a_filler_step_is_in_no_view_and_no_sequence():
    obs, valid = np.array([[5], [6], [7], [5], [6]]), np.array([[1], [1], [0], [1], [1]], bool)
    flags = {"terminated": obs == 6, "truncated": obs < 0, "valid": valid}
    ids = jaxrl.Rollout(obs=obs, actions=obs, rewards=obs, next_obs=obs, **flags).episode_ids
    assert replay.view(obs, -1, episode_ids=ids).ravel().tolist() == [0, 5, 0, 0, 5]
    assert replay.pad_sequences(obs, episode_ids=ids, max_length=3, valid=valid).data.T.tolist() == [[5, 6, 0]] * 2


def test_padding_cuts_at_episode_changes_and_at_the_maximum():
    data = {"x": np.arange(1, 7)}
    padded = replay.pad_sequences(data, episode_ids=[1, 1, 5, 5, 5, 5], max_length=3, memory=10 * data["x"])
    assert padded.lengths.tolist() == [2, 3, 1]
    assert padded.data["x"].T.tolist() == [[1, 2, 0], [3, 4, 5], [6, 0, 0]]
    assert (padded.mask == (padded.data["x"] > 0)).all()
    assert padded.memory.tolist() == [10, 30, 60]
    assert padded.complete
    assert not replay.pad_sequences(data, episode_ids=[1, 1, 5, 5, 5, 5], max_length=3, count=2).complete


shifted = jax.jit(lambda data, ids: replay.view(data, [-2, 1], episode_ids=ids))
padded = jax.jit(lambda data, ids: replay.pad_sequences(data, episode_ids=ids, max_length=3))


@given(st.integers(0, 999))
def test_compiled_views_and_padding_of_several_environments_match_loops(seed):
    rng = np.random.default_rng(seed)
    data, ids = rng.integers(1, 99, (7, 2, 3)), (rng.random((7, 2)) < 0.3).cumsum(0) % 2
    views, pieces = np.zeros((7, 2, 2, 3), int), []
    for env in range(2):
        for times in np.split(np.arange(7), np.flatnonzero(np.diff(ids[:, env])) + 1):
            pieces += [data[times[start : start + 3], env].tolist() for start in range(0, len(times), 3)]
            for t in times:
                views[t, env] = [data[t + shift, env] if t + shift in times else np.zeros(3) for shift in (-2, 1)]
    assert shifted(data, ids).tolist() == views.tolist()
    found = jax.device_get(padded(data, ids))
    assert [found.data[:n, i].tolist() for i, n in enumerate(found.lengths) if n] == pieces
    assert not found.data[~found.mask].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replay.view(EPISODE, 0.5), "shifts must be"),
        (lambda: replay.view(EPISODE, []), "shifts must be"),
        (lambda: replay.view(EPISODE, 1, fill="zero"), "did you mean 'zeros'"),
        (lambda: replay.view(EPISODE, 1, episode_ids=[0, 0]), r"episode_ids has shape \(2,\)"),
        (lambda: replay.pad_sequences(EPISODE, episode_ids=EPISODE, max_length=0), "max_length must be at least 1"),
    ],
)
def test_a_bad_request_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
