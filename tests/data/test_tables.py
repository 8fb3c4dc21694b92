"""Logs as people keep them: CSV, Parquet and frames."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import jaxrl
from jaxrl import data
from jaxrl.data import DataError
from tests.cli.test_commands import jaxrl as command

CSV = """day,time,temp,valve,reward
9,0,18.5,10,-1.5
9,15,19.5,40,-0.5
9,30,20.5,70,-0.25
10,0,16.0,90,-3
10,15,17.0,80,-2
"""
HEADER, *ROWS = CSV.splitlines()
COLUMNS = {"obs": ["temp"], "actions": ["valve"], "rewards": "reward", "episode": "day", "time": "time"}
EPISODES = [([18.5, 19.5, 20.5], [10, 40], [-1.5, -0.5]), ([16, 17], [90], [-3])]


def outline(episodes):
    return [(e.obs.ravel().tolist(), e.actions.ravel().tolist(), e.rewards.tolist()) for e in episodes]


def lines(*rows):
    return "\n".join(rows) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return data.from_table(tmp_path / "log.csv", **COLUMNS | options)

    return read


def of_columns(size=None, *, options=(), **columns):
    """Row i observes i, unless the columns say otherwise."""
    size = size or len(next(iter(columns.values())))
    named = {name: name for name in ("time", "episode", "terminated", "truncated") if name in columns}
    table = {"x": np.arange(size), "u": np.full(size, 0.5)} | columns
    return data.from_table(table, **{"obs": "x", "actions": "u"} | named | dict(options))


def seen(episodes):
    return [episode.obs.ravel().tolist() for episode in episodes]


SAVED = {
    "clean": CSV,
    "out of order": lines(HEADER, *(ROWS[index] for index in (4, 2, 0, 3, 1))),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lines(*(f'"{row}"'.replace(",", '","').replace(".", ",") for row in [HEADER, *ROWS])),
    "tabs": CSV.replace(",", "\t"),
    "capitals": CSV.upper(),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "empty rows": lines("", HEADER, "", ROWS[0], ",,,,", "  ", *ROWS[1:], ",,"),
    "title": lines("Boiler 2, export", "sep=,", CSV),
    "padding": CSV.replace(",", " , "),
    "overlapping exports": lines(HEADER, *ROWS[:3], *ROWS[1:]),
    "notes": lines(f"{HEADER},note", *(f'{row},"a,\nb"' for row in ROWS)),
    "signs": CSV.replace("-", "\u2212").replace(",40", ",+4e1"),
    "no last action": CSV.replace("70,-0.25", ","),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_how_a_log_was_saved_changes_nothing(read, text):
    assert outline(episodes := read(text)) == EPISODES
    assert not episodes.flatten().terminated.any()
    assert episodes.spec.action_space == Box(10.0, 90.0, (1,))


def test_parquet_frames_and_folders_give_the_same_episodes(tmp_path):
    columns = dict(zip(HEADER.split(","), np.array([row.split(",") for row in ROWS], float).T, strict=True))
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    (tmp_path / "days").mkdir()
    (tmp_path / "days" / "a.csv").write_text(lines(HEADER, *ROWS[2:]))
    (tmp_path / "days" / "b.csv").write_text(lines(HEADER, *ROWS[:2]))
    for source in (columns, pa.table(columns), tmp_path / "log.parquet", tmp_path / "days", tmp_path / "days" / "*"):
        assert outline(data.from_table(source, **COLUMNS)) == EPISODES
    assert seen(data.from_table(tmp_path / "days", obs="temp", actions="valve")) == [[20.5, 16, 17], [18.5, 19.5]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("19.5", "", "row 5, column 'temp': the value is missing"),
        ("20.5", "", "row 6, column 'temp': the value is missing"),
        ("40", "", "row 5, column 'valve': the value is missing"),
        ("19.5", "Bad", "row 5, column 'temp': 'Bad' is not a finite number"),
        ("-0.5", "NaN", "row 5, column 'reward': 'NaN' is not a finite number"),
        ("19.5", "1e39", "row 5, column 'temp': '1e39' is not a finite number"),
        ("19.5", '"19,5"', "row 5, column 'temp': '19,5' .* pass decimal="),
        ("19.5", "19,5", "row 5: it has 6 cells, but the header has 5"),
        ("9,15", ",15", "row 5, column 'day': the value is missing"),
        ("9,15", "9,soon", "row 5, column 'time': 'soon' is not a number"),
        ("9,30", "9,15", "row 5 and .*row 6 have the same time, but other values"),
        ("temp", "temp_c", "there is no column 'temp' among .*did you mean 'temp_c'"),
        ("reward", "temp,reward", "row 4: it has 5 cells, but the header has 6"),
    ],
)
def test_a_bad_cell_is_named_by_its_row_in_a_spreadsheet(read, old, new, message):
    with pytest.raises(DataError, match=rf"log\.csv[,:] {message}"):
        read(lines(HEADER, "", " ", *ROWS).replace(old, new))


def test_a_bad_cell_of_a_frame_is_named_by_its_position():
    for cell, problem in ((None, "the value is missing"), (np.nan, "the value is missing"), ("n/a", "'n/a' is not")):
        with pytest.raises(DataError, match=f"row 1, column 'x': {problem}"):
            of_columns(x=[0.5, cell, 2.5])


def test_separators_that_could_group_thousands_are_asked_about(read):
    text = lines("temp;valve", "1.250;5", "950;7")
    bare = {"rewards": None, "episode": None, "time": None}
    with pytest.raises(DataError, match=r"row 2, column 'temp': '1\.250' may have decimals or thousands"):
        read(text, **bare)
    assert seen(read(text, **bare, decimal=",")) == [[1250, 950]]
    assert seen(read(lines("temp;valve", "1.250,5;5", "950,5;7"), **bare)) == [[1250.5, 950.5]]
    assert seen(read(text, **bare, decimal=".")) == seen(read(text.replace(";", ","), **bare)) == [[1.25, 950]]


def test_another_encoding_must_be_named(read):
    text = CSV.replace("temp", "°C").encode("cp1252")
    with pytest.raises(DataError, match="pass encoding="):
        read(text, obs="°C")
    assert outline(read(text, obs="°C", encoding="cp1252")) == EPISODES


START = datetime.datetime(2026, 2, 28, 23, 30)
TIMES = [START + datetime.timedelta(minutes=minutes) for minutes in (0, 15, 30, 60, 75)]
FORMS = ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", "%d.%m.%Y %H:%M:%S,%f", "%m/%d/%Y %I:%M %p", "%Y%m%d%H%M"]


@pytest.mark.parametrize(
    "times",
    [TIMES, [0.1, 0.2, 0.3, 0.5, 0.6], [0, 62, 119, 240, 301], [time - START for time in TIMES]]
    + [[time.strftime(form) for time in TIMES] for form in FORMS]
    + [["9:30", "9:45", "10:00", "10:30", "10:45"]]
    + [[f"2026-10-25T{time}:00" for time in ("02:30+02", "02:45+02", "02:00+01", "02:30+01", "02:45+01")]],
)
def test_a_gap_in_time_cuts_an_episode(times):
    assert seen(of_columns(time=times[::-1], x=[4, 3, 2, 1, 0])) == [[0, 1, 2], [3, 4]]


def test_times_that_could_be_read_in_two_ways_are_asked_about():
    days = ["01/02/2026", "02/02/2026", "03/02/2026"]
    with pytest.raises(DataError, match=r"row 1, column 'time': '02/02/2026' may have the day or the month first"):
        of_columns(time=days)
    assert seen(of_columns(time=days, options={"time_format": "%d/%m/%Y"})) == [[0, 1, 2]]
    with pytest.raises(DataError, match=r"row 2, column 'time': 'late' is not a time"):
        of_columns(time=["2026-01-01T10:00:00", "2026-01-01T11:00:00", "late"])
    night = {"time": ["22:00", "23:00", "00:00"], "date": ["2026-01-01", "2026-01-01", "2026-01-02"]}
    with pytest.raises(DataError, match="row 2 is past midnight"):
        of_columns(**night)
    assert seen(of_columns(**night, options={"time": ["date", "time"]})) == [[0, 1, 2]]


def test_uneven_steps_need_the_longest_to_be_given():
    times = [0, 10, 12, 22, 40, 100, 110]
    with pytest.raises(DataError, match="row 2 comes 2 after the row before, but the usual interval is 10"):
        of_columns(time=times)
    assert seen(of_columns(time=times, options={"max_gap": 18})) == [[0, 1, 2, 3, 4], [5, 6]]


def test_interleaved_episodes_need_times():
    with pytest.raises(DataError, match="row 2 returns to an earlier episode"):
        of_columns(episode=list("abab"))
    assert seen(of_columns(episode=list("abab"), time=[0, 0, 1, 1])) == [[0, 2], [1, 3]]
    with pytest.raises(DataError, match="no row follows another"):
        of_columns(episode=list("abcd"))


def test_only_a_terminal_row_or_one_with_a_successor_keeps_its_last_step():
    flags = {"terminated": ["no", "YES", "no", "no", "no", "no"], "truncated": [0, 0, 0, 1, 0, 0]}
    assert seen(episodes := of_columns(**flags)) == [[0, 1, 1], [2, 3], [4, 5]]
    assert [episode.terminated[-1] for episode in episodes] == [True, False, False]
    assert seen(of_columns(after=[1, 9, 3], options={"next_obs": "after"})) == [[0, 1, 9], [2, 3]]
    with pytest.raises(DataError, match=r"row 2, column 'terminated': 1 follows another terminal row"):
        of_columns(terminated=[0, 1, 1, 0])


def test_a_long_log_is_split_without_losing_a_step():
    pieces = of_columns(terminated=[0, 0, 0, 0, 1], options={"split_every": 2})
    assert seen(pieces) == [[0, 1, 2], [2, 3, 4], [4, 4]]
    assert [episode.terminated[-1] for episode in pieces] == [False, False, True]


@pytest.mark.parametrize(
    ("column", "options", "actions", "space"),
    [
        ([1.0, 3.0, 2.0], {}, [1, 3], Discrete(3, start=1)),
        (["ON", "OFF", "ON"], {}, [1, 0], Discrete(2)),
        ([20, 22, 21], {}, [[20], [22]], Box(20.0, 22.0, (1,))),
        ([0, 1, 1], {"bounds": {"u": (0, 5)}}, [[0], [1]], Box(0.0, 5.0, (1,))),
        (["heat", "idle", "idle"], {"choices": {"u": ["idle", "cool", "heat"]}}, [2, 0], Discrete(3)),
        ([100, 0, 50], {"choices": {"u": [0, 50, 100]}}, [2, 0], Discrete(3)),
        ([0, 1, 2], {"actions": ["u", "pump"]}, [[0, 1], [1, 0]], MultiDiscrete([3, 2])),
        ([[0.5, 2], [1, 3], [0, 4]], {}, [[0.5, 2], [1, 3]], Box(np.float32([0, 2]), np.float32([1, 4]))),
    ],
)
def test_actions_keep_their_units_and_get_a_space(column, options, actions, space):
    episodes = of_columns(u=column, pump=[True, False, True], options=options)
    assert (episodes[0].actions.tolist(), episodes.spec.action_space) == (actions, space)


def test_categories_are_one_hot_as_observations_and_may_stand_beside_continuous_actions():
    options = {"obs": ["x", "mode"], "actions": ["u", "fan"], "choices": {"mode": ["day", "night"], "fan": ["a", "b"]}}
    episodes = of_columns(mode=["night", "day"], fan=["b", "a"], u=[2.5, 3.5], options=options)
    assert episodes[0].obs.tolist() == [[0, 0, 1], [1, 1, 0]]
    assert {name: part.tolist() for name, part in episodes[0].actions.items()} == {"u": [[2.5]], "fan": [1]}
    assert episodes.spec.action_space == Dict(u=Box(2.5, 3.5, (1,)), fan=Discrete(2))


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (["heat", "idle"], {}, "row 0, column 'u': 'heat' is not a finite number; .* choices="),
        (["heat", "Idle"], {"choices": {"u": ["heat", "idle"]}}, "row 1, column 'u': 'Idle' is not one of"),
        ([50, 120], {"bounds": {"u": (0, 100)}}, r"row 1, column 'u': 120 is outside the bounds \(0, 100\)"),
        ([0, 1], {"bounds": {"v": (0, 1)}}, "unknown continuous action column 'v'"),
        ([0, 1], {"obs": ["x", "u"]}, "'u' is in obs and actions"),
    ],
)
def test_actions_that_do_not_fit_are_refused(column, options, message):
    with pytest.raises(ValueError, match=message):
        of_columns(u=column, options=options)


def test_the_command_learns_from_a_csv_file_in_its_units(tmp_path, capsys):
    rows = (f"{minute};{18 + minute % 2},5;{'80' if minute % 2 == 0 else '30'}" for minute in range(40))
    (path := tmp_path / "log.csv").write_text(lines("minute;temp;valve", *rows))
    line = f"train-offline bc {path} --steps 400 --hidden 16 --learning-rate 0.01 --out {tmp_path / 'run'}"
    assert "'minute;temp;valve'; if this is a table, name its columns" in command(capsys, line)[2]
    assert command(capsys, f"{line} --obs temp --actions valve --time minute --bounds valve=0,100")[0] == 0
    policy = jaxrl.load(tmp_path / "run").policy
    np.testing.assert_allclose([policy(np.float32([temp])) for temp in (18.5, 19.5)], [[80], [30]], atol=3)
