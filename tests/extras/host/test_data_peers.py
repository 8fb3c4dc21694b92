"""Files that the real Minari and RLlib write, and ours as they read them. No Ray cluster is started."""

import json
import types

import gymnasium
import jax
import minari
import msgpack
import msgpack_numpy
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from minari.data_collector import EpisodeBuffer
from minari.namespace import list_local_namespaces
from ray.data._internal.delegating_block_builder import DelegatingBlockBuilder
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.evaluation.sample_batch_builder import SampleBatchBuilder
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.offline import JsonReader, JsonWriter
from ray.rllib.offline.json_writer import _to_json_dict
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.spaces.space_utils import flatten_to_single_ndarray

import jaxrl
from jaxrl import data
from jaxrl.data.conforming import conform
from jaxrl.data.episodes import rows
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


@STORAGE
def test_text_is_left_out_of_what_minari_writes(tmp_path, storage):
    space = Dict(mission=Text(9), more=Tuple([Text(9), Discrete(5)]), only=Dict(text=Text(9)))
    words = ["go", "stop", "go"]
    obs = {"mission": words, "more": (words, np.array([2, 3, 4])), "only": {"text": words}}
    flags = {"terminations": [False, True], "truncations": [False, False]}
    buffer = EpisodeBuffer(observations=obs, actions=np.array([0, 1]), rewards=[1.0, 2.0], **flags)
    spaces = {"observation_space": space, "action_space": Discrete(2)}
    minari.create_dataset_from_buffers("made-v0", [buffer], data_format=storage, **spaces)
    with pytest.warns(UserWarning, match=r"text in observation_space\['mission'\], observation_space\['more'\]\[0\]"):
        found = data.load(tmp_path / "made-v0")
    assert found.spec.observation_space == Dict(more=Tuple([Discrete(5)]))
    assert jax.tree.map(list, found[0].obs) == {"more": ([2, 3, 4],)}


@STORAGE
def test_episodes_beyond_minaris_count_are_read(tmp_path, storage):
    to_minari(episodes := drawn(FLAT, range(1, 13)), storage)
    path = tmp_path / "made-v0" / "data" / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total_episodes": 2}))
    with pytest.warns(UserWarning, match="total_episodes=2, but holds 12"):
        assert_same(data.load(tmp_path / "made-v0"), episodes, info=False)


def test_minari_lists_and_opens_what_we_write_under_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root := tmp_path / "root"))
    data.save(root / "lab" / "arm" / "expert-v3", drawn(FLAT))
    with pytest.warns(UserWarning, match="so this is .*episodes-v0"):
        data.save(root / "episodes", drawn(FLAT))
    assert_same(data.load(root / "episodes"), drawn(FLAT))
    with pytest.raises(ValueError, match="must be an id such as"):
        data.save(root / "my episodes-v0", drawn(FLAT))
    assert list(minari.list_local_datasets()) == ["episodes-v0", "lab/arm/expert-v3"]
    assert list_local_namespaces() == ["lab", "lab/arm"]
    assert minari.load_dataset("lab/arm/expert-v3").spec.namespace == "lab/arm"
    data.save(tmp_path / "my episodes", drawn(FLAT))
    assert minari.MinariDataset(tmp_path / "my episodes" / "data").spec.total_episodes == 3


def test_minari_takes_a_column_of_discrete_actions(tmp_path):
    with pytest.warns(UserWarning, match=r"Discrete\(3\)"):
        data.save(tmp_path / "ours-v0", [data.Episode(obs=[[0.0]] * 3, actions=[[2], [0]], rewards=[0, 0])])
    assert minari.load_dataset("ours-v0")[0].actions.tolist() == [2, 0]


def assert_same_steps(found, expected):
    """Files without spaces may hold a tuple as an array, so compare what training would get."""
    assert found.lengths.tolist() == expected.lengths.tolist()
    ours, theirs = (conform(each.flatten().replace(info=None), expected.spec) for each in (found, expected))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), ours, theirs)


PAIRS = jaxrl.Spec(
    observation_space=Dict(speed=Box(-1.0, 1.0, (2,)), cell=Tuple([Discrete(3), Discrete(4)])),
    action_space=Dict(turn=Box(-1.0, 1.0, (2,)), gear=Discrete(3)),
)
CELLS = jaxrl.Spec(observation_space=PAIRS.observation_space["cell"], action_space=PAIRS.observation_space["cell"])


def write_lines(folder, batches, compressed=()):
    writer = JsonWriter(str(folder), compress_columns=compressed)
    for batch in batches:
        writer.write(batch)
    writer.cur_file.close()


@pytest.mark.parametrize("spec", [PAIRS, CELLS], ids=["dicts", "tuples"])
@pytest.mark.parametrize("compressed", [("obs", "new_obs", "actions"), ()], ids=["compressed", "plain"])
def test_we_read_what_rllibs_builder_writes_row_by_row(tmp_path, spec, compressed):
    builder, batches, episodes = SampleBatchBuilder(), [], drawn(spec, (2, 1, 600))
    for index in range(len(episodes)):
        steps = episodes[index : index + 1].flatten()
        for step in (steps[t] for t in range(len(steps))):
            flags = {"terminateds": step.terminated, "truncateds": step.truncated}
            builder.add_values(obs=step.obs, new_obs=step.next_obs, actions=step.actions, rewards=step.rewards, **flags)
        batches.append(builder.build_and_reset())
    write_lines(tmp_path, batches, compressed)
    assert_same_steps(data.load(tmp_path), episodes)


