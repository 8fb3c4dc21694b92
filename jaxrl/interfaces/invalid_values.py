"""The error for a bad value of an environment's or a policy's. Workers raise it too, so it needs no JAX."""

import math

from jaxrl.spaces.plain import MASK_KEY

OF_OUTCOME = ("reward", "terminated", "truncated")
EMPTY_MASK_ADVICE = "if the environment then takes any action, give it allow_empty_mask"
OUTSIDE, OLDER_FRAMES = " category", "'s older frames"


def complaint(quantity: str) -> str:
    if quantity == MASK_KEY:
        return f"{MASK_KEY} allowed no action"
    if quantity.endswith(OLDER_FRAMES):
        return f"{quantity}, which a StackedBox must keep, changed"
    return f"{quantity} was outside its space" if quantity.endswith(OUTSIDE) else f"{quantity} became NaN or infinite"


class InvalidValueError(ValueError):
    """An environment or a policy gave a bad value."""

    def __init__(self, quantity: str) -> None:
        super().__init__(quantity)
        self.quantity = quantity

    def __str__(self) -> str:
        if self.quantity in OF_OUTCOME:
            return f"{complaint(self.quantity)}; check the environment."
        advice = f"; {EMPTY_MASK_ADVICE}" if self.quantity == MASK_KEY else ""
        return f"{complaint(self.quantity)}, so the policy cannot act{advice}."


def check_flags(terminated: float, truncated: float) -> None:
    """Refuse a Python environment's NaN, which would pass for true."""
    if not math.isfinite(terminated):
        raise InvalidValueError("terminated")
    if not math.isfinite(truncated):
        raise InvalidValueError("truncated")
