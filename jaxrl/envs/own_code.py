"""Importing and calling what a name such as "battery.py:Battery" or "package.module:Battery" stands for."""

import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType

import cloudpickle

from jaxrl.core import names
from jaxrl.core.types import PyTree
from jaxrl.core.user_code import is_users
from jaxrl.envs.host.episodes import FROM_ENVIRONMENT

_STARTED = time.time()
_sources: dict[Path, bytes] = {}  # Of the user's modules, as they were when `imported` last saw them.


def imported(source: str) -> ModuleType:
    """A file, or a module that is installed or lies in the working directory. Its neighbours can be imported too.

    If it or a neighbour has been edited, they are all run again, as they would be in a subprocess.
    """
    importlib.invalidate_caches()
    path = Path(source).expanduser().resolve() if source.endswith(".py") else None
    folder = path.parent if path else _folder_of(source)
    if any(map(_is_edited, _modules_in(folder).values())):
        _forget(_modules_in(folder))
    try:
        return _from_file(path) if path else _from_name(source)
    finally:
        _sources.update({file: file.read_bytes() for file in _modules_in(folder).values()})


def _folder_of(module: str) -> Path:
    """The one on the search path that holds it."""
    file = Path(getattr(sys.modules.get(module.partition(".")[0]), "__file__", None) or "module.py").resolve()
    return file.parents[1] if file.stem == "__init__" else file.parent


def _modules_in(folder: Path) -> dict[str, Path]:
    """The user's that are loaded from there, but for the running script."""
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
    }
    own = {
        name: Path(x).resolve() for name, x in files.items() if isinstance(x, str) and x.endswith(".py") and is_users(x)
    }
    return {
        name: x for name, x in own.items() if x.is_relative_to(folder) and x.is_file() and not name.startswith("__")
    }


def _is_edited(file: Path) -> bool:
    """A module that the user has imported is known only by its file's time."""
    return file.read_bytes() != _sources[file] if file in _sources else file.stat().st_mtime > _STARTED


def _forget(modules: Mapping[str, Path]) -> None:
    """Python takes a compiled file for current if the source has its size, and its time to the second."""
    for name, file in modules.items():
        del sys.modules[name]
        with contextlib.suppress(OSError):
            os.remove(importlib.util.cache_from_source(str(file)))


def _from_name(source: str) -> ModuleType:
    package = source.partition(".")[0]
    if not package or "/" in source:
        raise ValueError(f"{source!r} is neither a module's name nor the path of a .py file.")
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        _search(Path.cwd())
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"no module named {package!r} is installed or lies in {os.getcwd()}.", name=package
            )
    with _traced():
        return importlib.import_module(source)


def callables_of(module: ModuleType) -> dict[str, Callable[..., PyTree]]:
    return {name: value for name, value in vars(module).items() if callable(value)}


def check_arguments(
    name: str, function: Callable[..., PyTree], settings: Mapping[str, object], *, skip: int = 0
) -> None:
    """Name a setting that the function lacks or needs. `skip` is how many arguments come by position."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # An extension's class.
        return
    for setting in (setting for setting in settings if not takes(function, setting)):
        raise ValueError(names.unknown(f"{name} setting", setting, list(signature.parameters)[skip:]))
    try:
        signature.bind(*[None] * skip, **settings)
    except TypeError as error:
        raise TypeError(f"cannot call {name}: {error}.") from None


def takes(function: Callable[..., PyTree], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


def call(function: Callable[..., PyTree], /, *arguments: object, **settings: object) -> PyTree:
    with _traced():
        return function(*arguments, **settings)


@contextlib.contextmanager
def _traced() -> Iterator[None]:
    """The note makes the command line show where in the user's code an error came from."""
    try:
        yield
    except Exception as error:
        error.add_note(FROM_ENVIRONMENT)
        raise


def _search(folder: Path) -> None:
    """At the end of the path, so that nothing there hides an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _from_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ValueError(f"there is no file {path}.")
    _search(path.parent)
    usual = None
    with contextlib.suppress(ValueError):  # A module that is loaded may have no spec.
        usual = None if "." in path.stem else importlib.util.find_spec(path.stem)
    if usual and usual.origin and Path(usual.origin).resolve() == path:
        with _traced():
            return importlib.import_module(path.stem)

    # Another module has the file's name, so subprocesses could not import this one by it.
    name = f"_file_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec: PyTree = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            call(spec.loader.exec_module, module)
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]
