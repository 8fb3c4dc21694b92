"""Telling the user's own files from those of Python, of jaxrl and of installed libraries."""

import functools
import os
import site
import sysconfig
from importlib import metadata
from pathlib import Path


@functools.cache
def is_users(file: str) -> bool:
    """Whether code from this file is the user's. A notebook's cell is, and so is a package installed from source."""
    if file.startswith("<frozen "):
        return False
    path = Path(os.path.realpath(file))
    is_installed = any(map(path.is_relative_to, _library_folders())) or "site-packages" in path.parts
    return not is_installed or any(map(path.is_relative_to, _installed_from_source()))


@functools.cache
def _library_folders() -> list[Path]:
    folders = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        sysconfig.get_path("stdlib"),
        str(Path(__file__).parents[1]),
    ]
    return [Path(os.path.realpath(folder)) for folder in folders]


@functools.cache
def _installed_from_source() -> set[Path]:
    """Installers leave a direct_url.json with a package that came from a folder, a wheel's file or a repository."""
    markers = [marker for folder in _library_folders() for marker in folder.glob("*.dist-info/direct_url.json")]
    files = [(marker.parents[1], metadata.Distribution.at(marker.parent).files or ()) for marker in markers]
    return {folder / file.parts[0] for folder, own in files for file in own if file.parts[0] not in ("jaxrl", "..")}
