"""RLlib's compressed columns: base64 of an LZ4 frame of pickled arrays."""

import base64
import io
import pickle

from jaxrl.core.types import PyTree
from jaxrl.data.formats import pickles
from jaxrl.data.formats.reading import Options
from jaxrl.system import extras

_BLOCK = 2**24


def pack(column: PyTree) -> str:
    frame = extras.load("lz4.frame", extra="data").compress(pickle.dumps(column, protocol=4))
    return base64.b64encode(frame).decode("ascii")


def unpack(text: str, options: Options) -> PyTree:
    try:
        frame = base64.b64decode(text, validate=True)
    except ValueError:
        raise ValueError("it is text, but not base64 of compressed arrays.") from None
    options.spent -= len(text)  # It was counted with its line, and now counts as what it expands to.
    return pickles.load_arrays(_decompress(frame, options), options)


def _decompress(frame: bytes, options: Options) -> bytes:
    lz4, most = extras.load("lz4.frame", extra="data"), options.max_column_bytes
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
