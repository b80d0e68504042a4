"""Turns the text of a board into its picture."""

import re

import numpy as np

from envs_jax import tiles
from envs_jax.entries import find
from lamer_jax.config.games import GAMES
from lamer_jax.view.step import Step


def cells(env: str, board: str) -> np.ndarray | None:
    """Returns each cell's tile as int[rows, cols], or None if the board has no picture."""
    game = GAMES.get(env)
    if game is None or not (game.rules and game.tiles):
        return None
    marks = list(find(game.rules).marks)
    rows = [row.split(" ") for row in board.split("\n")]
    try:
        return np.array([[marks.index(mark) for mark in row] for row in rows])
    except ValueError:
        return None


def picture(env: str, board: str) -> np.ndarray | None:
    """Returns the board as uint8[height, width, 3], or None if it can only be shown as text."""
    grid = cells(env, board)
    if grid is None:
        return None
    make_tiles = find(str(GAMES[env].tiles))
    return tiles.draw(make_tiles(), grid)


def played_cell(step: Step) -> tuple[int, int] | None:
    """Returns the row and column that a valid step's action names, or None if it names none.

    A trial logged by version 0.1.0 has no parsed action, so the cell is read from the reply.
    """
    text = step.reply.rpartition("<action>")[2] if step.action is None else step.action
    match = re.match(r"\s*\(\s*([0-9]{1,2})\s*,\s*([0-9]{1,2})\s*\)", text)
    return (int(match[1]), int(match[2])) if match and step.valid else None
