"""The agents of docs/own-agent.md, from that page's very code."""

import contextlib
import re
from pathlib import Path
from unittest import mock

from jaxrl.agents.common import registry

PAGE = Path(__file__).parents[2] / "docs" / "own-agent.md"
SOFT_Q, _, CURIOUS_PPO = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@contextlib.contextmanager
def own_registry():
    """What is registered within this is forgotten after it."""
    with mock.patch.dict(registry._ENTRIES):
        yield


with own_registry():
    exec(SOFT_Q + CURIOUS_PPO, _defined := {"__name__": __name__})
SoftQ, CuriousPPO = _defined["SoftQ"], _defined["CuriousPPO"]
