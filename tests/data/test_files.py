"""The formats, on files written by hand. tests/extras/host/test_data_peers.py has those of the real libraries."""

import base64
import json
import pickle
import warnings
import zipfile
from pathlib import Path

import h5py
import jax
import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl import data
from jaxrl.data import DataError
from tests.data.cases import FLAT, NESTED, assert_same, drawn

NAMES = ["episodes.npz", "episodes.json", "episodes-v0"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("spec", [FLAT, NESTED], ids=["flat", "nested"])
def test_what_is_saved_loads_whole_and_is_not_overwritten_unasked(tmp_path, name, spec):
    data.save(tmp_path / name, drawn(spec))
    assert_same(found := data.load(tmp_path / name), drawn(spec))
    assert found.spec == (None if "json" in name else spec)
    with pytest.raises(ValueError, match="overwrite=True"):
        data.save(tmp_path / name, found[:1])
    data.save(tmp_path / name, found[:1], overwrite=True)
    assert len(data.load(tmp_path / name)) == 1


def test_episodes_without_rewards_are_saved_where_the_format_allows(tmp_path):
    for name in NAMES[:2]:
        data.save(tmp_path / name, drawn(FLAT, rewards=False))
        assert_same(data.load(tmp_path / name), drawn(FLAT, rewards=False))
    with pytest.raises(ValueError, match="Minari needs rewards"):
        data.save(tmp_path / NAMES[2], drawn(FLAT, rewards=False))
    with pytest.raises(ValueError, match="not a Minari data set"):
        data.save(tmp_path, drawn(FLAT), format="minari", overwrite=True)


def test_the_first_npz_format_loads():
    assert_same(data.load(Path(__file__).with_name("format-1.npz")), [data.Episode(**KEPT)])


KEPT = {"obs": {"a": ([1, 2], [3.5, 4])}, "actions": [1], "rewards": [2.0], "terminated": True, "info": {"cost": [7]}}


def line(obs, **columns):
    """Each successor is its observation plus one."""
    size = len(obs)
    flags = {} if "dones" in columns else {"terminateds": [False] * size, "truncateds": [False] * size}
    table = {"type": "SampleBatch", "obs": obs, "new_obs": [x + 1 for x in obs], "actions": [0] * size}
    return table | {"rewards": [1.0] * size} | flags | columns


def write(path, *lines):
    path.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in lines))
    return path


def outline(episodes):
    return [(e.obs.tolist(), "terminated" if e.terminated[-1] else "truncated") for e in episodes]


def packed(value, protocol=4, **options):
    pickled = value if isinstance(value, bytes) else pickle.dumps(value, protocol)
    return base64.b64encode(lz4.frame.compress(pickled, **options)).decode()


SPLIT = [
    line([0, 1, 10], eps_id=[7, 7, 2**70]),
    line([11, 2, 20], eps_id=[2**70, 7, 9], terminateds=[True, False, False], truncateds=[False, True, False]),
]
JOINED = [([0, 1, 2, 3], "truncated"), ([10, 11, 12], "terminated"), ([20, 21], "truncated")]


def test_episodes_are_joined_over_lines_and_files_in_a_folder_or_a_glob(tmp_path):
    write(tmp_path / "output_9.json", SPLIT[0])
    write(tmp_path / "output_10.json", SPLIT[1])
    (tmp_path / "notes.txt").write_text("not data")
    for path in (tmp_path, tmp_path / "output_*"):
        assert outline(data.load(path)) == JOINED


def test_without_ids_or_after_a_lost_line_only_what_follows_is_joined(tmp_path):
    path = write(tmp_path / "a.json", line([0, 1]), line([2]), line([5]), line([6, 7], t=[0, 1]))
    assert [episode.obs.tolist() for episode in data.load(path)] == [[0, 1, 2, 3], [5, 6], [6, 7, 8]]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
        lambda text: text.replace("true", "1").replace("false", "0").encode(),
        lambda text: text.replace("true", "1.0").replace("false", "0.0").rstrip().encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["bom", "crlf", "blank", "whole-flags", "real-flags", "utf-16"],
)
def test_how_a_file_was_saved_changes_nothing(tmp_path, spoil):
    path = write(tmp_path / "a.json", *SPLIT)
    path.write_bytes(spoil(path.read_text()))
    assert outline(data.load(path)) == JOINED


