"""Keeps compiled programs on disk, so that a restart does not wait for the compiler."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from lamer_jax.distributed import hosts
from lamer_jax.errors import first_line


@contextlib.contextmanager
def cached_in(folder: str | None) -> Iterator[None]:
    """Keeps compiled programs in `folder` within the block, and then restores JAX's settings.

    It does nothing if `folder` is None or unusable, or if JAX has a cache already. The cache is
    never in the workdir: it holds machine code, and workdirs get passed around.
    """
    existing_cache = jax.config.values["jax_compilation_cache_dir"]
    if folder is None or any(hosts.gather(bool(existing_cache))) or not _usable(folder):
        yield
        return
    settings: dict[str, Any] = {
        "jax_compilation_cache_dir": os.path.expanduser(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,  # A start has dozens of small programs.
    }
    if "://" in folder:  # XLA's own caches for GPUs would be put there too, and need a disk.
        settings["jax_persistent_cache_enable_xla_caches"] = "none"
    before = {name: jax.config.values[name] for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(before)


def _usable(folder: str) -> bool:
    """Returns whether all processes share a writable `folder`, and tells the user if not.

    Only process 0 writes to the cache, so the cache helps only if every process sees the folder.
    """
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
        cause = None if shared else f"the hosts do not share {folder}"
    except Exception as error:  # A bucket's libraries raise many kinds.
        cause = first_line(error)
    if cause:
        hosts.say(
            f"Compiled programs are not kept: {cause}. Set cluster.compilation_cache to a folder "
            "or a bucket that all hosts can write to, or to null."
        )
    return cause is None


def _apply(settings: dict[str, Any]) -> None:
    """Updates JAX's config, and resets the cache so that it reads the new settings."""
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
