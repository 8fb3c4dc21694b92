"""A buffer of n-step transitions."""

import jax
import jax.numpy as jnp

from jaxrl import returns
from jaxrl.core import modes, validate
from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, PyTree, Scalar
from jaxrl.replay import storage
from jaxrl.replay.base import BufferState
from jaxrl.replay.rows import OPTIONAL
from jaxrl.replay.steps import StepBuffer


class Transitions(Record):
    """A batch for an off-policy update. Every leaf is [B, ...].

    Attributes:
        obs: Where each transition starts.
        actions: In the environment's units.
        rewards: The discounted sum over the transition's steps.
        discounts: gamma**steps, or 0 after termination.
        next_obs: Where each transition ends.
        weights: Of each example in the loss; `None` for all 1.
        memory: What was stored of the first step's. So are `extras` and `info`.
        member_rewards: A team's `rewards`, by member.
    """

    obs: PyTree
    actions: PyTree
    rewards: Array
    discounts: Array
    next_obs: PyTree
    weights: Array | None = None
    memory: PyTree = None
    extras: PyTree = None
    info: PyTree = None
    member_rewards: dict[str | int, Array] | None = None


class TransitionBuffer(StepBuffer):
    """Takes in rollouts, and gives out `Transitions` of up to `n_step` steps.

    A transition stops early at the end of its episode and at the newest step, with the discount to match.

    Attributes:
        capacity: Rows over all environments, rounded up to a multiple of their number. Each step takes one row, and
            each episode one more; with stacks of k frames, k more.
    """

    n_step: int = static(default=1)
    gamma: Scalar = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "n_step", validate.count("n_step", self.n_step))
        object.__setattr__(self, "gamma", validate.number("gamma", self.gamma, low=0.0, high=1.0))

    def _items(self, ages: Array, ended: Array) -> tuple[Array, dict[str, Array]]:
        return jnp.ones(ages.shape, bool), {}

    def _locate(self, state: BufferState, slots: Array) -> tuple[Array, Array]:
        """The lanes and the positions of these items' steps."""
        return slots // state.ring.length, storage.read(state.storage.index["last"], slots)

    @modes.numpy_promotion()
    def _window(self, state: BufferState, slots: Array, ahead: Array) -> tuple[dict[str, PyTree], Array]:
        """The steps that lie `[N, 1]` ahead of these items, and whether each is its episode's last that is stored."""
        rows, ring, (lane, position) = state.storage.rows, state.ring, self._locate(state, slots)
        window = storage.read(rows.steps, rows.at(lane, position + ahead))
        newest = ring.offsets(slots) + ahead + 1 >= ring.sizes[lane]
        return window, window["terminated"] | window["truncated"] | newest

    @modes.numpy_promotion()
    def _read(self, state: BufferState, slots: Array, weights: Array) -> Transitions:
        rows, (lane, position) = state.storage.rows, self._locate(state, slots)
        window, last = self._window(state, slots, jnp.arange(self.n_step, dtype=jnp.int32)[:, None])

        def over_window(rewards: Array) -> returns.NStep:
            return returns.sum_window(rewards, window["terminated"], last, self.gamma)

        summed, step = over_window(window["rewards"]), storage.read(rows.steps, rows.at(lane, position))
        step["member_rewards"] = jax.tree.map(lambda own: over_window(own).rewards, window["member_rewards"])
        return Transitions(
            obs=rows.observations(lane, position),
            rewards=summed.rewards,
            discounts=summed.discounts,
            next_obs=rows.observations(lane, position + summed.steps),
            weights=weights,
            **{name: step[name] for name in ("actions", *OPTIONAL)},
        )
