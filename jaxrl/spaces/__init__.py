"""What an agent needs to know of observation and action spaces."""

import lazy_loader as _lazy_loader

# Names load on first use, so that an environment's worker can import parts of this package without JAX.
__getattr__, __dir__, _ = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [
    "action_size",
    "allowed",
    "batch_shape",
    "box_features",
    "conform",
    "features",
    "from_env",
    "is_bounded_box",
    "join_members",
    "masked",
    "may_leave",
    "member_rollout",
    "member_specs",
    "player_rewards",
    "player_to_move",
    "zeros",
]
