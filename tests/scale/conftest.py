import jax
import psutil
import pytest

jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture
def loopback_only():
    """For tests that open ports."""
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        pytest.fail("run this with make test-scale, in a network namespace that has only loopback")
