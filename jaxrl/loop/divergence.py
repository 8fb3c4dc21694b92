"""Finding the first number of a run that is not finite, without leaving the compiled program."""

from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np

from jaxrl.arrays import concatenate, select
from jaxrl.core.counter import Counter
from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array
from jaxrl.interfaces import invalid_values, value_checks
from jaxrl.loop import goal_checks
from jaxrl.spaces import Spec, masks

_NAME_BYTES = 128
DRIFTED = "the devices' learner"  # What a quantity begins with if it differs between devices.


class TrainingError(RuntimeError):
    """A quantity became NaN or infinite, a category was outside its space, a mask allowed nothing, the
    devices' learners drifted apart, or hindsight's JAX functions did not reproduce a step.

    Attributes:
        quantity: Which one did so first, such as "reward" or "critic_loss".
        step: At which environment step, counted over all environments.
    """

    quantity: str
    step: int

    def __init__(self, quantity: str, step: int) -> None:
        super().__init__(quantity, step)
        self.quantity, self.step = quantity, step

    def __str__(self) -> str:
        if self.quantity.startswith(DRIFTED):
            advice = "take gradient steps with agents.TrainState, and pass other statistics through parallel.mean"
            return f"{self.quantity} differs from device to device at step {self.step}; {advice}."
        if self.quantity in goal_checks.PROBLEMS:
            return f"hindsight cannot relabel this task: at step {self.step}, {goal_checks.PROBLEMS[self.quantity]}"
        if self.quantity.startswith(value_checks.INFO):
            advice = "the agent needs a number there at every step, so check the key's name and the environment"
            return f"{self.quantity} is missing or not finite at step {self.step}; {advice}."
        if self.quantity == "label_loss":
            return f"by step {self.step}, the expert gave an action that is masked, outside the space, or not finite."
        from_env = self.quantity.startswith(value_checks.FROM_A_STEP)
        advice = "check the environment" if from_env else "try a lower learning_rate, or set max_grad_norm"
        if self.quantity == masks.KEY:
            advice = invalid_values.EMPTY_MASK_ADVICE
        return f"{invalid_values.complaint(self.quantity)} at step {self.step}; {advice}."


class Fault(Record):
    """The first non-finite quantity. Its name is held as bytes, so that the state's form does not depend on it."""

    name: Array
    step: Counter

    @classmethod
    def none(cls) -> Self:
        return cls(name=jnp.zeros(_NAME_BYTES, jnp.uint8), step=Counter.of(0))

    @property
    def found(self) -> Array:
        return self.name[..., 0] != 0

    def note(self, names: Sequence[str], which: Array | int, step: Counter, *, found: Array) -> Self:
        """Record `names[which]` if `found`, unless there is an earlier fault."""
        table = np.array([name.encode() for name in names], f"S{_NAME_BYTES}").view(np.uint8).reshape(len(names), -1)
        return select(found & ~self.found, self.replace(name=jnp.asarray(table)[which], step=step), self)

    def error(self) -> TrainingError | None:
        name = np.asarray(self.name).tobytes().rstrip(b"\0")
        return TrainingError(name.decode(errors="ignore"), self.step.exact()) if name else None

    def raise_if_found(self) -> None:
        if error := self.error():
            raise error


def watched(spec: Spec, rollout: Rollout) -> value_checks.Flags:
    """`[T, B]` flags, in the order in which a step produces the quantities."""
    return [
        *value_checks.of_observations(spec, rollout.obs, 2, acted_on=True),
        *value_checks.of_numbers("action", rollout.actions, 2),
        *value_checks.of_observations(spec, rollout.next_obs, 2, acted_on=False),
        *value_checks.of_numbers("reward", rollout.rewards, 2),
        *sorted((rollout._bad_flags or {}).items()),
    ]


def first_in(spec: Spec, rollout: Rollout) -> Array:
    """Where the first bad value is: time * len(watched) + its place there. With none, time is the length."""
    bad = concatenate([flags[:, None] for _, flags in watched(spec, rollout)], axis=1)
    if rollout.valid is not None:
        bad &= rollout.valid[:, None]
    positions = jnp.arange(bad.shape[0] * bad.shape[1], dtype=jnp.int32).reshape(len(bad), -1, 1)
    return jnp.where(bad, positions, positions.size).min()
