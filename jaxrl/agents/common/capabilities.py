"""The one place that asks an agent what it can do."""

import dataclasses
from collections.abc import Callable
from typing import cast

from gymnasium import Space

from jaxrl.core.types import PyTree
from jaxrl.interfaces.protocols import HasReplay, MetaAgent, TrainsOffline, Updatable
from jaxrl.replay import Hindsight


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The agent under each protocol that it follows, or `None`; and its optional members, or what stands for them."""

    is_online: bool
    meta: MetaAgent | None
    replay: HasReplay | None
    updatable: Updatable | None
    offline: TrainsOffline | None
    per_device: Callable[[int], PyTree] | None
    end_episodes: Callable[[PyTree], PyTree] | None
    for_validation: Callable[[], PyTree]
    supports: Callable[[Space], bool]
    maximizes_reward: bool
    rollouts: int
    updates: int
    warmup_steps: int
    buffer_size: int | None
    window: int
    hindsight: Hindsight | None
    recorded_share: float | None
    allows_policy_lag: bool
    default_policy_lag: int
    critic_only: tuple[str, ...]


def capabilities(agent: object) -> Capabilities:
    """A protocol is known by one member, since the others are optional."""

    def has(*members: str) -> bool:
        return not isinstance(agent, type) and all(hasattr(agent, member) for member in members)

    return Capabilities(
        is_online=has("learn") or has("iterate"),
        meta=cast(MetaAgent, agent) if has("iterate") else None,
        replay=cast(HasReplay, agent) if has("store") else None,
        updatable=cast(Updatable, agent) if has("init_learner") else None,
        offline=cast(TrainsOffline, agent) if has("make_batch", "batch_size") else None,
        per_device=getattr(agent, "per_device", None),
        end_episodes=getattr(agent, "end_episodes", None),
        for_validation=getattr(agent, "for_validation", lambda: agent),
        supports=getattr(agent, "supports", lambda space: True),
        maximizes_reward=getattr(agent, "maximizes_reward", True),
        rollouts=getattr(agent, "rollouts", 1),
        updates=getattr(agent, "updates", 1),
        warmup_steps=getattr(agent, "warmup_steps", 0),
        buffer_size=getattr(agent, "buffer_size", None),
        window=getattr(agent, "sequence_length", 0) + getattr(agent, "burn_in", 0) if has("store") else 0,
        hindsight=getattr(agent, "hindsight", None),
        recorded_share=getattr(agent, "recorded_share", None) if has("store_recorded") else None,
        allows_policy_lag=getattr(agent, "allows_policy_lag", False),
        default_policy_lag=getattr(agent, "default_policy_lag", 0),
        critic_only=getattr(agent, "critic_only", ()),
    )