def test_a_cut_off_last_line_is_reported_and_the_rest_is_kept(tmp_path):
    path = write(tmp_path / "a.json", *SPLIT, line([30]))
    path.write_text(path.read_text()[:-20])
    with pytest.warns(UserWarning, match=r"a\.json, line 3: the last line is cut off"):
        assert outline(data.load(path)) == JOINED


def test_the_old_flag_needs_the_limit_to_tell_the_two_ends_apart(tmp_path):
    infos = [{"TimeLimit.truncated": True}, {}, {}]
    lines = line([0, 10, 11], dones=[1, 0, 1]), line([20, 30], dones=[1, 0], infos=infos[:2]), line([31], dones=[1])
    path = write(tmp_path / "a.json", *lines)
    with pytest.raises(data.DataError, match=r"2 episodes end at step 2.*max_episode_steps=2.*or 3"):
        data.load(path)
    assert [e.terminated[-1] for e in data.load(path, max_episode_steps=3)] == [True, True, False, True]
    assert [e.terminated[-1] for e in data.load(path, max_episode_steps=2)] == [True, False, False, False]


def test_each_agent_of_a_multi_agent_batch_has_episodes_of_its_own(tmp_path):
    def batch(time):
        team = line([time, 10 + time], eps_id=[4, 4], agent_index=[0, 1], action_prob=[0.5, 0.25])
        return {"type": "MultiAgentBatch", "count": 1, "policy_batches": {"team": team, "solo": line([20 + time])}}

    path = write(tmp_path / "a.json", batch(0), batch(1))
    assert [episode.obs.tolist() for episode in data.load(path)] == [[0, 1, 2], [10, 11, 12], [20, 21, 22]]
    assert data.load(path, policy_id="team").flatten().info["action_prob"].tolist() == [0.5, 0.5, 0.25, 0.25]
    with pytest.raises(DataError, match=r"no policy 'tean', only \['solo', 'team'\]"):
        data.load(path, policy_id="tean")


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("store_size", [True, False])
def test_compressed_columns_are_read_in_any_layout(tmp_path, protocol, store_size):
    obs = np.arange(12).reshape(3, 2, 2)
    columns = {"obs": np.asfortranarray(obs[:2]).astype(">f4"), "new_obs": obs[1:].astype(np.uint8)}
    table = line([0, 1]) | {name: packed(value, protocol, store_size=store_size) for name, value in columns.items()}
    assert data.load(write(tmp_path / "a.json", table))[0].obs.tolist() == obs.tolist()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_in_a_file_is_run(tmp_path):
    marker = tmp_path / "ran"
    pickle.loads(pickle.dumps(Touch(marker)))
    marker.unlink()
    for value in (Touch(marker), np.array([Touch(marker)])):
        with pytest.raises(DataError, match=r"line 1, column 'obs': it holds a pickle that calls"):
            data.load(write(tmp_path / "a.json", line([0]) | {"obs": packed(value)}))
    np.savez(tmp_path / "a.npz", obs=np.array([Touch(marker)]))
    with pytest.raises(DataError, match=r"a\.npz, column 'obs'"):
        data.load(tmp_path / "a.npz")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{'type': 1}", "it is not a line of JSON"),
        ("[1, 2]", "column 'type' must be"),
        ({"type": "MultiAgentBatch"}, "'policy_batches' is missing"),
        ({name: value for name, value in line([0]).items() if name != "actions"}, "column 'actions' is missing"),
        ({name: value for name, value in line([0]).items() if name != "new_obs"}, "column 'new_obs' is missing"),
        (line([0, 1], rewards=[1.0]), "column 'rewards' has 1 rows, but column 'obs' has 2"),
        (line([0], rewards=[None]), "column 'rewards' must hold numbers"),
        (line([0], rewards=[float("nan")]), "column 'rewards' is NaN"),
        (line([0], truncateds=[2]), "column 'truncateds' must hold true and false"),
        (line([0], eps_id=[1, 2]), "column 'eps_id' must have 1 rows"),
        (line([0, 1], actions=[[0], [0, 1]]), "column 'actions' has rows of unequal shapes"),
        (line([0], actions=[[0, 1]]), r"column 'actions' has rows like \[2\], but had \[\]"),
        (line([0]) | {"obs": "not base64!"}, "column 'obs': it is text"),
        (line([0]) | {"obs": packed(np.zeros(999))[:40]}, "column 'obs': its compressed data are cut off"),
        (line([0]) | {"obs": packed(np.array([None]))}, "column 'obs': .* other than plain numbers"),
        (line([0]) | {"obs": packed(np.zeros(1, "f,f"))}, "column 'obs': .* other than plain numbers"),
        (line([0]) | {"obs": packed([1])}, "column 'obs': .* other than arrays"),
        (line([0]) | {"obs": packed(b"\x80\x04Nr\xff\xff\xff\x7f.")}, "column 'obs': .* other than arrays"),
    ],
)
def test_a_bad_line_is_named_with_its_file_and_column(tmp_path, bad, message):
    with pytest.raises(DataError, match=rf"a\.json, line 3[:,] {message}"):
        data.load(write(tmp_path / "a.json", line([0]), "", bad, line([0])))


