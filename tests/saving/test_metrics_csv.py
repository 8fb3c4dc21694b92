"""metrics.csv, as crashes and spreadsheets leave it."""

import csv
import shutil

import pytest

import jaxrl
from jaxrl.storage import metrics_csv
from tests.helpers import contents
from tests.saving.small_run import RELEASED

CLEAN = "step,episodes,loss\n20,1,0.5\n40,3,1e-05\n60,0,-2.25\n"
ROWS = [
    {"step": 20, "episodes": 1, "loss": 0.5},
    {"step": 40, "episodes": 3, "loss": 0.00001},
    {"step": 60, "episodes": 0, "loss": -2.25},
]
RESAVED = {
    "no line end": CLEAN.rstrip(),
    "newest first": "step,episodes,loss\n60,0,-2.25\n40,3,1e-05\n20,1,0.5\n",
    "sorted by a metric": "step,episodes,loss\n40,3,1e-05\n20,1,0.5\n60,0,-2.25",
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("1e-05", "1.00E-05"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", ", "),
    "tabs": CLEAN.replace(",", "\t"),
    "empty rows and columns": CLEAN.replace("\n", ",,\n") + ",,,,\n\n",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.csv"


@pytest.mark.parametrize("text", RESAVED.values(), ids=RESAVED)
def test_a_resaved_file_keeps_its_rows_through_a_resume_and_a_new_row(path, text):
    for step, kept in ((60, ROWS), (50, ROWS[:2])):
        path.write_bytes(text.encode())
        metrics_csv.cut(path, step)
        assert list(metrics_csv.read(path)) == kept
    path.write_bytes(text.encode())
    metrics_csv.append(path, row := {"step": 80, "episodes": 2, "loss": 7.5})
    assert list(metrics_csv.read(path)) == [*ROWS, row]
    assert list(contents(path.parent)) == [path]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\0" * 200_000, "line 1 .it must name the columns"),
        (CLEAN.encode("utf-16"), "line 1 .it is not UTF-8"),
        (CLEAN.replace("0.5", "good").encode(), "line 2 .loss is 'good'"),
        (CLEAN.replace("3,", "").encode(), "line 3 .it has 2 cells for 3 columns"),
        (CLEAN.replace("episodes", "loss").encode(), "two columns are called 'loss'"),
        (b"step;loss\n1.000;0,5\n", "step is '1.000'.*thousands"),
        (b"step,loss\n60,1\n40,#REF!\n20,1\n", "line 3"),
        (b"step,loss\n60,1\n40,1\n20,#REF!\n", "line 4"),
        (b"step,loss\n20,1\n20,2\n60,1\n", "two different rows for step 20"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named_and_kept(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=rf"metrics\.csv.*{message}"):
        metrics_csv.cut(path, 60)
    assert contents(path.parent) == {path: data}


def test_what_cannot_be_read_after_the_checkpoint_is_kept_in_a_copy(path):
    for name in ("metrics.csv.damaged", "metrics.csv.damaged-2"):
        path.write_text(text := f"{CLEAN}mean of {name},1.3,-0.6")
        with pytest.warns(UserWarning, match=f"line 5.*kept as {name},"):
            metrics_csv.cut(path, 60)
        assert (path.read_text(), path.with_name(name).read_text()) == (CLEAN, text)


def test_rows_that_were_cut_off_are_named(tmp_path):
    path = shutil.copytree(RELEASED / "dqn", tmp_path / "run") / "metrics.csv"
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.warns(UserWarning, match=r"metrics\.csv has lost its last rows, up to step 64"):
        assert jaxrl.load(path.parent).history["step"].tolist() == [32]


def test_names_stay_text(path):
    names = ["=1+1", "-log p", "@a", "'=b", "'c", "two\nlines", "a\rb", 'x,"y";step', "é"]
    rows = [{"step": step} | dict.fromkeys(names, -1.0) for step in (1, 2)]
    for row in rows:
        metrics_csv.append(path, row)
    metrics_csv.cut(path, 2)
    assert list(metrics_csv.read(path)) == rows
    with path.open(newline="", encoding="utf-8") as file:
        assert next(csv.reader(file)) == ["step", "'=1+1", "'-log p", "'@a", "''=b", *names[4:]]
