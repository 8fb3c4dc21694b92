"""Runs from before `networks.CNN` and `networks.MLP` scaled byte observations go on without that.

A newer run with a network of the user's has "scales_bytes" in its record.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from jaxrl.agents.common.capabilities import capabilities
from jaxrl.core import spaces
from jaxrl.core.record import Record
from jaxrl.networks.pixels import RawBytes, is_bytes
from jaxrl.networks.torsos import Module
from jaxrl.storage.space_json import read_space

AgentT = TypeVar("AgentT")

_KEY = "scales_bytes"


def record(agent: object) -> dict[str, bool]:
    network = capabilities(agent).network
    return {} if network is None or isinstance(network, RawBytes) else {_KEY: True}


def as_given(agent: AgentT) -> AgentT:
    """The agent with the user's own module, by which a folder knows it."""
    network = capabilities(agent).network
    return _with_network(agent, network.network) if isinstance(network, RawBytes) else agent


def as_trained(agent: AgentT, saved: Mapping[str, Any]) -> AgentT:
    """The agent with its network reading bytes as it did in the run with these settings."""
    network = capabilities(agent := as_given(agent)).network
    if network is None or _KEY in saved["record"] or not isinstance(agent, Record):
        return agent
    if saved.get("network", network) is None:  # The source of an `init=`, whose encoder scaled them.
        return agent
    parts, _ = spaces.innermost(read_space(saved["record"]["observation_space"]))
    is_affected = isinstance(network, Module) and any(is_bytes(part) for _, part in parts)
    return _with_network(agent, RawBytes(network)) if is_affected else agent


def _with_network(agent: Any, network: Module) -> Any:
    return agent.replace(network=network)