def d4rl(path, **columns):
    table = {
        "observations": [0.0, 1, 10, 11, 12, 20, 21],
        "actions": np.arange(7.0)[:, None],
        "rewards": np.ones((7, 1)),
    }
    table |= {
        "terminals": [0, 1, 0, 0, 0, 0, 0],
        "timeouts": [0, 0, 0, 0, 1, 0, 0],
        "infos/goal": np.arange(7),
    } | columns
    table = {name: column for name, column in table.items() if column is not None}
    if path.suffix == ".npz":
        np.savez(path, **table)
        return path
    with h5py.File(path, "w") as file:
        file.update(table | {"metadata/policy/weights": np.zeros((3, 3))})
    return path


@pytest.mark.parametrize("name", ["flat.hdf5", "flat.npz"])
def test_flat_files_are_cut_at_their_flags(tmp_path, name):
    whole = data.load(d4rl(tmp_path / name, next_observations=[1.0, 2, 11, 12, 13, 21, 22]))
    assert outline(whole) == [([0, 1, 2], "terminated"), ([10, 11, 12, 13], "truncated"), ([20, 21, 22], "truncated")]
    assert whole[1].info["goal"].tolist() == [2, 3, 4]
    # With no successors, a step that was cut short has none, and an ending needs none.
    bare = [([0, 1, 1], "terminated"), ([10, 11, 12], "truncated"), ([20, 21], "truncated")]
    assert outline(data.load(d4rl(tmp_path / name))) == bare
    assert outline(data.load(d4rl(tmp_path / name, timeouts=None), max_episode_steps=3)) == bare
    with pytest.raises(DataError, match=rf"{name}: column 'rewards' has 2 rows, but column 'observations' has 7"):
        data.load(d4rl(tmp_path / name, rewards=[1, 2]))


