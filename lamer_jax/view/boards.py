"""From a board in words to its picture."""

import numpy as np

from envs_jax import tiles
from envs_jax.entries import find
from lamer_jax.config.games import GAMES


def picture(env: str, board: str) -> np.ndarray | None:
    """uint8[height, width, 3], or None for what can only be shown as text."""
    if (game := GAMES.get(env)) is None or not (game.rules and game.tiles):
        return None
    marks, table = find(game.rules).marks, find(game.tiles)
    try:
        cells = [[list(marks).index(mark) for mark in row.split(" ")] for row in board.split("\n")]
        return tiles.draw(table(), np.array(cells))
    except ValueError:
        return None
