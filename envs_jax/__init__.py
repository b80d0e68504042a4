"""Games as pure JAX functions: arrays in, arrays out."""

from envs_jax import minesweeper, players, sokoban
from envs_jax.auto_reset import AutoReset
from envs_jax.game import BoardGame, Game, Split
from envs_jax.minesweeper import MineSweeper
from envs_jax.sokoban import Sokoban, SokobanLevels

__all__ = [
    "AutoReset",
    "BoardGame",
    "Game",
    "MineSweeper",
    "Sokoban",
    "SokobanLevels",
    "Split",
    "minesweeper",
    "players",
    "sokoban",
]
