"""From a board in words to its picture."""

import numpy as np

from envs_jax import MineSweeper, Sokoban, tiles

_GAMES = {
    "minesweeper": (MineSweeper.marks, tiles.minesweeper),
    "sokoban": (Sokoban.marks, tiles.sokoban),
}


def picture(env: str, board: str) -> np.ndarray | None:
    """uint8[height, width, 3], or None for what can only be shown as text."""
    if env not in _GAMES:
        return None
    marks, table = _GAMES[env]
    try:
        cells = [[list(marks).index(mark) for mark in row.split(" ")] for row in board.split("\n")]
        return tiles.draw(table(), np.array(cells))
    except ValueError:
        return None
