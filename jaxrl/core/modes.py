"""Working under JAX's checking modes, which are for finding the user's mistakes. None of this changes a program."""

import contextlib
import operator
from collections.abc import Iterator

import jax

_TRANSFERS = ("host_to_device", "device_to_host", "device_to_device")
_guards = operator.attrgetter(*(f"jax_transfer_guard_{transfer}" for transfer in _TRANSFERS))


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """For code that broadcasts ranks or mixes dtypes on purpose. It must call none of the user's networks or tasks."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def keys_under_vmap(is_used: bool = True) -> Iterator[None]:
    """`jax_debug_key_reuse` takes any `vmap` of a `scan` over keys for a reuse, so it is off in programs with one."""
    with jax.debug_key_reuse(False) if is_used else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """For a function whose job includes moving data to or from the device, which `jax_transfer_guard` would refuse."""
    # Setting the guards takes as long as a small policy's arithmetic.
    with jax.transfer_guard("allow") if any(_guards(jax.config)) else contextlib.nullcontext():
        yield
