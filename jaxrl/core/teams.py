"""Teams: environments whose observations, actions and rewards are dicts with an entry for each member."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from gymnasium import Space
from gymnasium.spaces import Dict

from jaxrl.core.rollout import Rollout
from jaxrl.core.spaces import Spec

# A member that may leave before its team observes a Dict with this key, which is one of the numbers below.
STATUS = "member_status"
ACTIVE, TERMINATED, TRUNCATED = range(3)


def members(action_space: Space) -> list[str]:
    """Their names, sorted as a pytree's keys are."""
    return sorted(action_space.spaces) if isinstance(action_space, Dict) else []


def is_one(spec: Spec) -> bool:
    """Whether the observations and the actions are `Dict`s with the same keys."""
    return [] != members(spec.action_space) == members(spec.observation_space)


def member_specs(spec: Spec) -> dict[str, Spec]:
    """Each member's own spaces."""
    seen: Any = spec.observation_space
    taken: Any = spec.action_space
    if not is_one(spec):
        raise ValueError(f"a team observes a Dict with the keys of its actions, {members(taken)}, but not {seen}.")
    return {name: Spec(observation_space=seen[name], action_space=taken[name]) for name in members(taken)}


def may_leave(member: Spec) -> bool:
    """Whether a member observes a "member_status": 0 while it acts, then 1 if it was terminated or 2 if truncated."""
    return isinstance(member.observation_space, Dict) and STATUS in member.observation_space.spaces


def member_rollout(member: Spec, name: str, rollout: Rollout) -> Rollout:
    """One member's observations, actions, rewards and flags. Its steps after it has left are padding steps.

    Where it is truncated, `next_obs` shows it as active, since values are learned for no other status.
    """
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


def checked_rewards(action_space: Space, rewards: Mapping[str, Any]) -> dict[str, Any]:
    """One reward for each member, in the order of `members`."""
    if not rewards or sorted(rewards, key=str) != sorted(names := members(action_space), key=str):
        raise ValueError(
            f"reward has the keys {list(rewards)}, but the actions are {action_space}; give one number, or one for "
            "each key of a Dict of actions."
        )
    return {name: rewards[name] for name in names}


def total(reward: Any) -> Any:
    """A team's reward is the sum of its members'. Any other passes."""
    return sum(reward.values()) if isinstance(reward, dict) else reward
