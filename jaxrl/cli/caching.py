"""JAX's persistent cache of compiled programs, which the command line has on by default."""

import contextlib
import os
import sys
from pathlib import Path

_DEFAULTS = {"jax_persistent_cache_min_compile_time_secs": 0.1, "jax_compilation_cache_max_size": 2**30}


def turn_on() -> None:
    """Unless the user's own JAX variables say otherwise, or there is no folder to write in."""
    import jax

    if "JAX_COMPILATION_CACHE_DIR" in os.environ or not jax.config.values["jax_enable_compilation_cache"]:
        return
    try:
        home = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
        folder = Path(os.environ.get("XDG_CACHE_HOME") or home) / "jaxrl"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # What is in it gets executed.
        _note_last_uses(folder)
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        for name, value in (_DEFAULTS | {"jax_compilation_cache_dir": str(folder)}).items():
            if name.upper() not in os.environ:
                jax.config.update(name, value)


def _note_last_uses(folder: Path) -> None:
    """With a size limit, JAX writes nothing while any entry lacks its time of last use. Without one, it notes none."""
    for entry in folder.glob("*-cache"):
        if not (note := entry.with_name(entry.name.removesuffix("cache") + "atime")).exists():
            with contextlib.suppress(FileNotFoundError):  # Another command has evicted it.
                note.write_bytes(entry.stat().st_mtime_ns.to_bytes(8, "little"))
