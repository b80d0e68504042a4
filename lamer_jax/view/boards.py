"""From a board in words to its picture."""

import re

import numpy as np

from envs_jax import tiles
from envs_jax.entries import find
from lamer_jax.config.games import GAMES
from lamer_jax.view.step import Step


def cells(env: str, board: str) -> np.ndarray | None:
    """int[rows, cols]: each one's tile. None for what can only be shown as text."""
    if (game := GAMES.get(env)) is None or not (game.rules and game.tiles):
        return None
    marks = list(find(game.rules).marks)
    try:
        return np.array([[marks.index(m) for m in row.split(" ")] for row in board.split("\n")])
    except ValueError:
        return None


def picture(env: str, board: str) -> np.ndarray | None:
    """uint8[height, width, 3]"""
    found = cells(env, board)
    return None if found is None else tiles.draw(find(str(GAMES[env].tiles))(), found)


def played_cell(step: Step) -> tuple[int, int] | None:
    """The row and column that its action names. A trial of version 0.1.0 has only the reply."""
    text = step.reply.rpartition("<action>")[2] if step.action is None else step.action
    found = re.match(r"\s*\(\s*([0-9]{1,2})\s*,\s*([0-9]{1,2})\s*\)", text)
    return (int(found[1]), int(found[2])) if found and step.valid else None
