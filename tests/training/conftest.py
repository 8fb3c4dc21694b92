import signal

import pytest


@pytest.fixture
def as_in_a_terminal():
    """A background job ignores Ctrl-C."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)
