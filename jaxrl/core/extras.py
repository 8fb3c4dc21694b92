"""Importing a package that only an extra installs."""

import importlib
from types import ModuleType


def load(module: str, *, extra: str) -> ModuleType:
    """The module, or an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.split(".")[0]:
            raise
        raise missing(error.name, extra=extra) from None


def missing(package: str, *, extra: str) -> ModuleNotFoundError:
    advice = f"in a clone of jaxrl, run: pip install '.[{extra}]'"
    return ModuleNotFoundError(f"{package} is not installed; {advice}", name=package)
