"""The networks that an agent's settings describe."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.agents.settings import Settings
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.networks.model import Model
from jaxrl.networks.torsos import MLP


def build(agent: Settings, spec: Spec, head: Any, *, orthogonal: bool = False) -> Model:
    """The agent's torso under `head`."""
    mlp = MLP(hidden=agent.hidden, activation=agent.activation, orthogonal=orthogonal)
    return Model(spec=spec, head=head, mlp=mlp, network=agent.network)


def init_critics(key: Key, model: Model, count: int, *, action_size: int | None) -> tuple[PyTree, ...]:
    """Weights for `count` independent critics."""
    return tuple(model.init_params(key, action_size=action_size) for key in jax.random.split(key, count))


def run_critics(model: Model, critics: tuple[PyTree, ...], obs: PyTree, actions: Array | None = None) -> Array:
    """Every critic's output, [N, B, ...]. They are written out, which is faster on a CPU than `vmap`."""
    return jnp.stack([model.run(params, obs, actions) for params in critics])
