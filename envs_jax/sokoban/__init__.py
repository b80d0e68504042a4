"""Sokoban: push every box onto a target."""

from envs_jax.sokoban.files import read_levels
from envs_jax.sokoban.generator import Sokoban
from envs_jax.sokoban.levels import SokobanLevels
from envs_jax.sokoban.rules import BOX, FLOOR, MOVES, PLAYER, TARGET, WALL, State

__all__ = [
    "BOX",
    "FLOOR",
    "MOVES",
    "PLAYER",
    "TARGET",
    "WALL",
    "Sokoban",
    "SokobanLevels",
    "State",
    "read_levels",
]
