"""Decides whether the code that a workdir's config names may be imported.

A workdir can come from anyone. Its code is imported only if the user names it too, has run it on
this machine before, or says that they trust it. A file inside the workdir must be named.
"""

import contextlib
import hashlib
import importlib.machinery
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lamer_jax.config import Config
from lamer_jax.config.hooks import CODE_KEYS, HOOKS
from lamer_jax.errors import LamerError

# The keys whose code is imported to list tasks, to evaluate, and to train.
OF_TASKS = tuple(key for key in CODE_KEYS if key.startswith("env."))
OF_EVALUATION = ("env.entry", *(key for key, hook in HOOKS.items() if hook.in_evaluation))
OF_TRAINING = CODE_KEYS


class Code(NamedTuple):
    """A class or function that a config names."""

    key: str
    entry: str
    arguments: str  # what an environment is given


def named_by(configs: Iterable[Config], keys: Iterable[str] = OF_TRAINING) -> Iterator[Code]:
    """Yields the user's code that those keys name, in configs of one environment each."""
    for config in configs:
        for key in keys:
            entry = config.get(key)
            if not entry or ":" not in entry or (key == "optim.function" and _is_optax(entry)):
                continue
            arguments = str(config.get("env.args")) if key in OF_TASKS else ""
            yield Code(key, entry, arguments)


def remember(configs: Iterable[Config]) -> None:
    """Records in the user's cache that they have run the code that these configs name."""
    with contextlib.suppress(OSError):  # Without a record, the user is asked to trust it.
        for code in named_by(configs):
            marker = _marker_file(code)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def check(stored: Iterable[Code], workdir: os.PathLike | str, trusted: bool) -> None:
    """Raises an error unless all the code that only the config of `workdir` names may run."""
    for code in stored:
        module, _, _ = code.entry.partition(":")
        if _is_inside(module, Path(workdir).resolve()):
            raise LamerError(
                f"The config of {workdir} names {code.entry}, which is in a file inside that "
                "workdir. If you have read the file and want to run it, give "
                f"--config.{code.key}={code.entry}, or move the file out of the workdir."
            )
        if not trusted and not _marker_file(code).exists():
            raise LamerError(
                f"The config of {workdir} would run the code {code.entry} ({code.key}), which you "
                "have not run with these arguments on this machine. If you trust this code, give "
                "--trust-remote-code, or trust_remote_code=True in Python."
            )


def _is_optax(entry: str) -> bool:
    return entry.startswith(("optax:", "optax.contrib:"))


def _marker_file(code: Code) -> Path:
    """Returns the file whose existence records that the user has run `code`.

    Its name does not depend on where the workdir is, so a run can be moved.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    digest = hashlib.sha256(json.dumps(code).encode()).hexdigest()
    return cache / "lamer-jax-own-code" / digest


def _is_inside(module: str, folder: Path) -> bool:
    """Returns whether importing a module would run a file in `folder`. Nothing is imported."""
    search_path = [*sys.path, os.getcwd()]
    for name in module.split("."):
        places = [Path(place, name) for place in search_path]
        stems = [stem for place in places for stem in (place, place / "__init__")]
        for suffix in importlib.machinery.all_suffixes():
            files = (Path(f"{stem}{suffix}") for stem in stems)
            if any(file.exists() and file.resolve().is_relative_to(folder) for file in files):
                return True
        search_path = [str(place) for place in places if place.is_dir()]
    return False
