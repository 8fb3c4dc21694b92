"""Joining a Ray cluster, or starting a local one that keeps to loopback."""

import contextlib
import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from unittest import mock

from jaxrl.system import extras


@contextlib.contextmanager
def joined(cpus: int) -> Iterator[ModuleType]:
    """Gives `ray`. The cluster is the one that the program has joined, or that RAY_ADDRESS names, or a new one."""
    ray = extras.load("ray", extra="ray")
    if ray.is_initialized():
        yield ray
        return
    with contextlib.ExitStack() as stack:
        usual = signal.getsignal(signal.SIGTERM)
        stack.callback(ray.shutdown)
        if os.environ.get("RAY_ADDRESS"):
            ray.init(logging_level=logging.ERROR)
        else:
            _start_local(ray, cpus, stack)
        if usual is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, usual)  # Ray's handler would exit with no checkpoint.
        yield ray


def _start_local(ray: ModuleType, cpus: int, stack: contextlib.ExitStack) -> None:
    """Ray has no public options for this. If a version lacks what is changed here, nothing is started."""
    # With clusters turned off, Ray binds to loopback, and does not look for the machine's address.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    try:
        stack.enter_context(mock.patch.dict(os.environ, settings))
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # This server asks the cloud's metadata service where it runs, even with the dashboard and the reports off.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server", return_value=None))
    except (AttributeError, ImportError):
        advice = "start a cluster yourself, with ray.init() or RAY_ADDRESS"
        raise RuntimeError(f"Ray {ray.__version__} cannot be kept to loopback by this jaxrl; {advice}.") from None
    # Looking for a TPU would ask that service too.
    resources = {"num_cpus": cpus, "num_gpus": 0, "resources": {"TPU": 0}}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")  # JAX's, though Ray only starts programs.
        ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR, **resources)
