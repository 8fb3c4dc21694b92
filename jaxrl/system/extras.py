"""Importing a package that only an extra installs."""

import importlib
from types import ModuleType


def load(module: str, *, extra: str) -> ModuleType:
    """The module, or an error that says how to install it."""
    package = module.split(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise missing(package, extra=extra) from None
    return importlib.import_module(module)


def missing(package: str, *, extra: str) -> ModuleNotFoundError:
    advice = f"in a clone of jaxrl, run: pip install '.[{extra}]'"
    return ModuleNotFoundError(f"{package} is not installed; {advice}", name=package)
