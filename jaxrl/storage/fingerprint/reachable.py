"""Finding the user's functions and classes that some objects can reach, and the values that they read."""

import contextlib
import dataclasses
import enum
import functools
import importlib.util
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from jaxrl.core.user_code import is_users
from jaxrl.storage.fingerprint import arguments, functions

# Gymnasium and flax set these, and none changes what is learned.
_BOOKKEEPING = ("metadata", "render_mode", "spec", "name", "parent", "scope")
_MOST_ITEMS = 256  # A longer list is data.


class Reachable:
    """The search goes through the user's code and through containers, and ends at a library's code.

    Attributes:
        definitions: As in `Fingerprint`, and so are `files`.
    """

    def __init__(self) -> None:
        self.definitions: dict[str, tuple[str | None, str]] = {}
        self.files: dict[str, str] = {}
        self._read: dict[str, tuple[set[str], object]] = {}  # By label: the names that lead to a value, and the value.
        self._written: set[str] = set()
        self._seen: dict[int, object] = {}
        self._pending: list[object] = []

    def add(self, *roots: object, attributes: Mapping[str, object] | None = None) -> None:
        """`attributes` are those of an environment's instance."""
        self._pending += roots
        for name, value in (attributes or {}).items():
            self._note(f"the environment's {name}", {f".{name}", f"._{name}"}, value)
        for value in self._pending:  # It grows on the way.
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
        self._pending = []

    def values(self) -> dict[str, str]:
        """The hashes of those that are plain data. What the code changes is state, such as a counter or a log."""
        constants = {label: value for label, (names, value) in self._read.items() if names.isdisjoint(self._written)}
        plain = {label: arguments.as_compared(value) for label, value in constants.items()}
        return {label: functions.digest(value) for label, value in plain.items() if value != arguments.ANYTHING}

    def _visit(self, value: object) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, types.MethodType):
            self._pending += value.__func__, value.__self__
        elif isinstance(value, property):
            self._pending += value.fget, value.fset
        elif isinstance(value, functools.cached_property | functools.partialmethod):
            self._pending.append(value.func)
        elif isinstance(value, dict | list | tuple):
            self._pending += type(value), *itertools.islice(_items(value), _MOST_ITEMS)
        elif dataclasses.is_dataclass(value) or _is_users_class(type(value)):
            self._pending += type(value), *_attributes(value).values()
        elif callable(value) or isinstance(value, classmethod):  # Such as a function under `jit`.
            with contextlib.suppress(AttributeError):
                self._pending.append(object.__getattribute__(value, "__wrapped__"))

    def _visit_function(self, function: types.FunctionType) -> None:
        code, enclosed = function.__code__, functions.closure_of(function)
        if not _is_users_function(function):  # It may be a decorator's, round one of the user's.
            self._pending += vars(function).get("__wrapped__"), *filter(callable, enclosed.values())
            return
        name = self._define(
            code.co_qualname, code.co_filename, functions.syntax_digest(code), functions.bytecode_digest(code)
        )
        uses = functions.uses(code)
        self._written |= uses.writes
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        for parameter, value in (defaults | (function.__kwdefaults__ or {})).items():
            self._note(f"the default {parameter} of {name}", set(), value)
        for variable, keys in uses.reads.items():
            if variable in enclosed:
                self._note_parts(f"{variable} in {name}", variable, enclosed[variable], keys)
            elif variable in function.__globals__ and not variable.startswith("__"):
                self._note_parts(f"{variable} in {name}", variable, function.__globals__[variable], keys)
        for module in uses.imports:
            self._visit_import(module, function.__globals__.get("__package__"))

    def _visit_class(self, cls: type) -> None:
        if not _is_users_class(cls):
            return
        bases = functions.digest([base.__name__ for base in cls.__bases__])
        name = self._define(cls.__qualname__, getattr(sys.modules.get(cls.__module__), "__file__", ""), bases, bases)
        self._pending += cls.__bases__
        self._pending += [field.default_factory for field in vars(cls).get("__dataclass_fields__", {}).values()]
        for attribute, value in vars(cls).items():
            if attribute.startswith("__") or (issubclass(cls, enum.Enum) and attribute.startswith("_")):
                self._pending += [value] * callable(value)
            elif attribute not in _BOOKKEEPING:
                self._note(
                    f"{name}.{attribute}", {f".{attribute}"}, value.value if isinstance(value, enum.Enum) else value
                )

    def _visit_import(self, module: str, package: str | None) -> None:
        """A function that imports a module has not done so yet, so the whole file counts."""
        with contextlib.suppress(ImportError, SyntaxError, ValueError):
            top = importlib.util.find_spec((module := importlib.util.resolve_name(module, package)).partition(".")[0])
            if top and top.origin and top.has_location and not is_users(top.origin):
                return
            if (spec := importlib.util.find_spec(module)) and spec.origin and spec.origin.endswith(".py"):
                with open(spec.origin, "rb") as file:
                    syntax = functions.module_digest(importlib.util.decode_source(file.read()))
                self.definitions[f"the module {module}"] = syntax, syntax

    def _define(self, qualified: str, file: str | None, syntax: str | None, bytecode: str) -> str:
        """Two definitions of one name are numbered in the order in which they are reached."""
        plain = qualified.rpartition("<locals>.")[2]
        names = itertools.chain([plain], (f"{plain} #{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self.definitions)
        self.definitions[name] = syntax, bytecode
        if file and file.endswith(".py") and not Path(file).stem.isdecimal():  # Jupyter numbers its cells' files.
            self.files[name] = Path(file).name
        return name

    def _note_parts(self, label: str, variable: str, value: object, keys: set[object]) -> None:
        """Of a config or a module, only the entries that are read count, so that it may hold the run's steps too."""
        is_module = isinstance(value, types.ModuleType)
        if is_module and not _is_users_module(value):
            return
        parts = value if isinstance(value, dict) else _attributes(value)
        if isinstance(value, type) or not (is_module or (parts and None not in keys and keys <= parts.keys())):
            self._note(label, {variable}, value)
            return
        self._pending.append(type(value))
        for key, part in ((key, parts[key]) for key in sorted(map(str, keys & parts.keys()))):
            if isinstance(part, types.ModuleType) and _is_users_module(part):  # As in `package.module.function`.
                self._visit_import(part.__name__, None)
            self._note(label.replace(variable, f"{variable}.{key}", 1), {variable, f".{key}"}, part)

    def _note(self, label: str, names: set[str], value: object) -> None:
        if _is_users_class(type(value)) and not isinstance(value, enum.Enum | tuple | dict):
            for attribute, part in _attributes(value).items():
                self._read[f"{attribute} of {label}"] = names | {f".{attribute}"}, part
        else:
            self._read[label] = names, value
        self._pending.append(value)


def _items(container: dict[object, object] | list[object] | tuple[object, ...]) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _attributes(value: object) -> dict[str, object]:
    """Past any `__getattr__`, which a wrapper passes on."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {name: getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())}


def _is_users_function(function: types.FunctionType) -> bool:
    """Not one that `dataclasses` or `namedtuple` wrote, which holds the defaults that a class inherits."""
    code, module = function.__code__, str(function.__globals__.get("__name__"))
    if code.co_qualname.startswith("__create_fn__") or module.startswith("namedtuple_"):
        return False
    return is_users(function.__globals__.get("__file__") or code.co_filename)


def _defined_by_user(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    if module is not None and (cls.__module__ == "__main__" or _is_users_module(module)):
        return True
    return any(inspect.isfunction(each) and _is_users_function(each) for each in vars(cls).values())


_is_users_class: Callable[[type], bool] = functools.lru_cache(256)(_defined_by_user)


def _is_users_module(module: object) -> bool:
    if file := vars(module).get("__file__"):
        return is_users(file) and file.endswith(".py")
    return any(map(is_users, vars(module).get("__path__", ())))
