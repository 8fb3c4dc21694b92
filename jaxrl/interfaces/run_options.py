"""The options of a run, beside its agent and its environment.

`train`, `train_offline`, `sweep`, `compare` and `tune` take them as keywords. Their flags, their keys in a run's
settings.json and what a resume compares all follow from the declarations here.
"""

# ruff: noqa: RUF009
import dataclasses
import enum
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from jaxrl.accel import precision as precisions
from jaxrl.core import validate

_T = TypeVar("_T")

_ALL = ("train", "train_offline", "sweep", "compare")
_TUNE = ("tune",)
_ONLINE, _SINGLE, _TRAIN = ("train", "sweep", "compare"), ("train", "train_offline"), ("train",)


class Effect(enum.Enum):
    """What another value of an option changes."""

    LEARNING = enum.auto()  # A resume must have the same value.
    SCORES = enum.auto()  # Evaluations with different values are not compared with each other.
    NONE = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Option:
    """An option's declaration.

    Attributes:
        functions: Those that take it.
        check: From its name and a value other than `None` to the canonical value.
        help: Of its flag. Only an option with one is a key of config files.
        is_stored: It is a key of a run's settings.json.
    """

    effect: Effect
    functions: tuple[str, ...]
    check: Callable[..., object] | None
    help: str
    is_stored: bool


def _option(
    default: _T,
    effect: Effect = Effect.NONE,
    functions: tuple[str, ...] = _ALL,
    *,
    check: Callable[..., object] | None = None,
    help: str = "",
    is_stored: bool = True,
) -> _T:
    declared = Option(effect=effect, functions=functions, check=check, help=help, is_stored=is_stored and bool(help))
    return dataclasses.field(default=default, metadata={"option": declared})


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but is {value!r:.60}.")
    return value


_zero_or_more = partial(validate.count, minimum=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """`train` documents them. Those of type `object` are checked by `training.plan.Plan`, which knows their types."""

    steps: int = _option(
        1, functions=_ALL + _TUNE, check=validate.count, help="Environment steps, over all environments."
    )
    seed: int = _option(0, Effect.LEARNING, _SINGLE + _TUNE, check=validate.seed, help="The seed of the whole run.")
    init: object = _option(None, Effect.LEARNING)
    prefill: object = _option(None, Effect.LEARNING, _ONLINE)
    curriculum: object = _option(
        None, Effect.LEARNING, _ONLINE, help="The task's parameters over the run: 'gravity=linear(start=5, end=10)'."
    )
    precision: precisions.Precision | None = _option(
        None,
        Effect.LEARNING,
        _ALL + _TUNE,
        check=precisions.check,
        help="Of matrix products: float32, or bfloat16 in networks.",
    )
    devices: int | None = _option(
        None, Effect.LEARNING, _TRAIN, check=validate.size, help="Devices to share the environments and replay among."
    )
    workers: int | None = _option(
        None, Effect.LEARNING, _TRAIN, check=_zero_or_more, help="Ray actors to share the environments among."
    )
    max_policy_lag: int | None = _option(
        None, Effect.LEARNING, _TRAIN, check=_zero_or_more, help="Iterations that workers may run ahead."
    )

    eval_env: object = _option(None, Effect.SCORES, _ONLINE + _TUNE)
    eval_episodes: int = _option(
        10,
        Effect.SCORES,
        _ALL + _TUNE,
        check=partial(validate.size, minimum=0),
        help="Episodes in each evaluation; 0 skips the last.",
    )

    eval_every: int | None = _option(None, check=validate.count, help="Steps between evaluations of the greedy policy.")
    log_every: int | None = _option(None, check=validate.count, help="Steps between rows of the history.")
    checkpoint_every: int | None = _option(
        None, check=validate.count, help="Steps between checkpoints; none is each minute."
    )
    info_keys: object = _option(None, help="Keys of info to log, as episodes end.")
    stop_return: float | None = _option(None, check=validate.number, help="Stop once the mean return reaches this.")
    max_seconds: float | None = _option(
        None,
        functions=_ALL + _TUNE,
        check=partial(validate.number, low=0.0, above=True),
        help="Stop after this much wall-clock time.",
        is_stored=False,
    )
    out: str | os.PathLike[str] | None = _option(None, functions=_ALL + _TUNE)
    accept_changes: bool = _option(False, functions=_ALL + _TUNE, check=_flag)
    progress: bool = _option(True, functions=_ALL + _TUNE)
    callbacks: object = _option(None)
    loggers: object = _option(None)

    def __post_init__(self) -> None:
        for name, declared in OPTIONS.items():
            if declared.check and not ((value := getattr(self, name)) is None is getattr(RunOptions, name)):
                object.__setattr__(self, name, declared.check(name, value))


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in dataclasses.fields(RunOptions)}


def options_in(arguments: Mapping[str, _T]) -> dict[str, _T]:
    """The options among a call's arguments."""
    return {name: value for name, value in arguments.items() if name in OPTIONS}