def test_flat_files_lose_no_episode_end_unannounced(tmp_path):
    path, successors = tmp_path / "a.npz", [1.0, 2, 11, 12, 13, 21, 22]
    both = d4rl(path, timeouts=None, dones=[0, 1, 0, 0, 1, 0, 1], unused=np.array([{}] * 7))
    assert data.load(both).lengths.tolist() == [2, 2, 1]
    with pytest.raises(data.DataError, match="joined to the next"):
        data.load(d4rl(path, timeouts=None))
    with pytest.raises(DataError, match="has 3 steps, so max_episode_steps cannot be 2"):
        data.load(d4rl(path, timeouts=None, next_observations=successors), max_episode_steps=2)
    thirds = {"observations": np.float32([0, 1, 10, 11, 12, 20, 21]) / 3, "next_observations": np.divide(successors, 3)}
    assert data.load(d4rl(path, **thirds)).lengths.tolist() == [2, 3, 2]
    with pytest.warns(UserWarning, match="most steps do not follow"):
        data.load(d4rl(path, next_observations=np.full(7, 99.0)))


def test_a_tuple_of_columns_is_told_from_rows_by_the_lines_before(tmp_path):
    lines = line([0, 1, 2], actions=[[0, 0, 0], [5, 5, 5]]), line([3, 4], actions=[[0, 0], [5, 5]])
    assert [part.tolist() for part in data.load(write(tmp_path / "a.json", *lines))[0].actions] == [[0] * 5, [5] * 5]


@pytest.mark.parametrize(
    ("start", "message"), [(b"PAR1", "Parquet"), (b"\x1f\x8b..", "gzip"), (pickle.dumps(1), "pickle")]
)
def test_a_format_that_is_not_read_is_named(tmp_path, start, message):
    (tmp_path / "file").write_bytes(start)
    with pytest.raises(DataError, match=message):
        data.load(tmp_path / "file")


def test_an_hdf5_file_is_not_followed_into_another(tmp_path):
    other = d4rl(tmp_path / "other.hdf5")
    with pytest.raises(DataError, match="column 'rewards' is a link"):
        data.load(d4rl(tmp_path / "a.hdf5", rewards=h5py.ExternalLink(str(other), "rewards")))


