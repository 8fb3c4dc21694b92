"""The networks that an agent's settings describe."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.agents.common.hyperparameters import Settings
from jaxrl.core import masks, names, spaces
from jaxrl.core.actions import feature_size
from jaxrl.core.spaces import Spec
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.distributions import Categorical, Product
from jaxrl.networks.cells import CELLS
from jaxrl.networks.model import Model
from jaxrl.networks.recurrent import RecurrentModel
from jaxrl.networks.torsos import MLP


def build(
    agent: Settings, spec: Spec, head: Any, *, part: str, orthogonal: bool = False, withheld: tuple[str, ...] = ()
) -> Model:
    """The agent's torso under `head`, blind to the `withheld` keys of the observations."""
    mlp = MLP(hidden=agent.hidden, activation=agent.activation, orthogonal=orthogonal)
    if withheld:
        for key in withheld:
            names.look_up("critic_only key", key, dict.fromkeys(spaces.dotted_keys(spec.observation_space)))
        seen = spaces.without(spec.observation_space, withheld)
        if not spaces.innermost(seen)[0] or any(masks.is_touched(spec, key) for key in withheld):
            raise ValueError(f"critic_only is {withheld}, but the actor needs some keys, and any {masks.KEY}.")
        spec = Spec(observation_space=seen, action_space=spec.action_space, num_envs=spec.num_envs)
    fields: dict[str, Any] = {"spec": spec, "head": head, "mlp": mlp, "network": agent.network, "withheld": withheld}
    if (memory := getattr(agent, "memory", None)) is None:
        return Model(**fields)
    cell = CELLS[memory](size=agent.memory_size) if isinstance(memory, str) else memory
    previous_size = agent.feed_action * feature_size(spec.action_space) + agent.feed_reward
    return RecurrentModel(**fields, cell=cell, part=part, previous_size=previous_size)


def masked(spec: Spec, obs: PyTree, output: Any) -> Any:
    """A distribution, or Q-values, with the actions that the observations' masks forbid ruled out."""
    if not masks.present(spec):
        return output

    def restrict(part: Any, flags: Any) -> Any:
        if flags is None:
            return part
        if isinstance(part, Product):
            return Product(parts=restrict(part.parts, flags))
        if isinstance(part, dict):
            return {key: restrict(part[key], flags[key]) for key in part}
        if isinstance(part, tuple):
            return tuple(map(restrict, part, flags))
        return part.replace(mask=flags) if isinstance(part, Categorical) else jnp.where(flags, part, -jnp.inf)

    return restrict(output, masks.allowed(spec, obs))


def init_critics(key: Key, model: Model, count: int, *, action_size: int | None) -> tuple[PyTree, ...]:
    """Weights for `count` independent critics."""
    return tuple(model.init_params(key, action_size=action_size) for key in jax.random.split(key, count))


def run_critics(model: Model, critics: tuple[PyTree, ...], inputs: PyTree, actions: Array | None = None) -> Array:
    """Every critic's output, [N, B, ...]. They are written out, which is faster on a CPU than `vmap`."""
    return jnp.stack([model.run(params, inputs, actions, member=i) for i, params in enumerate(critics)])
