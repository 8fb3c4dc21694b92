"""The Python examples of each page run, in order and in one namespace."""

import re
from pathlib import Path

import pytest

import jaxrl
from tests.agents.own_agents import own_registry
from tests.api import surface
from tests.write_docs import regenerated

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_examples(page):
    with own_registry():
        exec(compile("\n".join(examples_in(page)), page.name, "exec"), {"__name__": __name__})


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if "```python" in page.read_text("utf-8")])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert examples_in(PAGES[name])
    run_examples(PAGES[name])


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
