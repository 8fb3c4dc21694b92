"""The Python examples of each page run, in order and in one namespace, and then its commands."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import jaxrl
from jaxrl import cli
from tests.agents.own_agents import own_registry
from tests.api import surface
from tests.write_docs import regenerated

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
SLOW = ("comparing.md", "deployment.md", "fine-tuning.md", "sweeps.md", "tutorial.md")
GUIDE = PAGES["guide.md"]  # It has a test of its own, in tests/deploy, which saves its first `py` block as a file.


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def examples_in(page):
    return blocks_in(page, "python")


def commands_in(page):
    lines = "".join(blocks_in(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jaxrl ")]


def run_examples(page):
    with own_registry():
        exec(compile("\n".join(examples_in(page)), page.name, "exec"), {"__name__": __name__})


class TrainingBegan(Exception):
    pass


def run_commands(page, monkeypatch):
    """One that trains ends once it has read its flags and files, and made its agent and environment."""

    def stop(*_, **__):
        raise TrainingBegan

    for name in ("train", "train_offline", "sweep", "tune"):
        monkeypatch.setattr(jaxrl.training, name, stop)
    monkeypatch.setattr("jaxrl.cli.compare_command.run_comparison", stop)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("battery.py").write_text(blocks_in(GUIDE, "py")[0], "utf-8")
    Path("run.toml").write_text("".join(blocks_in(page, "toml")), "utf-8")
    for arguments in commands_in(page):
        if arguments[0] in ("train", "train-offline", "sweep", "tune", "compare"):
            with pytest.raises(TrainingBegan):
                cli.main(arguments)
        else:
            assert cli.main(arguments) == 0, arguments


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW))
        for name, page in PAGES.items()
        if page != GUIDE and (examples_in(page) or commands_in(page))
    ],
)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(PAGES[name])
    run_commands(PAGES[name], monkeypatch)


def test_no_example_is_left_out():
    assert [page for page in PAGES.values() if blocks_in(page, "py")] == [GUIDE]


def test_links_between_pages_lead_to_a_heading():
    links = [
        (page, link) for page in PAGES.values() for link in re.findall(r"\]\((\S+\.md\S*?)\)", page.read_text("utf-8"))
    ]
    assert links
    for page, link in links:
        file, _, anchor = link.partition("#")
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings)], link


def test_the_generated_tables_are_up_to_date():
    pages = {name: text for name, page in PAGES.items() if "<!-- generated:" in (text := page.read_text("utf-8"))}
    assert "agents.md" in pages
    assert [name for name, text in pages.items() if regenerated(text) != text] == [], "python -m tests.write_docs"


def test_every_public_name_that_a_page_mentions_exists():
    known = {f"{module}.{name}" for module, objects in surface.modules() for name in objects}
    known |= {module for module, _ in surface.modules()}
    short = "|".join(name for name in jaxrl.__all__ if f"jaxrl.{name}" in dict(surface.modules()))
    text = "\n".join(
        page.read_text("utf-8") for name, page in PAGES.items() if name not in ("contributing.md", "CHANGELOG.md")
    )
    mentioned = set(re.findall(rf"`(?:jaxrl\.|(?=(?:{short})\.))((?:(?:{short})\.)?\w+)", text))
    assert len(mentioned) > 20
    assert {name for name in mentioned if f"jaxrl.{name}" not in known} == set()
