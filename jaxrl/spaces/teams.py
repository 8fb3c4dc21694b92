"""Teams: environments whose observations, actions and rewards have an entry for each member.

The spaces are `Dict`s, whose keys name the members, or `Tuple`s, whose members go by their index.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from jaxrl.core.plain_arrays import is_array
from jaxrl.core.plain_types import PyTree

if TYPE_CHECKING:  # Workers import this module without JAX.
    from jaxrl.core.rollout import Rollout
    from jaxrl.spaces.trees import Spec

Name: TypeAlias = str | int
T = TypeVar("T")

# A member that may leave before its team observes a Dict with this key, which is one of the numbers below.
STATUS = "member_status"
ACTIVE, TERMINATED, TRUNCATED = range(3)


def members(space: Space) -> list[Name]:
    """Their names, in the order of a pytree's leaves."""
    return sorted(by_member(space.spaces)) if isinstance(space, Dict | Tuple) else []


def by_member(values: Mapping[Any, T] | Sequence[T]) -> dict[Name, T]:
    """A team's dict, tuple or space as a dict."""
    return dict(values.items() if isinstance(values, Mapping) else enumerate(values))


def join_members(space: Space, values: Mapping[Name, T]) -> PyTree:
    """The members' values as one value of the team's space: the inverse of `by_member`."""
    if isinstance(space, Dict):
        return {name: values[name] for name in space.spaces}
    return tuple(values[index] for index in members(space))


def is_one(spec: "Spec") -> bool:
    """Whether the observations and the actions are `Dict`s with the same keys, or `Tuple`s of the same length."""
    is_alike = isinstance(spec.action_space, Dict) == isinstance(spec.observation_space, Dict)
    return is_alike and [] != members(spec.action_space) == members(spec.observation_space)


def member_specs(spec: "Spec") -> "dict[Name, Spec]":
    """Each member's own spaces, by its key in a `Dict` or its index in a `Tuple`."""
    from jaxrl.spaces.trees import Spec

    seen: Any = spec.observation_space
    taken: Any = spec.action_space
    if not is_one(spec):
        kind = "Tuple" if isinstance(taken, Tuple) else "Dict"
        raise ValueError(f"a team observes a {kind} with the keys of its actions, {members(taken)}, but not {seen}.")
    return {name: Spec(observation_space=seen[name], action_space=taken[name]) for name in members(taken)}


def may_leave(member: "Spec") -> bool:
    """Whether a member observes a "member_status": 0 while it acts, then 1 if it was terminated or 2 if truncated."""
    return isinstance(member.observation_space, Dict) and STATUS in member.observation_space.spaces


def member_rollout(member: "Spec", name: Name, rollout: "Rollout") -> "Rollout":
    """One member's observations, actions, rewards and flags. Its steps after it has left are padding steps.

    Where it is truncated, `next_obs` shows it as active, since values are learned for no other status.
    """
    import jax.numpy as jnp

    own = rollout.replace(
        obs=rollout.obs[name],
        actions=rollout.actions[name],
        rewards=rollout.rewards if rollout.member_rewards is None else rollout.member_rewards[name],
        next_obs=rollout.next_obs[name],
        member_rewards=None,
    )
    if not may_leave(member):
        return own
    is_active, after = own.obs[STATUS] == ACTIVE, own.next_obs[STATUS]
    return own.replace(
        next_obs=own.next_obs | {STATUS: jnp.where(is_active & (after == TRUNCATED), ACTIVE, after)},
        terminated=(after == TERMINATED) | (own.terminated & (after == ACTIVE)),
        truncated=(after == TRUNCATED) | (own.truncated & (after == ACTIVE)),
        valid=is_active if own.valid is None else is_active & own.valid,
    )


def is_per_member(action_space: Space, value: object) -> bool:
    """Whether a step's reward or flag is a dict, or for `Tuple` actions a sequence of their length."""
    if isinstance(value, Mapping):
        return True
    is_sequence = isinstance(value, tuple | list) or (is_array(value) and value.ndim > 0)
    return is_sequence and isinstance(action_space, Tuple) and len(value) == len(action_space)  # type: ignore[arg-type]


def check_rewards(action_space: Space, rewards: Mapping[Any, T] | Sequence[T]) -> dict[Name, T]:
    """One reward for each member, in the order of `members`."""
    given = by_member(rewards)
    if not given or sorted(given, key=str) != sorted(names := members(action_space), key=str):
        raise ValueError(
            f"reward has the keys {list(given)}, but the actions are {action_space}; give one number, or one for "
            "each part of a Dict or a Tuple of actions."
        )
    return {name: given[name] for name in names}


def total(reward: Any) -> Any:
    """A team's reward is the sum of its members'. Any other passes."""
    return sum(reward.values()) if isinstance(reward, dict) else reward
