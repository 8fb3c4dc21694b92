"""Pickling the messages between two processes, so that a class of the user's script is one class on each side."""

import io
import pickle
import random
import uuid

import cloudpickle
import numpy as np


class Codec:
    """One end of a conversation. The other end must load whatever this one dumps, in order.

    cloudpickle sends a script's class by value, and loading it again overwrites the class: its attributes go back to
    what was sent, and its methods lose their globals. So a class is sent once, and after that only named.
    """

    def __init__(self) -> None:
        # `from numpy.random import rand` gives a method of the global generator, which must not become a copy's.
        self.shared: dict[str, object] = {"numpy": np.random.rand.__self__, "random": random.random.__self__}  # type: ignore[attr-defined]
        self._names = {id(value): name for name, value in self.shared.items()}

    def dumps(self, message: object) -> bytes:
        data, classes = self._dumped(message)
        self._share(classes)
        return data

    def loads(self, data: bytes) -> object:
        message, classes = self._loaded(data)
        self._share(classes)
        return message

    def copy(self, message: object) -> object:
        """What the other end would get."""
        return self._loaded(self._dumped(message)[0])[0]

    def _dumped(self, message: object) -> tuple[bytes, dict[str, type]]:
        pickler = _Pickler(file := io.BytesIO(), self._names)
        pickler.dump(message)
        pickler.dump(classes := {uuid.uuid4().hex: each for each in pickler.sent_by_value})
        return file.getvalue(), classes

    def _loaded(self, data: bytes) -> tuple[object, dict[str, type]]:
        unpickler = _Unpickler(io.BytesIO(data), self.shared)
        return unpickler.load(), unpickler.load()

    def _share(self, classes: dict[str, type]) -> None:
        self.shared |= classes
        self._names |= {id(value): name for name, value in classes.items()}


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, names: dict[int, str]) -> None:
        super().__init__(file, protocol=4)  # With 5, an array that is read-only here would arrive read-only.
        self._names = names
        self.sent_by_value: list[type] = []

    def persistent_id(self, value: object) -> str | None:
        return self._names.get(id(value))

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.sent_by_value.append(value)
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, shared: dict[str, object]) -> None:
        super().__init__(file)
        self._shared = shared

    def persistent_load(self, name: str) -> object:
        return self._shared[name]
