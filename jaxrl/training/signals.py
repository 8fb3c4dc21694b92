"""Putting off Ctrl-C and SIGTERM until the state is safe and everything is closed."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SAVING = "stopping after a checkpoint; Ctrl-C stops without one."
_STOPPING = "stopping after this iteration; Ctrl-C again stops at once."


class _Unwind(BaseException):
    pass


class Signals:
    """A signal stops the program at once, except within `held`. A second Ctrl-C does so even there."""

    def __init__(self, *, saves: bool = True) -> None:
        self._saves = saves
        self.received: int | None = None
        self.is_urgent = self._is_held = self._is_own = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Within this, look at `received` often, and leave soon after it is set."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
        self.leave_if_asked()

    def leave_if_asked(self) -> None:
        """For a long wait within `held`, at a point where the state is sound."""
        if self.received is not None:
            raise _Unwind

    def handle(self, number: int, frame: Any) -> None:
        # `received` may have come from another process of the run.
        is_repeat, self._is_own, self.received = self._is_own, True, self.received or number
        if (is_repeat and number == signal.SIGINT) or not (is_repeat or self._is_held):
            self.is_urgent = True
            raise _Unwind
        if not is_repeat:
            # Ctrl-C may have ended whatever read the output, and an error here would strike in mid-chunk.
            with contextlib.suppress(OSError, RuntimeError):
                logging.getLogger("jaxrl").warning(_SAVING if self._saves else _STOPPING)


@contextlib.contextmanager
def deferred(*, saves: bool) -> Iterator[Signals]:
    """A signal that comes within the block goes to its usual handler once the block has been left.

    A run that `saves` nothing has use only for a Ctrl-C that raises `KeyboardInterrupt`, which its program may outlive.
    """
    signals, usual = Signals(saves=saves), {}
    if threading.current_thread() is threading.main_thread():
        numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) not in (signal.SIG_IGN, None)]
        numbers = [n for n in numbers if saves or signal.getsignal(n) is signal.default_int_handler]
        usual = {number: signal.signal(number, signals.handle) for number in numbers}
    try:
        with contextlib.suppress(_Unwind):
            yield signals
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if signals.received is not None:
        signal.raise_signal(signals.received)
        raise SystemExit(128 + signals.received)  # The usual handler did not stop the program, but there is no result.
