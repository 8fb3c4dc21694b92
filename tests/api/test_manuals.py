"""A program that follows a release's manual keeps working. manuals/ has each release's examples; never edit them."""

from pathlib import Path

import pytest

from tests.test_docs import PAGES, examples_in, run_examples

RELEASED = sorted(Path(__file__).with_name("manuals").glob("*/*.md"))


@pytest.mark.xdist_group("docs")
def test_the_examples_of_each_release_run(tmp_path, monkeypatch):
    assert len(RELEASED) > 20
    for page in RELEASED:
        today = examples_in(PAGES[page.name]) if page.name in PAGES else []  # These have their own test.
        if not set(examples_in(page)) <= set(today):
            (folder := tmp_path / page.parent.name / page.stem).mkdir(parents=True)
            monkeypatch.chdir(folder)
            run_examples(page)
