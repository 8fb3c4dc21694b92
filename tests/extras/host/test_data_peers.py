"""Files that the real Minari and RLlib write, and ours as they read them. No Ray cluster is started."""

import gymnasium
import jax
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from ray.rllib.offline import JsonReader, JsonWriter
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

import jaxrl
from jaxrl import data
from tests.data.cases import FLAT, NESTED, assert_same, drawn

SPECS = pytest.mark.parametrize("spec", [FLAT, NESTED], ids=["flat", "nested"])
STORAGE = pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
pytestmark = pytest.mark.xdist_group("data")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def to_minari(episodes, storage):
    buffers = [
        EpisodeBuffer(
            observations=each.obs,
            actions=each.actions,
            rewards=each.rewards,
            terminations=each.terminated,
            truncations=each.truncated,
        )
        for each in episodes
    ]
    spaces = {name: getattr(episodes.spec, name) for name in ("observation_space", "action_space")}
    return minari.create_dataset_from_buffers("made-v0", buffers, data_format=storage, **spaces)


def from_minari(dataset):
    return [
        data.Episode(
            obs=each.observations,
            actions=each.actions,
            rewards=each.rewards,
            terminated=each.terminations,
            truncated=each.truncations,
            info=each.infos or None,
        )
        for each in dataset
    ]


@SPECS
@STORAGE
def test_we_read_what_minari_writes(tmp_path, spec, storage):
    to_minari(episodes := drawn(spec, range(1, 13)), storage)
    assert_same(found := data.load(tmp_path / "made-v0"), episodes, info=False)
    assert found.spec == spec


@STORAGE
def test_we_read_what_minaris_collector_writes(tmp_path, storage):
    env = minari.DataCollector(gymnasium.make("Taxi-v4", max_episode_steps=6), record_infos=True, data_format=storage)
    for seed in range(3):
        env.reset(seed=seed)
        while not any(env.step(seed)[2:4]):
            pass
    theirs = env.create_dataset("taxi/collected-v0")
    assert_same(found := data.load(tmp_path / "taxi" / "collected-v0"), from_minari(theirs))
    assert found.flatten().info["action_mask"].shape == (18, 6)


PICTURES = jaxrl.Spec(observation_space=Box(0, 255, (32, 40, 3), np.uint8), action_space=FLAT.action_space)


@STORAGE
def test_we_decode_images_as_minari_does(tmp_path, storage):
    theirs = to_minari(drawn(PICTURES), storage)
    assert_same(data.load(tmp_path / "made-v0"), from_minari(theirs))


@pytest.mark.parametrize("spec", [FLAT, NESTED, PICTURES], ids=["flat", "nested", "pictures"])
def test_minari_reads_what_we_write(tmp_path, spec):
    data.save(tmp_path / "ours-v0", drawn(spec))
    theirs = minari.load_dataset("ours-v0")
    assert_same(from_minari(theirs), drawn(spec))
    assert (theirs.total_steps, theirs.observation_space, theirs.action_space) == (
        9,
        spec.observation_space,
        spec.action_space,
    )
    assert list(minari.list_local_datasets()) == ["ours-v0"]


def to_rllib(episodes):
    steps = episodes.flatten()
    columns = {"obs": steps.obs, "new_obs": steps.next_obs, "actions": steps.actions, "rewards": steps.rewards}
    columns |= {"terminateds": steps.terminated, "truncateds": steps.truncated}
    columns["infos"] = np.array([{"cost": cost} for cost in steps.info["cost"]])
    return SampleBatch(columns | {"eps_id": np.repeat(np.arange(len(episodes)), episodes.lengths)})


@SPECS
@pytest.mark.parametrize("compressed", [("obs", "new_obs"), ()], ids=["compressed", "plain"])
@pytest.mark.parametrize("is_multi_agent", [False, True], ids=["one", "multi"])
def test_we_read_what_rllib_writes_over_lines_and_files(tmp_path, spec, compressed, is_multi_agent):
    whole, writer = (
        to_rllib(drawn(spec, (3, 1, 8))),
        JsonWriter(str(tmp_path), max_file_size=1, compress_columns=compressed),
    )
    for start in range(0, 12, 3):
        batch = whole[start : start + 3]
        writer.write(MultiAgentBatch({"learner": batch}, 3) if is_multi_agent else batch)
    writer.cur_file.close()
    assert len(list(tmp_path.iterdir())) == 4
    assert_same(data.load(tmp_path), drawn(spec, (3, 1, 8)))


@SPECS
def test_rllib_reads_what_we_write(tmp_path, spec):
    data.save(tmp_path / "ours.json", episodes := drawn(spec))
    batches = list(JsonReader(str(tmp_path)).read_all_files())
    assert [batch.count for batch in batches] == [3, 1, 5]
    for index, batch in enumerate(batches):
        expected = to_rllib(episodes[index : index + 1])
        for name in ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds"):
            jax.tree.map(np.testing.assert_array_equal, batch[name], expected[name])
        assert list(batch["infos"]) == list(expected["infos"])
