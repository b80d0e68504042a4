"""Keeps compiled programs on disk, so that a restart does not wait for the compiler."""

import contextlib
import os
import uuid
from collections.abc import Iterator

import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from lamer_jax.distributed import hosts
from lamer_jax.errors import first_line


@contextlib.contextmanager
def cached_in(folder: str | None) -> Iterator[None]:
    """Leaves JAX as it was afterwards, and does nothing if JAX has a cache already.

    The cache is never in the workdir: it holds machine code, and workdirs get passed around.
    """
    theirs = jax.config.values["jax_compilation_cache_dir"]
    if folder is None or any(hosts.gather(bool(theirs))) or not _usable(folder):
        yield
        return
    settings = {"jax_compilation_cache_dir": os.path.expanduser(folder)}
    if "://" in folder:  # XLA's own caches for GPUs would be put there too, and need a disk.
        settings["jax_persistent_cache_enable_xla_caches"] = "none"
    before = {name: jax.config.values[name] for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(before)


def _usable(folder: str) -> bool:
    """Only process 0 writes to the cache, so it helps only if every process sees that folder."""
    name = hosts.gather(f".probe-{uuid.uuid4()}")[0]

    def probe() -> epath.Path:
        return epath.Path(folder).expanduser() / name

    def write() -> None:
        probe().parent.mkdir(parents=True, exist_ok=True)
        probe().write_text("")

    try:
        hosts.on_leader(write)()
        with hosts.together():
            seen = probe().exists()
        shared = all(hosts.gather(seen))
        hosts.on_leader(probe().unlink)()
        fault = None if shared else f"the hosts do not share {folder}"
    except Exception as error:  # A bucket's libraries raise many kinds.
        fault = first_line(error)
    if fault:
        hosts.say(
            f"Compiled programs are not kept: {fault}. Set cluster.compilation_cache to a folder "
            "or a bucket that all hosts can write to, or to null."
        )
    return fault is None


def _apply(settings: dict[str, str]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
