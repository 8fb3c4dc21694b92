"""RLlib's compressed columns: base64 of an LZ4 frame of pickled arrays.

The pickle is never given NumPy's own constructors. Stand-ins note their arguments, and arrays of plain numbers are then
built from the bytes.
"""

import base64
import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from jaxrl.core import extras
from jaxrl.core.types import PyTree
from jaxrl.data.formats.reading import Options

_SHARE_OF_ONE_COLUMN = 16
_MOST_OPERATIONS = 20_000  # An array takes about fifty.
_BLOCK = 2**24
_PLAIN = re.compile(r"b1|[iu][1248]|f[248]")


def pack(column: PyTree) -> str:
    frame = extras.load("lz4.frame", extra="data").compress(pickle.dumps(column, protocol=4))
    return base64.b64encode(frame).decode("ascii")


def unpack(text: str, options: Options) -> PyTree:
    try:
        frame = base64.b64decode(text, validate=True)
    except ValueError:
        raise ValueError("it is text, but not base64 of compressed arrays.") from None
    options.spent -= len(text)  # It was counted with its line, and now counts as what it expands to.
    pickled = _decompressed(frame, options)
    for count, (operation, argument, _) in enumerate(pickletools.genops(pickled)):
        # The unpickler makes room for every place in its memo up to the highest.
        if count > _MOST_OPERATIONS or (operation.name.endswith("PUT") and argument > _MOST_OPERATIONS):  # type: ignore[operator]
            raise ValueError("it holds a pickle of something other than arrays.")
    try:
        return _built(_Unpickler(io.BytesIO(pickled)).load(), set())
    except pickle.UnpicklingError as error:
        raise ValueError(error) from None


def _decompressed(frame: bytes, options: Options) -> bytes:
    lz4, most = extras.load("lz4.frame", extra="data"), options.max_bytes // _SHARE_OF_ONE_COLUMN
    decompressor, output = lz4.LZ4FrameDecompressor(), io.BytesIO()
    declared = lz4.get_frame_info(frame)["content_size"]
    while not decompressor.eof and max(declared, output.tell()) <= most:
        options.spend(size := output.write(decompressor.decompress(frame, max_length=min(_BLOCK, declared or _BLOCK))))
        if not size and not decompressor.eof:
            raise ValueError("its compressed data are cut off.")
        frame = b""
    if max(declared, output.tell()) > most:
        raise ValueError(f"it expands beyond {most:,} bytes, a sixteenth of max_bytes; raise that if you trust it.")
    return output.getvalue()


class _Call:
    """What the pickle would have made."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: {}
        if module.split(".")[0] != "numpy" or name not in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            raise pickle.UnpicklingError(f"it holds a pickle that calls {module}.{name}, and only arrays are read.")
        return lambda *arguments: _Call(name, *arguments)


def _built(value: Any, seen: set[int]) -> PyTree:
    if id(value) in seen:
        raise ValueError("it holds a pickle that refers to one part twice.")
    seen.add(id(value))
    if isinstance(value, dict):
        return {str(key): _built(part, seen) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_built(part, seen) for part in value)
    match getattr(value, "arguments", None), getattr(value, "state", None):
        case ("_reconstruct", *_), (_, shape, dtype, is_fortran, data):
            order: Any = "F" if is_fortran else "C"
        case ("_frombuffer", data, dtype, shape, "C" | "F" as order), None:
            pass
        case _:
            raise ValueError("it holds a pickle of something other than arrays.")
    match getattr(dtype, "arguments", None), getattr(dtype, "state", None):
        case ("dtype", str(code), *_), (_, "<" | ">" | "|" | "=" as byte_order, None, None, *_) if _PLAIN.fullmatch(
            code
        ):
            return np.frombuffer(data, byte_order + code).reshape(shape, order=order).astype(code, copy=False)
    raise ValueError("it holds an array of something other than plain numbers.")
