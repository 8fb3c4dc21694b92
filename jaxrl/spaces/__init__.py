"""What an agent needs to know of observation and action spaces."""

from jaxrl.spaces.actions import features, from_env, is_bounded_box
from jaxrl.spaces.games import player_rewards, player_to_move
from jaxrl.spaces.masks import allowed
from jaxrl.spaces.queries import action_size, batch_shape, box_features, masked
from jaxrl.spaces.teams import join_members, may_leave, member_rollout, member_specs
from jaxrl.spaces.trees import (
    HasSpec as HasSpec,
    Spec as Spec,
    StackedBox as StackedBox,
    are_alike as are_alike,
    as_tree as as_tree,
    check_spec as check_spec,
    conform,
    dotted_keys as dotted_keys,
    dropped_keys as dropped_keys,
    dropping as dropping,
    dtype_of as dtype_of,
    from_tree as from_tree,
    in_declared_order as in_declared_order,
    innermost as innermost,
    map_leaves as map_leaves,
    stack_axis as stack_axis,
    stack_depth as stack_depth,
    unpack as unpack,
    without as without,
    zeros,
)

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
