import jax
import pytest

from jaxrl.kernels import build, library
from tests.helpers import assert_identical


@pytest.fixture(scope="module")
def native():
    """The loaded library. Only a machine without a compiler may lack it."""
    try:
        build.compiler()
    except build.BuildError as error:
        pytest.skip(str(error))
    assert library.status().is_native, library.status().reason
    return library.shared_library()


@pytest.fixture
def variants(native):
    """Calls a function under each instruction set of this CPU, and checks that its threads change no bit of it."""

    def each(function):
        for name in build.INSTRUCTION_SETS:
            if native.jaxrl_use_instruction_set(name.encode()):
                results = []
                for threads in (1, 2, 5):
                    native.jaxrl_set_threads(threads, threads == 2)
                    results.append(jax.device_get(function()))
                    assert_identical(results[-1], results[0])
                yield results[0]

    yield each
    library.status.cache_clear()
    library.status()
