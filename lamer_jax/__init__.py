"""LaMer in JAX: a language agent learns to explore first and exploit later."""

import importlib
from typing import TYPE_CHECKING, Any

from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.run.config_files import load_config

if TYPE_CHECKING:
    from lamer_jax.run.evaluation import evaluate
    from lamer_jax.run.export import export
    from lamer_jax.run.trainer import train

__all__ = ["Config", "LamerError", "evaluate", "export", "load_config", "train"]

# These import JAX, which takes seconds that `--help` and a config error should not wait for.
_LAZY = {
    "evaluate": "lamer_jax.run.evaluation",
    "export": "lamer_jax.run.export",
    "train": "lamer_jax.run.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
