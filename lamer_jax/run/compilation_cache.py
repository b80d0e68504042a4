"""Keeps compiled programs on disk, so that a restart does not wait for the compiler."""

import contextlib
import sys
from collections.abc import Iterator

import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from lamer_jax.errors import first_line


@contextlib.contextmanager
def cached_in(folder: str | None) -> Iterator[None]:
    """Leaves JAX as it was afterwards, and does nothing if JAX has a cache already.

    The cache is never in the workdir: it holds machine code, and workdirs get passed around.
    """
    if folder is None or jax.config.values["jax_compilation_cache_dir"] or not _usable(folder):
        yield
        return
    _use(str(epath.Path(folder).expanduser()))
    try:
        yield
    finally:
        _use(None)


def _usable(folder: str) -> bool:
    try:
        epath.Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
    except Exception as error:  # A bucket's library raises many kinds.
        print(
            f"Compiled programs are not kept: {first_line(error)}. "
            "Set cluster.compilation_cache to a folder that can be written, or to null.",
            file=sys.stderr,
        )
        return False
    return True


def _use(folder: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()
