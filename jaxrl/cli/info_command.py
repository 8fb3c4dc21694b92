"""`jaxrl info`."""

import collections
import platform
from collections.abc import Sequence
from importlib.metadata import version

import jax

from jaxrl import __version__
from jaxrl.cli.parsing import Parser
from jaxrl.kernels import library
from jaxrl.system import cpu

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "orbax-checkpoint")


def main(arguments: Sequence[str]) -> int:
    Parser(prog="jaxrl info", description="Show the versions, the devices, and the kernels in use.").parse(arguments)
    status, kinds = library.status(), collections.Counter(device.device_kind for device in jax.devices())
    rows = {"jaxrl": __version__, "Python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    rows["platform"] = platform.platform()
    rows["CPU cores"] = str(cpu.cores())
    rows["devices"] = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    rows["kernels"] = f"{'native' if status.is_native else 'plain JAX'}: {status.reason}"
    print(*(f"{name:<18}{value}" for name, value in rows.items()), sep="\n")
    return 0
