"""Pickling the messages between two processes, so that a class of the user's script is one class on each side."""

import io
import pickle
import random
import types
import uuid
import weakref

import cloudpickle
import numpy as np

# `from numpy.random import rand` gives a method of the global generator, which must not become a copy's.
_GENERATORS = {"numpy": np.random.rand.__self__, "random": random.random.__self__}  # type: ignore[attr-defined]

_classes = weakref.WeakValueDictionary[str, type]()


class Codec:
    """One end of a conversation. The other end must load whatever this one dumps, in order.

    cloudpickle sends a script's class by value, and loading it again overwrites the class: its attributes go back to
    what was sent, and its methods lose their globals. So a class is sent once, and after that only named.

    Attributes:
        classes: Those that have been sent by value, either way.
    """

    def __init__(self) -> None:
        self.classes: list[type] = []
        self._names = {id(generator): name for name, generator in _GENERATORS.items()}
        self._importable: dict[int, object] = {}

    def dumps(self, message: object) -> bytes:
        data, classes = self._dumped(message)
        self._share(classes)
        return data

    def loads(self, data: bytes) -> object:
        message, classes = pickle.loads(data)
        self._share(classes)
        return message

    def copy(self, message: object) -> object:
        """What the other end would get."""
        return pickle.loads(self._dumped(message)[0])[0]

    def _dumped(self, message: object) -> tuple[bytes, dict[str, type]]:
        pickler = _Pickler(file := io.BytesIO(), self._names, self._importable)
        pickler.dump((message, pickler.sent_by_value))  # The second is complete by the time that it is reached.
        return file.getvalue(), pickler.sent_by_value

    def _share(self, classes: dict[str, type]) -> None:
        for name, each in classes.items():
            self.classes.append(each)
            self._names[id(each)], _classes[name] = name, each


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, names: dict[int, str], importable: dict[int, object]) -> None:
        super().__init__(file, protocol=4)  # With 5, an array that is read-only here would arrive read-only.
        self._names, self._importable = names, importable
        self.sent_by_value: dict[str, type] = {}

    def reducer_override(self, value: object) -> object:
        if name := self._names.get(id(value)):
            return _look_up, (name,)
        # This runs at every step, and cloudpickle is slow to find that something can be imported.
        if not isinstance(value, (type, types.FunctionType)) or id(value) in self._importable:
            return NotImplemented
        if (reduced := super().reducer_override(value)) is NotImplemented:
            self._importable[id(value)] = value
        elif isinstance(value, type):
            self.sent_by_value[uuid.uuid4().hex] = value
        return reduced


def _look_up(name: str) -> object:
    return _GENERATORS.get(name) or _classes[name]
