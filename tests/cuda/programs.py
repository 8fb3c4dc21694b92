"""Compiling for an A100 that is only described, and finding what would slow the program down on a real one."""

import json
import math
import re
from unittest import mock

import jax
from jax._src import xla_bridge

_LIMITS = {
    "core_count": 108,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.41,
    "device_memory_size": 40 * 10**9,
    "memory_bandwidth": 1555 * 10**9,
    "l2_cache_size": 40 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 163 * 2**10,
    "shared_memory_per_core": 164 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 8 }",
}
_A100 = f"""platform_name: "CUDA" device_description_str: "NVIDIA A100-SXM4-40GB"
runtime_version {{ major: 12 minor: 9 }} dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _LIMITS.items())} }}"""


def compiled_text(function, make_argument):
    """The optimised HLO of a function whose one argument is donated."""
    jax.devices()  # This loads the plugin.
    topology = xla_bridge._topology_factories["cuda"]("a100", target_config=_A100, topology="1x1x1")
    place = jax.sharding.SingleDeviceSharding(topology._make_compile_only_devices()[0])
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        argument = jax.tree.map(lambda leaf: leaf.update(sharding=place), jax.eval_shape(make_argument))
        return jax.jit(function, donate_argnums=0).lower(argument).compile().as_text()


def faults(text, large):
    """What makes the GPU wait for the host, and the copies of `large` elements or more."""
    found = []
    for line in text.splitlines():
        if not (parts := re.search(r" = (.*?) (conditional|while|copy|custom-call)\(", line)):
            continue
        shape, kind = parts.groups()
        source = "".join(re.findall(r'op_name="(.*?)"', line))
        if kind == "conditional":
            found.append(f"conditional {source}")
        elif kind == "while" and "known_trip_count" not in line:
            found.append(f"dynamic loop {source}")
        elif kind == "custom-call" and "callback" in line:
            found.append(f"callback {source}")
        elif kind == "copy" and math.prod(json.loads(re.search(r"\[.*?\]", shape)[0])) >= large:
            found.append(f"copy {shape} {source}")
    return found
