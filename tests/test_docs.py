"""The Python examples of each page run, in order and in one namespace."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if "```python" in page.read_text("utf-8")])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert examples
    exec(compile("\n".join(examples), name, "exec"), {"__name__": __name__})


def test_links_between_pages_lead_to_a_heading():
    links = [
        (page, link) for page in PAGES.values() for link in re.findall(r"\]\((\S+\.md\S*?)\)", page.read_text("utf-8"))
    ]
    assert links
    for page, link in links:
        file, _, anchor = link.partition("#")
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text("utf-8"), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings)], link
