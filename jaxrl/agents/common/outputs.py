"""What an update reports, and what a user's loss term is given."""

from collections.abc import Callable
from typing import TypeAlias

from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, Metrics, PyTree, Scalar


class UpdateOutput(Record):
    """What `update` reports.

    Attributes:
        metrics: One number each.
        priorities: [B] absolute TD errors, for `update_priorities`; `None` for on-policy agents.
    """

    metrics: Metrics
    priorities: Array | None = None


class LossContext(Record):
    """What `extra_loss` is given, once for each part of the agent.

    Attributes:
        part: "actor" or "critic".
        params: That part's weights, which the gradient is taken for.
        batch: The batch as the networks see it: normalised, and with actions in network units.
        outputs: That part's outputs on the batch, by name.
    """

    part: str = static()
    params: PyTree
    batch: PyTree
    outputs: dict[str, PyTree]


ExtraLoss: TypeAlias = Callable[[LossContext], tuple[Scalar, Metrics]]


def merge_metrics(own: Metrics, **parts: Metrics) -> Metrics:
    """An agent's metrics and those of `extra_loss`, by part. A name that two parts report gets the part in front."""
    merged = dict(own)
    for part, metrics in parts.items():
        for name, value in metrics.items():
            label = f"{part}_{name}" if sum(name in others for others in parts.values()) > 1 else name
            if label in merged:
                raise ValueError(f"extra_loss reports {label!r}, which is one of the agent's own metrics; rename it.")
            merged[label] = value
    return merged
