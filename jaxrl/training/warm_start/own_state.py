"""What an agent keeps beside its learner and its replay, such as a world model."""

from collections import defaultdict
from typing import TypeAlias

import jax
import numpy as np

from jaxrl.interfaces.protocols import HasPolicy
from jaxrl.loop import state_shapes
from jaxrl.spaces import Spec
from jaxrl.storage import array_names
from jaxrl.training.warm_start.source import REPLAY, Source

# By the index among the leaves of the agent's state, each array's stored name and shape.
Part: TypeAlias = dict[int, tuple[str, jax.ShapeDtypeStruct]]


def parts_of(agent: HasPolicy, spec: Spec) -> dict[str, Part]:
    """By the name of the state's field. Random keys and the count of resets begin anew, as the learner's do."""
    state, found = state_shapes.state(agent, spec).agent, defaultdict[str, Part](dict)
    for index, (name, leaf) in enumerate(zip(array_names.names_of(state), jax.tree.leaves(state), strict=True)):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if not is_key and not f"{name}/".startswith(("learner/", "reset_phase/", *REPLAY)):
            found[name.partition("/")[0]][index] = name, leaf
    return dict(found)


def taken(source: Source, part: Part) -> dict[int, np.ndarray]:
    """The whole part, if the source has one of the same shapes; otherwise nothing."""
    if not all(name in source.state and source.state[name].shape == leaf.shape for name, leaf in part.values()):
        return {}
    return {index: np.asarray(source.state[name]).astype(leaf.dtype) for index, (name, leaf) in part.items()}