def test_what_expands_beyond_the_limit_is_refused_before_it_is_read(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("observations", (2**40,), "f", chunks=(1024,))
    with pytest.raises(DataError, match=r"a\.hdf5: the data expand beyond max_bytes, 17,179,869,184"):
        data.load(tmp_path / "a.hdf5")
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("obs.npy", bytes(2**20))
    with pytest.raises(DataError, match="beyond max_bytes"):
        data.load(tmp_path / "a.npz", max_bytes=2**19)
    for store_size in (True, False):
        big = line([0]) | dict.fromkeys(
            ("obs", "new_obs"), packed(np.zeros((1, 2**16), np.uint8), store_size=store_size)
        )
        assert len(data.load(write(tmp_path / "a.json", big), max_bytes=2**21)) == 1
        with pytest.raises(DataError, match="column 'obs': it expands beyond 32,768 bytes"):
            data.load(tmp_path / "a.json", max_bytes=2**19)
        with pytest.raises(DataError, match=r"line 16, column 'new_obs': the data expand beyond"):
            data.load(write(tmp_path / "a.json", *[big] * 20), max_bytes=2**21)


@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_file_gives_a_data_error_or_episodes_but_no_other_error(tmp_path, name):
    data.save(tmp_path / name, drawn(NESTED))
    path, rng, errors = tmp_path / name, np.random.default_rng(0), 0
    path = path / "data" / "metadata.json" if path.is_dir() else path
    whole = path.read_bytes()
    for place in rng.integers(len(whole), size=60):
        path.write_bytes(whole[:place] + bytes([rng.integers(48, 123)]) + whole[place + 1 :])
        try:
            data.load(tmp_path / name)
        except DataError:
            errors += 1
    assert errors > 15


@pytest.mark.parametrize(
    ("name", "message"), [("none.json", "no such file"), ("", "no data files"), ("empty", "no episodes")]
)
def test_nothing_to_read_is_an_error(tmp_path, name, message):
    (tmp_path / "empty").touch()
    with pytest.raises(DataError, match=message):
        data.load(tmp_path / name)


def test_max_bytes_covers_plain_json_in_one_line_or_many(tmp_path):
    for lines in ([line(list(range(200)))], [line([0])] * 200):
        size = (path := write(tmp_path / "a.json", *lines)).stat().st_size
        assert data.load(path, max_bytes=size)
        with pytest.raises(DataError, match=r"a\.json, line \d+: the data expand beyond max_bytes"):
            data.load(path, max_bytes=size // 2)


def test_brackets_in_a_folders_name_are_no_part_of_a_glob(tmp_path):
    for name in NAMES:
        data.save(tmp_path / "hidden=[64, 64]" / name, drawn(FLAT))
        assert_same(data.load(tmp_path / "hidden=[64, 64]" / f"*{name[-4:]}"), drawn(FLAT))


@pytest.mark.parametrize("protocol", range(6))
def test_any_plain_array_that_numpy_pickles_is_read(tmp_path, protocol):
    frames = np.arange(48).reshape(2, 3, 4, 2)
    layouts = frames.transpose(0, 3, 1, 2), frames[:, ::2], frames.T.copy().T, np.broadcast_to(frames[:1], frames.shape)
    for obs in (*layouts, frames.astype(np.float16), frames.astype(np.longdouble), frames > 9, frames[:, :0]):
        table = line([0, 1], terminateds=[True, True]) | dict.fromkeys(("obs", "new_obs"), packed(obs, protocol))
        found = data.load(write(tmp_path / "a.json", table)).flatten().obs
        np.testing.assert_array_equal(found, obs, strict=True)


def test_a_pickle_cannot_expand_without_limit_by_repeating_its_parts(tmp_path):
    nested, repeated = (1,), np.empty(64, object)
    for _ in range(40):
        nested = (nested, nested)
    repeated[:] = [{"goal": np.zeros(2**12)}] * 64
    for value, message in ((nested, "too many objects"), (repeated, "beyond max_bytes")):
        with pytest.raises(DataError, match=message):
            data.load(write(tmp_path / "a.json", line([0]) | {"obs": packed(value)}), max_bytes=2**20)


def test_lines_in_a_value_envelope_are_read(tmp_path):
    assert outline(data.load(write(tmp_path / "a.json", *({"value": each} for each in SPLIT)))) == JOINED


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (lambda t: {"m": [t, 9], "k": t}, {"k": [0, 1, 2, 3], "m": [[0, 9], [1, 9], [2, 9], [3, 9]]}),
        (lambda t: [t, [t, 9]], ([0, 1, 2, 3], [[0, 9], [1, 9], [2, 9], [3, 9]])),
        (lambda t: [{"k": t}, {"k": -t}], ({"k": [0, 1, 2, 3]}, {"k": [0, -1, -2, -3]})),
    ],
)
def test_nested_values_written_row_by_row_become_columns(tmp_path, row, columns):
    # Two rows of two parts, which could pass for two columns.
    lines = [line([t, t + 1], actions=[row(t), row(t + 1)]) for t in (0, 2)]
    assert jax.tree.map(np.ndarray.tolist, data.load(write(tmp_path / "a.json", *lines))[0].actions) == columns


def rollouts_of_imitation(path, **columns):
    table = {"obs": [0.0, 1, 2, 10, 11, 20, 21, 22], "acts": [0, 1, 2, 3, 4], "rews": [1.0, 2, 3, 4, 5]}
    np.savez(path, **table | {"indices": [2, 3], "terminal": [True, False, True]} | columns)
    return path


def test_the_rollouts_of_imitation_are_read_without_their_pickled_infos(tmp_path):
    path = rollouts_of_imitation(tmp_path / "a.npz", infos=np.array([Touch(tmp_path / "ran")] * 5))
    with pytest.raises(data.DataError, match="pass max_episode_steps=2"):
        data.load(path)
    found = data.load(path, max_episode_steps=3)
    assert outline(found) == [([0, 1, 2], "terminated"), ([10, 11], "truncated"), ([20, 21, 22], "terminated")]
    assert (found.returns.tolist(), found[2].actions.tolist()) == ([3, 3, 9], [3, 4])
    assert not data.load(path, max_episode_steps=2).flatten().terminated.any()
    assert not (tmp_path / "ran").exists()
    with pytest.raises(DataError, match="column 'indices' must rise"):
        data.load(rollouts_of_imitation(path, indices=[3, 2]))


