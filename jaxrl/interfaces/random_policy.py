"""The policy that needs no agent."""

import jax
import jax.numpy as jnp

from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, Key, PyTree
from jaxrl.interfaces.protocols import Decision
from jaxrl.spaces import Spec, actions, masks


class RandomPolicy(Record):
    """Uniformly random actions, among those that are allowed. It passes any memory on."""

    spec: Spec = static()

    def init_memory(self, key: Key, num_envs: int) -> None:
        return None

    def act(
        self, key: Key, memory: PyTree, obs: PyTree, *, first: Array | None = None, last_reward: Array | None = None
    ) -> Decision:
        space, batch_size = self.spec.action_space, jnp.shape(jax.tree.leaves(obs)[0])[0]
        drawn = actions.uniform(key, space, batch_size, masks.allowed(self.spec, obs))
        return Decision(action=actions.to_env(space, drawn), memory=memory)
