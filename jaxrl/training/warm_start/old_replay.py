"""A source's replay, from its stored arrays."""

import jax

from jaxrl.agents.common.off_policy import OffPolicyAgent
from jaxrl.core.types import PyTree
from jaxrl.loop import state_shapes
from jaxrl.replay.copying import StepsToCopy
from jaxrl.replay.ring import Ring
from jaxrl.spaces import Spec
from jaxrl.storage import array_names
from jaxrl.training.warm_start.source import Source, under


def steps_to_copy(source: Source, agent: object, spec: Spec) -> StepsToCopy:
    if not isinstance(agent, OffPolicyAgent):
        raise TypeError(f"init's replay is for off-policy agents, and {type(agent).__name__} is none.")
    if "rows/cursors" not in source.replay:
        raise ValueError(f"init ({source.name}) has no replay; pass an off-policy run's result or folder.")
    arrays = {name: array for name, array in source.replay.items() if name.startswith(("rows/", "ring/", "index/"))}
    if arrays["rows/cursors"].ndim > 1:  # Each device had lanes of its own.
        arrays = {name: array.reshape(-1, *array.shape[2:]) for name, array in jax.device_get(arrays).items()}

    like = state_shapes.state(agent, spec).agent.replay.storage.rows
    lanes, count = len(arrays["rows/cursors"]), len(arrays["rows/steps/rewards"])

    def resized(tree: PyTree, size: int) -> PyTree:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype), tree)

    shapes = like.replace(
        obs=resized(like.obs, count),
        steps=resized(like.steps, count),
        cursors=resized(like.cursors, lanes),
        ages=resized(like.ages, lanes),
        length=count // lanes - like.stacks.depth,
    )
    rows, index = array_names.unflatten(shapes, under("rows/", arrays), "init's replay"), under("index/", arrays)
    ring = Ring(oldest=arrays["ring/oldest"], sizes=arrays["ring/sizes"], length=len(index["last"]) // lanes)
    return StepsToCopy.of(rows, ring, index, agent.make_buffer(), spec.num_envs)
