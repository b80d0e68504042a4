"""Finds a user's code by its name."""

import importlib
import importlib.util
import os
import sys
from typing import Any


def find(entry: str) -> Any:
    """Returns the object that `module:name` names, from Python's path or else the current folder.

    Raises a `ValueError` if the entry is malformed or cannot be imported.
    """
    module, _, name = entry.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        raise ValueError(
            f"{entry!r} names no class or function. Use the form module:name. For a class Maze in "
            "my_env.py, write my_env:Maze."
        )
    # Add the current folder only when the module needs it, because from then on any library's
    # optional import would look there too.
    is_installed = module.partition(".")[0] in sys.modules or _is_on_the_path(module)
    if not is_installed and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        fix = "Install the module, or run the command in the folder that holds it."
        if module == "__main__":
            fix = (
                "It was defined in a notebook or a script. Run that definition first, and continue "
                "in the same notebook or script."
            )
        raise ValueError(f"Cannot import {entry}: {error}. {fix}") from None


def _is_on_the_path(module: str) -> bool:
    spec = importlib.util.find_spec(module.partition(".")[0])
    return spec is not None and spec.origin is not None
