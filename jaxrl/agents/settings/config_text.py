"""From a setting as it is written in a file or a flag to its Python value. Nothing in the text is ever executed."""

import ast
import dataclasses
import re
from typing import Any

import optax

from jaxrl import exploration, networks, replay, schedules
from jaxrl.core import validate
from jaxrl.messages import names

_RECORDS: dict[str, Any] = {
    "constant": schedules.Constant,
    "linear": schedules.Linear,
    "polynomial": schedules.Polynomial,
    "exponential": schedules.Exponential,
    "uniform": replay.Uniform,
    "without_replacement": replay.WithoutReplacement,
    "prioritized": replay.Prioritized,
    "hindsight": replay.Hindsight,
    "gaussian": exploration.Gaussian,
    "ornstein_uhlenbeck": exploration.OrnsteinUhlenbeck,
    "mingru": networks.MinGRU,
    "transformer": networks.Transformer,
}
_OPTIMIZERS = {"adam": optax.adam, "adamw": optax.adamw, "rmsprop": optax.rmsprop, "sgd": optax.sgd}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
PYTHON_ONLY = ("network", "actor_network", "critic_network", "extra_loss", "expert")
_QUOTED = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")""", re.DOTALL)


def read(name: str, value: Any) -> Any:
    """The value of the setting `name`, from TOML or JSON data or from text such as "linear(start=1, end=0)"."""
    validate.nesting(name, value)
    if name == "task_settings":
        return read_table(name, value)
    if name in ("critic_only", "drop_keys", "sets") and isinstance(value, str):
        return tuple(key for key in re.split(r"[\s,\[\]]+", value) if key not in ("", "none"))
    if name == "choose_from" and isinstance(value, str):
        return None if value == "none" else value
    if isinstance(value, str):
        value = _parse(name, value)
    if (name in PYTHON_ONLY and isinstance(value, str | dict)) or (isinstance(value, dict) and "custom" in value):
        raise ValueError(f"{name} is code, so it can only be set from Python.")
    if name == "optimizer" and not callable(value):
        return names.look_up(name, value, _OPTIMIZERS)
    if name == "hidden":
        value = _listed(name, value)
    if name == "hindsight" and isinstance(value, bool):
        value = name if value else None
    if name in ("sampler", "noise", "hindsight") and isinstance(value, str):
        value = {"type": value}
    return _record(name, value) if isinstance(value, dict) else value


def read_like(default: object, name: str, value: Any) -> Any:
    """`read` for a setting of an agent's own, whose name says nothing of its kind."""
    validate.nesting(name, value)
    if isinstance(value, str) and not isinstance(default, str):
        value = _parse(name, value)
    if isinstance(value, dict) and "custom" in value:
        raise ValueError(f"{name} is code, so it can only be set from Python.")
    if isinstance(default, tuple):
        return _listed(name, value)
    return _record(name, value) if isinstance(value, dict) else value


def _listed(name: str, value: Any) -> Any:
    def item(part: object) -> object:
        return _parse(name, part) if isinstance(part, str) else _listed(name, part) if isinstance(part, list) else part

    if isinstance(value, list | tuple):
        return tuple(map(item, value))
    return (value,) if isinstance(value, int | float) else value


def write(value: Any) -> str:
    """Text that `read` turns back into this value."""
    for word, known in (_WORDS | _OPTIMIZERS).items():
        if value is known:
            return word
    for word, record in _RECORDS.items():
        if type(value) is record:
            fields = ", ".join(f"{name}={write(getattr(value, name))}" for name in _fields(record))
            return f"{word}({fields})" if fields else word
    return ",".join(map(str, value)) or "[]" if isinstance(value, tuple) else str(value)


def expression(value: object) -> str:
    """Python that gives this value, once jaxrl and optax are imported."""
    if any(value is known for known in _OPTIMIZERS.values()):
        return f"optax.{write(value)}"
    if type(value) not in _RECORDS.values():
        return repr(value)
    fields = ", ".join(f"{name}={expression(getattr(value, name))}" for name in _fields(type(value)))
    return f"{'.'.join(type(value).__module__.split('.')[:2])}.{type(value).__name__}({fields})"


def split_list(text: str) -> list[str]:
    """The texts of several values of one setting, from text such as "1e-3,linear(start=1, end=0)" or "[64,64],[32]"."""
    items, depth = [""], 0
    for letter in text:
        depth += (letter in "([") - (letter in ")]")
        if letter == "," and depth == 0:
            items.append("")
        else:
            items[-1] += letter
    return items


def read_table(name: str, value: Any) -> dict[str, Any]:
    """Plain data by name, from a table or from text such as "gravity=9.8, map='2x2'"."""
    if isinstance(value, str):
        value = _parse(name, value, is_table=True)
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be a table, or text such as gravity=9.8, but is {value!r}.")
    if code := [key for key, part in (value or {}).items() if isinstance(part, dict) and "custom" in part]:
        raise ValueError(f"{name}.{code[0]} is code, so it can only be set from Python.")
    return value or {}


def _fields(record: type) -> dict[str, dataclasses.Field[object]]:
    """Without the two that flax gives every module."""
    return {field.name: field for field in dataclasses.fields(record) if field.name not in ("parent", "name")}


def _record(name: str, table: dict[str, Any]) -> Any:
    given = dict(table)
    if "type" not in given:
        raise ValueError(f"{name} is a table, so it needs a type: one of {', '.join(_RECORDS)}.")
    kind = str(given.pop("type")).lower().replace("-", "_")
    record = names.look_up(f"{name} type", kind, _RECORDS)
    fields = _fields(record)
    for key in given:
        names.look_up(f"{kind} field", key, fields)
    if missing := [key for key, field in fields.items() if field.default is dataclasses.MISSING and key not in given]:
        raise ValueError(f"{name}: {kind} needs {' and '.join(missing)}.")
    try:
        return record(**{key: read(f"{name}.{key}", value) for key, value in given.items()})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None


def _parse(name: str, text: str, *, is_table: bool = False) -> Any:
    """A table's words are the user's own, and stay as typed. Elsewhere they are ours, with _ for a dash."""

    def data(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return _WORDS.get(node.id.lower(), ast.get_source_segment(typed, node) if is_table else node.id)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.args:
            return {"type": node.func.id} | keywords(node)
        return ast.literal_eval(node)

    def keywords(node: ast.expr) -> dict[str, Any]:
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
            raise ValueError
        table = {keyword.arg: data(keyword.value) for keyword in node.keywords if keyword.arg}
        if len(table) < len(node.keywords):
            raise ValueError
        return table

    pieces = _QUOTED.split(f"table({text})" if is_table else text.strip())
    pieces[::2] = [re.sub(r"\s+", " ", piece) for piece in pieces[::2]]
    pieces[1::2] = [piece.replace("\n", r"\n").replace("\r", r"\r") for piece in pieces[1::2]]
    typed = "".join(pieces)
    # A dash between letters belongs to a name.
    pieces[::2] = [re.sub(r"(?<=[A-Za-z])-(?=[A-Za-z])", "_", piece) for piece in pieces[::2]]
    try:
        value = (keywords if is_table else data)(ast.parse("".join(pieces), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):  # The last is the parser's full stack.
        examples = "a number, a word, a list such as 64,64, or a form such as linear(start=1, end=0)"
        if is_table:
            examples = "each name once, with text in quotes, such as gravity=9.8, path='my robot.xml'"
        raise ValueError(f"cannot read {text!r:.200} as {name}; write {examples}.") from None
    validate.nesting(name, value)
    return value
