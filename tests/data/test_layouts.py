"""The layouts that other libraries give their columns."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl import data
from jaxrl.data import DataError
from tests.data.test_files import d4rl, line, outline, write

BARE = [([0, 1, 1], "terminated"), ([10, 11, 12], "truncated"), ([20, 21], "truncated")]


def saved(path, **arrays):
    np.savez(path / "a.npz", **arrays)
    return path / "a.npz"


def test_d3rlpys_episode_terminals_mark_time_limits_unless_they_only_copy_the_terminals(tmp_path):
    path = tmp_path / "a.h5"
    assert outline(data.load(d4rl(path, timeouts=None, episode_terminals=[0, 1, 0, 0, 1, 0, 1]))) == BARE
    flags = dict.fromkeys(("terminals", "episode_terminals"), (0, 0, 1, 0, 0, 1, 0))
    with pytest.raises(DataError, match="2 episodes end at step 3"):
        data.load(d4rl(path, timeouts=None, **flags))


def test_d3rlpy_2_has_columns_for_each_episode(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(columns=[b"observations", b"actions", b"rewards", b"terminated"], num_episodes=3, version="2.1")
        for index, obs in enumerate([[0, 1], [10, 11, 12], [20, 21]]):
            file[f"observations_{index}"], file[f"terminated_{index}"] = obs, index == 0
            file[f"actions_{index}"] = file[f"rewards_{index}"] = np.ones((len(obs), 1))
    assert outline(data.load(tmp_path / "a.h5")) == BARE


def test_states_are_the_observations_only_if_there_are_no_others(tmp_path):
    states = {"states": np.arange(7), "next_states": np.arange(7) + 1}
    assert outline(data.load(d4rl(tmp_path / "a.h5", **states))) == BARE
    assert data.load(d4rl(tmp_path / "a.h5", observations=None, **states))[1].obs.tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("layout", ["json", "npz"])
@pytest.mark.parametrize(("longest", "is_plain"), [(50, True), (49, False)])
def test_episodes_that_pile_up_at_a_round_length_met_a_time_limit(tmp_path, layout, longest, is_plain):
    dones = np.isin(np.arange(2 * longest + 7), [longest - 1, longest + 6, 2 * longest + 6])
    table = line(list(range(len(dones))), dones=dones.tolist())
    path = write(tmp_path / "a.json", table) if layout == "json" else saved(tmp_path, **table)
    if is_plain:
        assert [episode.terminated[-1] for episode in data.load(path)] == [False, True, False]
    else:
        with pytest.raises(DataError, match="2 episodes end at step 49"):
            data.load(path)


def test_arrays_of_episodes_may_have_final_observations_and_padding(tmp_path):
    obs, ones = np.array([[1, 2, 3, 4, 5], [11, 12, 13, 0, 0]]), np.ones((2, 4))
    assert data.load(saved(tmp_path, obs=obs[..., None], actions=np.ones((2, 5)))).lengths.tolist() == [4, 4]
    padded = [([1, 2, 3, 4, 5], "truncated"), ([11, 12, 13], "terminated")]
    assert outline(data.load(saved(tmp_path, obs=obs, actions=ones, dones=[[0, 0, 0, 0], [0, 1, 1, 1]]))) == padded
    assert data.load(saved(tmp_path, obs=obs, actions=ones, rewards=ones, lengths=[4, 2])).returns.tolist() == [4, 2]
    full = data.load(saved(tmp_path, obs=obs, actions=ones, dones=[[0, 0, 0, 1]] * 2))
    assert [episode.terminated[-1] for episode in full] == [False, False]


def test_arrays_that_may_not_be_whole_episodes_are_refused(tmp_path):
    obs, ones = np.arange(20.0).reshape(2, 5, 2), np.ones((2, 5))
    for columns, message in (
        ({"dones": np.eye(2, 5)}, "episode 0 goes on after its flag"),
        ({"next_obs": obs + 10}, r"\[steps, environments, \.\.\.\]"),
        ({"obs": obs * (obs < 16)}, "episode 1 ends in zeros"),
        ({"obs": ones}, r"cannot be told apart; there are \['actions', 'obs'\]"),
    ):
        with pytest.raises(DataError, match=message):
            data.load(saved(tmp_path, **{"obs": obs, "actions": ones} | columns))


def datasets_folder(folder, **columns):
    """With a file for each row."""
    folder.mkdir(exist_ok=True)
    table, names = pa.table(columns), [f"data-0000{index}-of-00002.arrow" for index in range(2)]
    for index, name in enumerate(names):
        with pa.ipc.new_stream(folder / name, table.schema) as writer:
            writer.write_table(table[index : index + 1])
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (folder / "dataset_info.json").write_text("{}")
    return folder


def test_imitations_folders_are_read_and_their_infos_tell_time_limits(tmp_path):
    columns = {"obs": [[[0], [1], [2]], [[5], [6], [7]]], "acts": [[0, 1], [1, 1]], "terminal": [True, True]}
    path = datasets_folder(tmp_path / "final.npz", **columns, rews=[[1.0, 2], [3, 4]], infos=[["{}", "{}"]] * 2)
    with pytest.raises(DataError, match="2 episodes end at step 2"):
        data.load(path)
    assert data.load(tmp_path, max_episode_steps=9).returns.tolist() == [3, 7]
    infos = [["{}", json.dumps({"TimeLimit.truncated": flag})] for flag in (True, False)]
    found = data.load(datasets_folder(path, **columns, infos=infos))
    assert outline(found) == [([[0], [1], [2]], "truncated"), ([[5], [6], [7]], "terminated")]
    with pytest.raises(DataError, match=r"its columns are \['text'\]"):
        data.load(datasets_folder(path, text=["a", "b"]))


def test_a_lerobot_folder_is_read_without_its_images(tmp_path):
    (folder := tmp_path / "data" / "chunk-000").mkdir(parents=True)
    columns = {"observation.state": [[1], [0], [2], [10], [11]], "action": [[0.5, 1]] * 5}
    columns |= {"episode_index": [0, 0, 0, 1, 1], "frame_index": [1, 0, 2, 0, 1]}
    columns |= {"observation.images.top": [{"bytes": b"png", "path": "a.png"}] * 5}
    pq.write_table(pa.table(columns), folder / "file-000.parquet")
    assert outline(data.load(tmp_path)) == [([[0], [1], [2]], "truncated"), ([[10], [11]], "truncated")]
    columns |= {"next.done": [True, False, True, False, False], "next.reward": [2.0, 1, 3, 4, 5]}
    pq.write_table(pa.table(columns | {"observation.effort": [7.0] * 5}), folder / "file-000.parquet")
    episodes = data.load(tmp_path)
    assert (episodes.returns.tolist(), sorted(episodes[0].obs)) == ([6, 4], ["effort", "state"])
    (folder / "file-001.parquet").write_bytes((folder / "file-000.parquet").read_bytes())
    with pytest.raises(DataError, match="2 episodes end at step 3"):
        data.load(tmp_path)


def test_a_table_is_refused_by_its_own_columns(tmp_path):
    pq.write_table(pa.table({"temp": [1], "type": ["a"]}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"a table of \['temp', 'type'\]; name its columns, in jaxrl.data.from_table"):
        data.load(tmp_path)
