"""The precision of matrix products. Weights, sums and everything else stay in float32."""

import contextlib
from collections.abc import Iterator
from typing import Literal, TypeAlias

import jax

from jaxrl.messages import names

Precision: TypeAlias = Literal["float32", "bfloat16"]

_chosen = jax.make_user_context(None)  # Unlike a context variable, it keys jit's cache.


def check(name: str, value: Precision) -> Precision:
    names.look_up(name, value, dict.fromkeys(("float32", "bfloat16")))
    return value


def chosen() -> Precision | None:
    value: Precision | None = _chosen.value
    return value


def is_bfloat16() -> bool:
    return chosen() == "bfloat16"


@contextlib.contextmanager
def applied(precision: Precision | None) -> Iterator[None]:
    """With `None`, JAX's own setting holds. Else all products are in full float32, but for those `in_networks`."""
    if precision is None:
        yield
        return
    with _chosen(precision), jax.default_matmul_precision("highest"):
        yield


@contextlib.contextmanager
def in_networks() -> Iterator[None]:
    """Only networks take bfloat16: a simulator's products would make it unstable."""
    with jax.default_matmul_precision("BF16_BF16_F32") if is_bfloat16() else contextlib.nullcontext():
        yield
