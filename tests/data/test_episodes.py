"""Episodes and data sets; recording them, and putting them into replay."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import jaxrl
from jaxrl import data, replay
from jaxrl.data import Dataset, Episode, Steps
from jaxrl.envs import from_gymnasium, from_jax
from tests.data.cases import FLAT, NESTED, assert_same, drawn
from tests.helpers import Count, close
from tests.host.python_envs import Counter, MessyWalk
from tests.replay.test_transitions import draw

TWO = Dataset(
    [
        Episode(obs=[0, 1, 2], actions=[5, 6], rewards=[1, 2], terminated=True, info={"a": [9, 1, 2], "b": [0, 0]}),
        Episode(obs=[10, 11], actions=[7], rewards=[4], info={"a": [3]}),
    ]
)


def test_flattening_joins_no_episodes_and_keeps_both_flags():
    steps = TWO.flatten()
    assert list(zip(steps.obs, steps.next_obs, strict=True)) == [(0, 1), (1, 2), (10, 11)]
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([False, True, False], [False, False, True])
    assert jax.tree.map(list, steps.info) == {"a": [1, 2, 3]}
    assert (TWO.returns.tolist(), TWO.lengths.tolist()) == ([3, 4], [2, 1])


def test_steps_become_their_episodes_again_and_are_cut_where_they_do_not_follow():
    assert_same(Dataset.from_steps(drawn(NESTED).flatten()), drawn(NESTED))
    broken = Dataset.from_steps(Steps(obs=[0, 1, 5], actions=[0, 0, 0], next_obs=[1, 2, 6]))
    assert [(episode.obs.tolist(), episode.truncated[-1]) for episode in broken] == [([0, 1, 2], True), ([5, 6], True)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"obs": [0, 1]}, r"T \+ 1 observations, but has 2 and 2"),
        ({"obs": [0], "actions": []}, "T >= 1"),
        ({"obs": {"a": [0, 1, 2], "b": [0, 1]}}, r"obs\['b'\] has shape"),
        ({"obs": [[0], [1, 2], [3]]}, "obs has rows of unequal shapes"),
        ({"actions": ["left", "right"]}, "actions must hold numbers"),
        ({"rewards": [[1], [2]]}, r"rewards has shape \(2, 1\)"),
        ({"rewards": [0, np.nan]}, "rewards is NaN or infinite in row 1"),
        ({"terminated": [True, False]}, "terminated is set at step 0"),
        ({"truncated": [0, 2]}, "truncated must hold true and false"),
        ({"info": {"cost": [1]}}, r"info\['cost'\] has shape \(1,\)"),
    ],
)
def test_a_bad_episode_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        Episode(**{"obs": [0, 1, 2], "actions": [0, 0]} | fields)


def test_an_episode_leaves_its_arguments_alone():
    flags = np.zeros(1, bool)
    assert Episode(obs=[0, 1], actions=[0], terminated=flags, truncated=flags).truncated[-1]
    assert not flags.any()


def test_splitting_and_shuffling_move_whole_episodes_and_lose_none():
    many = drawn(FLAT, range(1, 11))
    training, validation = many.split(0.3, seed=1)
    assert (len(training), len(validation), training.spec) == (7, 3, FLAT)
    assert sorted(data.concatenate([training, validation]).lengths) == list(range(1, 11))
    assert many.shuffled(seed=1).lengths.tolist() != many.shuffled(seed=2).lengths.tolist()
    assert [len(part) for part in TWO.split(0.01)] == [1, 1]
    steps = data.concatenate([TWO.flatten(), TWO[1:].flatten()]).shuffled(seed=3)
    assert sorted(zip(steps.obs, steps.actions, strict=True)) == [(0, 5), (1, 6), (10, 7), (10, 7)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Dataset([*TWO, *drawn(FLAT)]), "episode 2 has the shapes"),
        (lambda: data.concatenate([drawn(FLAT), drawn(FLAT, rewards=False)]), "'rewards': None"),
        (lambda: data.concatenate([drawn(FLAT), drawn(NESTED)]), "observation_space"),
        (lambda: data.concatenate([TWO, TWO.flatten()]), "a list of data sets, or"),
        (lambda: TWO[:1].split(), "two episodes"),
        (lambda: TWO[:0].flatten(), "no episodes"),
        (lambda: Steps(obs=[0, 1], actions=[0], next_obs=[1, 2]), "leading axes"),
        (lambda: Steps(obs=[0], actions=[0], next_obs=[1], rewards=[[1]]), r"rewards has shape \(1, 1\)"),
        (lambda: data.fill(replay.TransitionBuffer(capacity=8), TWO.flatten()), "from_steps"),
        (lambda: data.record(lambda obs: 5, from_jax(Count()), episodes=1), "action holds 5"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@pytest.mark.parametrize(
    "env",
    [
        from_jax(Count(), max_episode_steps=2),
        from_gymnasium(Counter, num_envs=2),
        from_gymnasium(SyncVectorEnv([Counter] * 2)),
    ],
    ids=["jax", "python", "next-step"],
)
@pytest.mark.parametrize("policy", [None, lambda obs: 1 if obs[0] else 0], ids=["random", "function"])
def test_recording_keeps_the_final_observation_and_no_reset_step(env, policy):
    episodes = data.record(policy, env, episodes=5)
    assert [episode.obs.ravel().tolist() for episode in episodes] == [[0, 1, 2]] * 5
    assert all(episode.truncated[-1] and not episode.terminated[-1] for episode in episodes)
    assert policy is None or episodes.flatten().actions.tolist() == [0, 1] * 5
    assert data.record(policy, env, episodes=1, max_steps=1).lengths.tolist() == [1]


def test_recorded_episodes_replay_in_gymnasium_and_follow_their_seed():
    env, twin = jaxrl.make("CartPole-v1"), gymnasium.make("CartPole-v1").unwrapped
    episodes = data.record(None, env, episodes=130, seed=1)
    assert len({episode.obs[0, 0] for episode in episodes}) == 130
    for episode in episodes[-3:]:
        twin.reset()
        twin.state = episode.obs[0]
        obs, rewards, terminated, _, _ = zip(*map(twin.step, episode.actions.tolist()), strict=True)
        close(episode.obs[1:], np.array(obs), 1e-3)
        assert (tuple(episode.rewards), tuple(episode.terminated)) == (rewards, terminated)
    assert_same(data.record(None, env, episodes=130, seed=1), episodes)


def test_an_environment_that_reuses_its_arrays_is_recorded_whole():
    steps = data.record(None, from_gymnasium(MessyWalk, num_envs=3), episodes=9).flatten()
    close(steps.next_obs["position"] - steps.obs["position"], np.stack([steps.actions + 0.25] * 2, 1))


@pytest.mark.parametrize(
    ("buffer", "pairs"),
    [
        (replay.Buffer(capacity=2), {(1, 2), (10, 11)}),
        (replay.ReservoirBuffer(capacity=8), {(0, 1), (1, 2), (10, 11)}),
        (replay.TransitionBuffer(capacity=8, n_step=2), {(0, 2), (1, 2), (10, 11)}),
        (replay.SequenceBuffer(capacity=8, length=2), {(0, 1), (1, 2), (10, 11), (11, 11)}),
        (replay.EpisodeBuffer(capacity=8, max_length=2), {(0, 1), (1, 2), (10, 11), (11, 11)}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_buffer_can_be_filled(buffer, pairs):
    found = draw(buffer, data.fill(buffer, TWO)).data
    assert set(zip(found.obs.ravel().tolist(), found.next_obs.ravel().tolist(), strict=False)) == pairs


def test_filling_shares_the_episodes_among_the_lanes_and_ends_what_was_running():
    buffer, one = replay.TransitionBuffer(capacity=12), np.ones((1, 2), np.int32)
    running = jaxrl.Rollout(
        obs=50 * one, actions=one, rewards=one, terminated=one < 0, truncated=one < 0, next_obs=51 * one
    )
    state = jax.jit(buffer.add)(buffer.init(obs=0, action=0, num_envs=2), running)
    state = data.fill(buffer, TWO, state=state)
    found = draw(buffer, state).data
    assert buffer.size(state) == 5
    assert set(zip(found.obs.tolist(), found.next_obs.tolist(), strict=True)) == {(50, 51), (0, 1), (1, 2), (10, 11)}
