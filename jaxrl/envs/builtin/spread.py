"""Cooperative navigation: a team must cover its landmarks without bumping into each other."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from jaxrl.core import modes, validate
from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, Key, Scalar
from jaxrl.envs.builtin.geometry import symmetric_box
from jaxrl.interfaces.protocols import Step

_DT, _FORCE, _DAMPING = 0.1, 5.0, 0.25
_PUSHES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]], np.float32)


class Spread(Record):
    """`members` discs and as many landmarks start anywhere in the square from -1 to 1 (after Lowe et al., 2017).

    Each disc, "agent_0" and so on, observes its velocity, its position, and where the landmarks and the other discs are
    from there; its own landmark comes first. Each earns minus the mean distance from a landmark to the disc nearest
    it, less `collision_cost` for each disc that it overlaps. Discs pass through each other.

    Attributes:
        discrete: The actions are stay, left, right, down and up; otherwise they are a push along each axis.
    """

    members: int = static(default=3)
    discrete: bool = static(default=False)
    radius: Scalar = 0.05
    collision_cost: Scalar = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "members", validate.size("members", self.members))

    @property
    def observation_space(self) -> Dict:
        return Dict({name: Box(-np.inf, np.inf, (4 * self.members + 2,)) for name in self._names()})

    @property
    def action_space(self) -> Dict:
        return Dict({name: Discrete(5) if self.discrete else symmetric_box(1.0, 1.0) for name in self._names()})

    def reset(self, key: Key) -> tuple[Array, dict[str, Array]]:
        """The state is the velocities, the positions and the landmarks, `[3, members, 2]`."""
        state = jax.random.uniform(key, (3, self.members, 2), minval=-1.0, maxval=1.0).at[0].set(0.0)
        return state, self._observe(state)

    @modes.numpy_promotion()
    def step(self, key: Key, state: Array, action: dict[str, Array]) -> tuple[Array, Step]:
        velocities, positions, landmarks = state
        chosen = jnp.stack([action[name] for name in self._names()])
        pushes = jnp.asarray(_PUSHES)[chosen] if self.discrete else jnp.clip(chosen, -1.0, 1.0)
        velocities = (1 - _DAMPING) * velocities + _DT * _FORCE * pushes
        positions += _DT * velocities
        state = jnp.stack([velocities, positions, landmarks])

        uncovered = jnp.linalg.norm(landmarks[:, None] - positions, axis=-1).min(1).mean()
        overlap = jnp.linalg.norm(positions[:, None] - positions, axis=-1) < 2 * self.radius
        rewards = -uncovered - self.collision_cost * (overlap & ~np.eye(self.members, dtype=bool)).sum(1)
        return state, Step(obs=self._observe(state), reward=dict(zip(self._names(), rewards, strict=True)))

    @modes.numpy_promotion()
    def _observe(self, state: Array) -> dict[str, Array]:
        def of(index: int) -> Array:
            velocities, positions, landmarks = jnp.roll(state, -index, axis=1)
            around = jnp.concatenate([landmarks, positions[1:]]) - positions[0]
            return jnp.concatenate([velocities[0], positions[0], around.ravel()])

        return {name: of(index) for index, name in enumerate(self._names())}

    def _names(self) -> list[str]:
        return [f"agent_{index}" for index in range(self.members)]
