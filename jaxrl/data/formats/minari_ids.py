"""Minari's ids, (namespace/)name-vN. Within its root folder, a data set's id must be its path."""

import os
import re
import warnings
from pathlib import Path

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_VERSION = re.compile(r"-v\d+$")
_NAMESPACE_FILE = "namespace_metadata.json"


def dataset_id(path: Path) -> str:
    if (inner := _within_root(path)) is not None:
        return _versioned(inner.as_posix())
    return _versioned(re.sub(r"[^-\w]", "_", path.resolve().name))


def listable(path: Path) -> Path:
    """Where to write. One folder in Minari's root that is no id stops it from listing any data set."""
    inner = _within_root(path)
    if inner is None or _ID.fullmatch(inner.as_posix()):
        return path
    if (path / "data").exists():
        warnings.warn(f"{path} stops Minari from listing its data sets; rename it as in name-v0.", stacklevel=3)
        return path
    if not _ID.fullmatch(_versioned(inner.as_posix())):
        raise ValueError(
            f"{path} is in Minari's folder, so {inner.as_posix()!r} must be an id such as 'namespace/name-v0', made "
            "of letters, digits, '-' and '_'."
        )
    versioned = path.with_name(_versioned(path.name))
    warnings.warn(f"Minari needs a version in each name within its folder, so this is {versioned}.", stacklevel=3)
    return versioned


def located(path: Path) -> Path:
    """Where the data set is that was saved to `path`."""
    if path.exists() or _within_root(path) is None:
        return path
    versioned = path.with_name(_versioned(path.name))
    return versioned if versioned.is_dir() else path


def declare_namespaces(path: Path) -> None:
    """Mark the folders between Minari's root and a data set as namespaces, unless they are already."""
    if (inner := _within_root(path)) is not None:
        for namespace in inner.parents[:-1]:
            if not (marker := _root() / namespace / _NAMESPACE_FILE).exists():
                marker.write_text("{}")


def _versioned(name: str) -> str:
    return name if _VERSION.search(name) else f"{name}-v0"


def _root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")).resolve()


def _within_root(path: Path) -> Path | None:
    """The path from Minari's root, if its listing would come by."""
    whole = path.absolute().parent.resolve() / path.name
    if _root() not in whole.parents:
        return None
    inner = whole.relative_to(_root())
    return None if any(part.startswith(".") for part in inner.parts) else inner
