"""What an update reports, and what a user's loss term is given."""

from collections.abc import Callable
from typing import TypeAlias

from jaxrl.core.record import Record, static
from jaxrl.core.types import Array, Metrics, PyTree, Scalar


class PartOutput(Record):
    """What a step of the actor or of the critics reports: its own metrics, those of `extra_loss`, and priorities."""

    metrics: Metrics
    extra: Metrics
    priorities: Array | None = None


class UpdateOutput(Record):
    """What `update` reports.

    Attributes:
        metrics: One number each.
        priorities: [B] absolute TD errors, for `update_priorities`; `None` for on-policy agents.
    """

    metrics: Metrics
    priorities: Array | None = None

    @staticmethod
    def join(metrics: Metrics | None = None, **parts: PartOutput) -> "UpdateOutput":
        """Of a `critic`'s step and any other part's, with further metrics."""
        own = {name: value for part in parts.values() for name, value in part.metrics.items()} | (metrics or {})
        merged = merge_metrics(own, **{name: part.extra for name, part in parts.items()})
        return UpdateOutput(metrics=merged, priorities=parts["critic"].priorities)


class LossContext(Record):
    """What `extra_loss` is given, once for each part of the agent.

    Attributes:
        part: "actor" or "critic".
        params: That part's weights, which the gradient is taken for.
        batch: The batch as the networks see it: normalised, and with actions in network units.
        outputs: That part's outputs on the batch, by name. "features" are what its head is given, in evaluation mode.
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
