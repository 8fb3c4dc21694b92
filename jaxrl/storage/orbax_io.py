"""One Orbax checkpoint of NumPy arrays, at any path.

Orbax takes brackets in a path for a glob and "gs:" for a bucket, and TensorStore takes a backslash for a slash. So a
path that is not plain reaches them through a temporary symbolic link.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxrl.system.files import UNFINISHED

if TYPE_CHECKING:
    from orbax.checkpoint import Checkpointer

_INDEX, _WRITERS_STORE = "manifest.ocdbt", "ocdbt.process_0"


def save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with _plain_path(path.parent) as parent:
        _checkpointer().save(parent / path.name, arrays)


def restore(path: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    from orbax.checkpoint import RestoreArgs

    as_numpy = {name: RestoreArgs(restore_type=np.ndarray) for name in names}
    with _plain_path(path) if (path / _INDEX).exists() else _unmerge(path.resolve()) as readable:
        return _checkpointer().restore(readable, restore_args=as_numpy)


def _unmerge(path: Path) -> contextlib.AbstractContextManager[Path]:
    """A view of a checkpoint that jaxrl 0.1.0 wrote at a path that is not plain. It has no index, but all the data."""
    store = path / _WRITERS_STORE
    if not store.exists():  # A backslash sent it to another folder, where the drafts were never renamed.
        draft = Path(str(path.parent).replace("\\", "/") + UNFINISHED)
        store = draft / f"{path.name}.orbax-checkpoint-tmp" / _WRITERS_STORE
    return _links({entry.name: entry for entry in (*path.iterdir(), *store.iterdir())})


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    if _is_plain(folder := folder.resolve()):
        yield folder
    else:
        with _links({"folder": folder}) as links:
            yield links / "folder"


@contextlib.contextmanager
def _links(targets: Mapping[str, Path]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=None if _is_plain(Path(tempfile.gettempdir())) else "/tmp") as folder:
        for name, target in targets.items():
            Path(folder, name).symlink_to(target, target.is_dir())
        yield Path(folder)


def _is_plain(path: Path) -> bool:
    return all(re.fullmatch(r"[\w .,=+~@()'-]+", part) and not part.endswith(".__lock") for part in path.parts[1:])


def _checkpointer() -> "Checkpointer":
    import orbax.checkpoint as ocp  # It takes a second, which a run without a folder is spared.

    # In a run over several processes only this one writes, so Orbax must not wait for the others.
    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)
