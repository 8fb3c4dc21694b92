"""Recorded episodes, and the files that hold them. They are NumPy arrays on the host."""

from jaxrl.core.steps import Steps
from jaxrl.data.episodes import Dataset, Episode, concatenate
from jaxrl.data.files import load, save
from jaxrl.data.filling import fill
from jaxrl.data.formats.reading import DataError
from jaxrl.data.recording import record

__all__ = ["DataError", "Dataset", "Episode", "Steps", "concatenate", "fill", "load", "record", "save"]