def test_the_expert_files_of_stable_baselines_are_cut_at_their_starts(tmp_path):
    path = d4rl(tmp_path / "a.npz", terminals=None, timeouts=None, episode_starts=[1, 0, 1, 0, 0, 1, 0])
    ended = [([0, 1, 1], "terminated"), ([10, 11, 12, 12], "terminated"), ([20, 21, 21], "terminated")]
    assert outline(data.load(path)) == ended
    assert outline(data.load(path, max_episode_steps=3)) == [ended[0], ([10, 11, 12], "truncated"), ended[2]]
    with pytest.raises(DataError, match="max_episode_steps cannot be 2"):
        data.load(path, max_episode_steps=2)


def test_a_run_of_terminal_flags_is_reported_unless_each_is_a_reset(tmp_path):
    flags = {"terminals": [0, 0, 1, 1, 1, 0, 0], "timeouts": [0] * 7}
    with pytest.warns(UserWarning, match="runs of terminal flags, the first at row 2, which make 2 episodes"):
        data.load(d4rl(tmp_path / "a.hdf5", **flags))
    with warnings.catch_warnings(action="error"):
        data.load(d4rl(tmp_path / "a.hdf5", **flags, next_observations=[1.0, 10, 99, 99, 99, 21, 22]))
        data.load(d4rl(tmp_path / "a.hdf5", terminals=[1] * 7))


def test_a_stale_count_of_minari_episodes_drops_none(tmp_path):
    data.save(tmp_path / "a-v0", drawn(FLAT))
    path = tmp_path / "a-v0" / "data" / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total_episodes": 1}))
    with pytest.warns(UserWarning, match="has total_episodes=1, but holds 3"):
        assert_same(data.load(tmp_path / "a-v0"), drawn(FLAT))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total_episodes": 4}))
    with pytest.raises(DataError, match="'episode_3' is missing"):
        data.load(tmp_path / "a-v0")


@pytest.mark.parametrize("shape", [b"[2, 1]", pickle.dumps((2, 1))], ids=["json", "older-ray"])
def test_parquet_is_read_without_ray_and_runs_no_code(tmp_path, shape):
    def typed(name, kind, extension, parameters=b""):
        names = {"ARROW:extension:name": f"ray.data.{extension}", "ARROW:extension:metadata": parameters}
        return pa.field(name, kind, metadata=names)

    def saved(actions):
        columns = {"obs": [[0, 1], [2, 3]], "new_obs": [[2, 3], [4, 5]], "actions": actions, "infos": [touch] * 2}
        fields = [typed(name, pa.large_list(pa.uint8()), "arrow_tensor_v2", shape) for name in ("obs", "new_obs")]
        fields += [typed(name, pa.large_binary(), "arrow_pickled_object") for name in ("actions", "infos")]
        table = pa.table(columns, pa.schema(fields)).append_column("terminateds", [[False, True]])
        pq.write_table(table, tmp_path / "a.parquet")
        return tmp_path

    touch = pickle.dumps(Touch(tmp_path / "ran"))
    (episode,) = data.load(saved([pickle.dumps((np.int64(t), np.float32([t, 9]))) for t in range(2)]))
    assert episode.obs.tolist() == [[[0], [1]], [[2], [3]], [[4], [5]]]
    assert [part.tolist() for part in episode.actions] == [[0, 1], [[0, 9], [1, 9]]]
    with pytest.raises(DataError, match=r"a\.parquet, column 'actions': it holds a pickle that calls"):
        data.load(saved([touch] * 2))
    assert not (tmp_path / "ran").exists()
    pq.write_table(pa.table({"new_obs": np.zeros(2**20)}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match="beyond max_bytes"):
        data.load(tmp_path, max_bytes=2**19)
