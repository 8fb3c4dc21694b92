"""A team's policy: each member acts on its own observation."""

import jax
from gymnasium.spaces import Tuple

from jaxrl import spaces
from jaxrl.core.record import Record, static
from jaxrl.interfaces.protocols import Decision
from jaxrl.spaces import Spec
from jaxrl.types import Array, Key, PyTree


class TeamPolicy(Record):
    """A team's policy. `members` has the policy of each member, which also runs alone, and `spec` the team's spaces."""

    spec: Spec = static()
    members: dict[str | int, PyTree]

    def init_memory(self, key: Key, num_envs: int) -> dict[str | int, PyTree]:
        return {name: self.members[name].init_memory(own, num_envs) for name, own in self.split_key(key).items()}

    def act(
        self, key: Key, memory: PyTree, obs: PyTree, *, first: Array | None = None, last_reward: Array | None = None
    ) -> Decision:
        self.check_members(obs)
        each = {
            name: self.members[name].act(own, memory and memory[name], obs[name], first=first)
            for name, own in self.split_key(key).items()
        }
        return Decision(
            action=spaces.join_members(
                self.spec.action_space, {name: decision.action for name, decision in each.items()}
            ),
            memory={name: decision.memory for name, decision in each.items()},
        )

    def at_random(self) -> "TeamPolicy":
        return self.replace(members={name: policy.at_random() for name, policy in self.members.items()})

    def __call__(self, obs: PyTree) -> PyTree:
        """Each member's greedy action."""
        self.check_members(obs)
        return spaces.join_members(
            self.spec.action_space, {name: policy(obs[name]) for name, policy in self.members.items()}
        )

    def split_key(self, key: Key) -> dict[str | int, Key]:
        """A key for each member."""
        return dict(zip(sorted(self.members), jax.random.split(key, len(self.members)), strict=True))

    def check_members(self, obs: PyTree) -> None:
        """Refuse observations that are not one for each member."""
        if isinstance(self.spec.observation_space, Tuple):
            form, fits = (
                f"a tuple of {len(self.members)}",
                isinstance(obs, tuple | list) and len(obs) == len(self.members),
            )
        else:
            form = f"a dict with the keys {sorted(self.members)}"
            fits = isinstance(obs, dict) and obs.keys() == self.members.keys()
        if not fits:
            raise ValueError(f"obs must be {form}; to act for one, use members[name].")
