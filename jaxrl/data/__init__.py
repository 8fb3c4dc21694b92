"""Recorded episodes, and the files that hold them. They are NumPy arrays on the host."""

from jaxrl.core.steps import Steps
from jaxrl.data.conforming import unflatten
from jaxrl.data.episodes import Dataset, Episode, concatenate
from jaxrl.data.files import load, save
from jaxrl.data.filling import fill
from jaxrl.data.formats.reading import DataError
from jaxrl.data.recording import record
from jaxrl.data.tables.building import from_table

__all__ = [
    "DataError",
    "Dataset",
    "Episode",
    "Steps",
    "concatenate",
    "fill",
    "from_table",
    "load",
    "record",
    "save",
    "unflatten",
]
