"""Finds a user's code by its name."""

import importlib
import importlib.util
import os
import sys
from typing import Any


def find(entry: str) -> Any:
    """Imports `module:name`, from Python's path or else from the current folder."""
    module, _, name = entry.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        raise ValueError(
            f"{entry!r} names no class or function. For Maze in my_env.py, write my_env:Maze."
        )
    # Only for a user's code: from then on, any library's optional import would look there too.
    is_installed = module.partition(".")[0] in sys.modules or _is_on_the_path(module)
    if not is_installed and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        mend = "Install the module, or run in its folder."
        if module == "__main__":
            mend = "It was defined in a notebook or a script: define it first, and go on there."
        raise ValueError(f"Cannot import {entry}: {error}. {mend}") from None


def _is_on_the_path(module: str) -> bool:
    spec = importlib.util.find_spec(module.partition(".")[0])
    return spec is not None and spec.origin is not None
