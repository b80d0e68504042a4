"""Games written as pure JAX functions, which take and return arrays."""

import importlib
from typing import TYPE_CHECKING, Any

from envs_jax.splits import Split, in_split

if TYPE_CHECKING:
    from envs_jax import minesweeper, players, probes, sokoban
    from envs_jax.auto_reset import AutoReset
    from envs_jax.game import BoardGame, Game, MarkedGame
    from envs_jax.minesweeper import MineSweeper
    from envs_jax.sokoban import Sokoban, SokobanLevels

__all__ = [
    "AutoReset",
    "BoardGame",
    "Game",
    "MarkedGame",
    "MineSweeper",
    "Sokoban",
    "SokobanLevels",
    "Split",
    "in_split",
    "minesweeper",
    "players",
    "probes",
    "sokoban",
]

# The module that defines each name. These modules are imported on first use, because they import
# JAX, which would cost each worker of a text environment time and memory.
_LAZY_MODULES = {
    "AutoReset": "auto_reset",
    "BoardGame": "game",
    "Game": "game",
    "MarkedGame": "game",
    "MineSweeper": "minesweeper",
    "Sokoban": "sokoban",
    "SokobanLevels": "sokoban",
}


def __getattr__(name: str) -> Any:
    """Imports a public name or submodule when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _LAZY_MODULES:
        module = importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}")
        return getattr(module, name)
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
