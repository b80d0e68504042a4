"""Reads boards that people write as text."""

import re
import textwrap
from typing import Any

import numpy as np

from envs_jax import MineSweeper, SokobanLevels
from envs_jax.sokoban import BOX, TARGET
from envs_jax.sokoban.rules import XSB


def minesweeper(game: MineSweeper, text: str) -> Any:
    """Returns the MineSweeper state that `text` shows, or raises a `ValueError`.

    In the text, * is a mine, ? is a closed safe cell, and a dot or the cell's number is an open
    cell.
    """
    rows = ["".join(row.split()) for row in _rows(text)]
    unknown = set("".join(rows)) - set(game.marks)
    if unknown:
        raise ValueError(
            f"It contains the unknown character {min(unknown)!r}. Write * for a mine, ? for a "
            "closed cell, . for an open one."
        )
    if [len(row) for row in rows] != [game.size] * game.size:
        raise ValueError(f"Give {game.size} rows of {game.size} cells (env.size).")
    cells = np.array([list(row) for row in rows])
    mines = cells == "*"
    if mines.sum() != game.mines:
        raise ValueError(f"It has {mines.sum()} mine(s). Mark all {game.mines} (env.mines) with *.")
    state = game.from_layout(mines, ~mines & (cells != "?"))
    for (row, col), count in np.ndenumerate(np.reshape(state.cells, cells.shape)):
        if rows[row][col].isdigit() and int(rows[row][col]) != count:
            raise ValueError(
                f"The cell ({row + 1}, {col + 1}) has {count} mine(s) around it, but shows "
                f"{rows[row][col]}."
            )
    return state


def sokoban(game: Any, text: str) -> Any:
    """Returns the Sokoban state that `text` shows, or raises a `ValueError`.

    The text is in the XSB format, or uses the marks of the prompts. A board that is smaller than
    the game's is padded with walls.
    """
    rows = _rows(text)
    if "P" in text or "S" in text:
        rows = [row.replace(" ", "").translate(str.maketrans(game.marks, XSB)) for row in rows]
    board = SokobanLevels([rows]).boards[0]
    padding = np.subtract(game.shape, board.shape)
    if padding.min() < 0:
        raise ValueError(
            f"It is larger than the run's {game.shape[0]}x{game.shape[1]} cells (env.size)."
        )
    if hasattr(game, "boxes"):
        box_counts = {game.boxes}
    else:
        box_counts = {_count_boxes(level) for level in game.boards}
    boxes = _count_boxes(board)
    if game.exact and boxes not in box_counts:
        raise ValueError(
            f"It has {boxes} box(es), but the number of boxes in the run's levels is one of "
            f"{sorted(box_counts)}."
        )
    walled = np.pad(board, [(0, cells) for cells in padding], constant_values=XSB.index("#"))
    return game._begin(walled.ravel())


def _count_boxes(board: np.ndarray) -> int:
    return int((board & ~TARGET == BOX).sum())


def _rows(text: str) -> list[str]:
    """Returns a board's rows, without blank lines, a common indent or a prompt's row numbers."""
    lines = [re.sub(r"^\s*(Row )?\d+:", "", line) for line in text.splitlines() if line.strip()]
    return textwrap.dedent("\n".join(lines)).splitlines()
