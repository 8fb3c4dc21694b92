"""Runs from before `normalize_observations` covered integer boxes go on without that.

A newer run that it affects has "normalizes_integers" in its record.
"""

from collections.abc import Mapping
from typing import TypeVar

from gymnasium import Space

from jaxrl.agents.common.base import BaseAgent
from jaxrl.agents.common.learner import Normalizing
from jaxrl.core import spaces
from jaxrl.core.types import PyTree
from jaxrl.networks.encoders import holds_amounts
from jaxrl.storage.space_json import read_space

AgentT = TypeVar("AgentT")

_KEY = "normalizes_integers"


def record(agent: object, space: Space) -> dict[str, bool]:
    return {_KEY: True} if _setting(agent) is True and _has_amounts(space) else {}


def as_given(agent: AgentT) -> AgentT:
    return _with(agent, True) if _setting(agent) is Normalizing.FLOATS_ONLY else agent


def as_trained(agent: AgentT, saved: Mapping[str, PyTree]) -> AgentT:
    """The agent, standardising what it did in the run with these settings."""
    if not _setting(agent) or saved.get("normalize_observations") is False:  # The source of an `init=` may differ.
        return agent
    is_older = _KEY not in saved["record"] and _has_amounts(read_space(saved["record"]["observation_space"]))
    return _with(agent, Normalizing.FLOATS_ONLY) if is_older else as_given(agent)


def _setting(agent: object) -> object:
    has_it = isinstance(agent, BaseAgent) and "normalize_observations" in vars(agent)
    return has_it and vars(agent)["normalize_observations"]


def _has_amounts(space: Space) -> bool:
    return any(holds_amounts(part) for _, part in spaces.innermost(space)[0])


def _with(agent: PyTree, setting: object) -> PyTree:
    return agent.replace(normalize_observations=setting)
