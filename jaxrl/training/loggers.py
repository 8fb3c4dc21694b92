"""Sending a run's rows somewhere else."""

import math
import os
import time
from collections.abc import Mapping
from typing import Any, Protocol

from jaxrl.core import extras


class Logger(Protocol):
    """What `train` takes in `loggers`."""

    def open(self, settings: Mapping[str, Any], step: int) -> None:
        """Called once, before any row. `step` is 0, or where the run resumes: the rows after it will come again."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """One row of the history, less its NaNs."""

    def close(self) -> None:
        """Called at the end, also after an error."""


class TensorBoard:
    """Writes event files into a folder. It needs the extra `tensorboard`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.path.expanduser(folder)
        self._events = extras.load("tensorboard.compat.proto.event_pb2", extra="tensorboard")

    def open(self, settings: Mapping[str, Any], step: int) -> None:
        writers = extras.load("tensorboard.summary.writer.event_file_writer", extra="tensorboard")
        # The writer opens its file by name each time, so a relative path would follow the working directory.
        folder = self._folder if "://" in self._folder else os.path.abspath(self._folder)
        self._writer = writers.EventFileWriter(folder, flush_secs=5)
        # This makes TensorBoard drop what an earlier process logged after its last checkpoint.
        self._write(step + 1, session_log={"status": self._events.SessionLog.START})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in metrics.items()]})
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))


def numbers_in(row: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "step" and not math.isnan(value)}
