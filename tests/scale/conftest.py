import socket

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture
def loopback_only():
    """For tests that open ports."""
    if [
        name for _, name in socket.if_nameindex() if not name.startswith(("tunl", "sit", "gre", "ip6", "erspan", "ip_"))
    ] != ["lo"]:
        pytest.fail("run this with make test-scale, in a network namespace that has only loopback")
