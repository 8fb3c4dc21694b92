"""Wrappers as they are written in a flag or a file: "frame_stack(frames=4)" or "battery.py:Shaped(scale=2)"."""

import re
from collections.abc import Mapping

from jaxrl.agents.settings import config_text
from jaxrl.core import validate

_PIECE = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)
_CALL = re.compile(r"\s*([^()]+?)\s*(?:\((.*)\))?\s*", re.DOTALL)


def read(name: str, value: object) -> object:
    """From text with commas between wrappers, or a list of such texts or of tables."""
    validate.nesting(name, value)
    if value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "[]")):
        return ()
    if isinstance(value, str):
        return [_table(name, text) for text in _split(value)]
    return [_table(name, x) if isinstance(x, str) else x for x in value] if isinstance(value, list | tuple) else value


def write(layer: Mapping[str, object]) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in layer.items() if key != "type")
    return f"{layer['type']}({arguments})" if arguments else str(layer["type"])


def _split(text: str) -> list[str]:
    items, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece == "(") - (piece == ")")
        if piece == "," and depth == 0:
            items.append("")
        else:
            items[-1] += piece
    return [item for item in items if item.strip()]


def _table(name: str, text: str) -> dict[str, object]:
    if not (call := _CALL.fullmatch(text)):
        raise ValueError(f"cannot read {text!r:.200} as {name}; write a form such as frame_stack(frames=4).")
    return config_text.read_table(f"the arguments of {call[1]}", call[2] or "") | {"type": call[1]}