def test_what_rllib_flattened_is_restored_in_its_key_order(tmp_path):
    seen = Dict(speed=Box(-1.0, 1.0, (2,)), gear=Discrete(3), angle=Box(-1.0, 1.0, (2,)))
    episodes = drawn(jaxrl.Spec(observation_space=seen, action_space=seen))
    batch, preprocessor = to_rllib(episodes), get_preprocessor(seen)(seen)
    for name in ("obs", "new_obs"):
        batch[name] = np.stack([preprocessor.transform(rows(batch[name], t)) for t in range(9)])
    batch["actions"] = np.stack([flatten_to_single_ndarray(rows(batch["actions"], t)) for t in range(9)])
    write_lines(tmp_path, [batch])
    assert_same_steps(data.unflatten(data.load(tmp_path), episodes.spec, key_order="sorted"), episodes)


def test_a_pandas_frame_is_read_with_its_index_and_categories():
    index = pd.date_range("2026-03-29 01:00", periods=4, freq="30min", tz="Europe/Berlin", name="time")
    columns = {"temp": [18.0, 19, 20, 21], "mode": pd.Categorical(["heat", "idle", "idle", "heat"]), "note": object()}
    frame = pd.DataFrame(columns, index)[::-1]
    named = {"obs": "temp", "actions": "mode", "time": "time", "choices": {"mode": ["idle", "heat"]}}
    (episode,) = data.from_table(frame, **named)
    assert (episode.obs.ravel().tolist(), episode.actions.tolist()) == ([18, 19, 20, 21], [1, 0, 0])
    with pytest.raises(data.DataError, match="row 1, column 'temp': 'Bad' is not"):
        data.from_table(frame.assign(temp=[1.0, "Bad", 2, 3]), **named)


def write_parquet(path, items):
    """As `ray.data.from_items(items).write_parquet` does, but with no cluster."""
    builder = DelegatingBlockBuilder()
    for item in items:
        builder.add(item if isinstance(item, dict) else {"item": item})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(builder.build(), path)


def sampled_chunks(episodes):
    """Chunks of at most two steps, each later one with a lookback."""
    for episode in episodes:
        chunk = SingleAgentEpisode(observations=[rows(episode.obs, 0)])
        for t in range(len(episode)):
            if len(chunk) == 2:
                yield chunk
                chunk = chunk.cut(len_lookback_buffer=1)
            chunk.add_env_step(
                rows(episode.obs, t + 1),
                rows(episode.actions, t),
                episode.rewards[t],
                infos=rows(episode.info, t),
                terminated=bool(episode.terminated[t]),
                truncated=bool(episode.truncated[t]),
                extra_model_outputs={"action_logp": np.float32(-t)},
            )
        yield chunk


def recorded_items(chunks, layout):
    if layout in ("episodes", "numpy-episodes"):
        chunks = [chunk[:].to_numpy() if layout == "numpy-episodes" else chunk for chunk in chunks]
        return [msgpack.packb(chunk.get_state(), default=msgpack_numpy.encode) for chunk in chunks]
    compressed = ["obs", "new_obs"] if layout == "compressed-steps" else []
    runner = types.SimpleNamespace(output_compress_columns=compressed, _samples=[])
    OfflineSingleAgentEnvRunner._map_episodes_to_data(runner, chunks)
    return runner._samples


@pytest.mark.parametrize("spec", [FLAT, NESTED, PAIRS, PICTURES], ids=["flat", "nested", "dicts", "pictures"])
@pytest.mark.parametrize("layout", ["episodes", "numpy-episodes", "compressed-steps", "steps"])
def test_we_read_the_parquet_of_rllibs_current_api_once_though_it_repeats_itself(tmp_path, spec, layout):
    items = recorded_items(list(sampled_chunks(episodes := drawn(spec))), layout)
    folder = tmp_path / "someenv"
    write_parquet(folder / "run-000001-00001" / "a.parquet", items[:-1])
    write_parquet(folder / "run-000001-00002" / "b_000000.parquet", items[:1])
    write_parquet(folder / "run-000001-00002" / "b_000001.parquet", items[1:])
    assert_same_steps(found := data.load(tmp_path), episodes)
    assert found[2].info["action_logp"].tolist() == [0, -1, -2, -3, -4]
    if "episodes" in layout:
        np.testing.assert_array_equal(found[2].info["cost"], episodes[2].info["cost"])


def test_we_read_the_json_of_rllibs_current_api(tmp_path):
    items = recorded_items(list(sampled_chunks(episodes := drawn(FLAT))), "compressed-steps")
    (tmp_path / "a.json").write_text("".join(json.dumps(item, default=lambda x: x.tolist()) + "\n" for item in items))
    assert_same_steps(data.load(tmp_path), episodes)


def test_we_read_the_parquet_of_rllibs_old_api(tmp_path):
    episodes = drawn(FLAT)
    batches = [MultiAgentBatch({f"policy {i % 2}": to_rllib(episodes[i : i + 1])}, 1) for i in range(3)]
    write_parquet(tmp_path / "a.parquet", [_to_json_dict(batch, ["obs", "new_obs"]) for batch in batches])
    assert_same(data.load(tmp_path), episodes)


def test_rays_pickled_columns_are_not_unpickled_though_ray_is_imported(tmp_path):
    items = recorded_items(list(sampled_chunks(drawn(FLAT))), "steps")
    write_parquet(tmp_path / "a.parquet", [item | {"actions": types.SimpleNamespace()} for item in items])
    with pytest.raises(data.DataError, match=r"column 'actions': it holds a pickle that calls"):
        data.load(tmp_path)
