"""An agent that no release has stored yet is stored here, as the next release will store it."""

import pytest

import jaxrl
from tests.helpers import assert_identical
from tests.saving.stored_runs import observed
from tests.saving.write_format import NEWER, trained

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", NEWER or ["bc"])
def test_its_run_loads_as_it_was_written(name, tmp_path):
    written = trained(name, tmp_path)
    loaded = jaxrl.load(tmp_path / name, **({"expert": written.agent.expert} if name == "dagger" else {}))
    assert loaded.agent == written.agent
    assert_identical(loaded.state.learner, written.state.learner)
    assert observed(loaded)["behaviour"] == observed(written)["behaviour"]
