"""Boards as people write them."""

import re
import textwrap
from typing import Any

import numpy as np

from envs_jax import MineSweeper, SokobanLevels
from envs_jax.sokoban import BOX, TARGET
from envs_jax.sokoban.rules import XSB


def minesweeper(game: MineSweeper, text: str) -> Any:
    """* is a mine, ? a closed safe cell, and a dot or the cell's number an open one."""
    rows = ["".join(row.split()) for row in _rows(text)]
    if unknown := set("".join(rows)) - set(game.marks):
        raise ValueError(
            f"It has {min(unknown)!r}. Write * for a mine, ? for a closed cell, . for an open one."
        )
    if [*map(len, rows)] != [game.size] * game.size:
        raise ValueError(f"Give {game.size} rows of {game.size} cells (env.size).")
    cells = np.array([*map(list, rows)])
    if (mines := cells == "*").sum() != game.mines:
        raise ValueError(f"It has {mines.sum()} mine(s). Mark all {game.mines} (env.mines) with *.")
    state = game.from_layout(mines, ~mines & (cells != "?"))
    for (row, col), count in np.ndenumerate(np.reshape(state.cells, cells.shape)):
        if rows[row][col].isdigit() and int(rows[row][col]) != count:
            raise ValueError(f"The cell ({row + 1}, {col + 1}) has {count} mine(s) around it.")
    return state


def sokoban(game: Any, text: str) -> Any:
    """In XSB, or in the marks of the prompts."""
    rows = _rows(text)
    if "P" in text or "S" in text:
        rows = [row.replace(" ", "").translate(str.maketrans(game.marks, XSB)) for row in rows]
    board = SokobanLevels([rows]).boards[0]
    if (room := np.subtract(game.shape, board.shape)).min() < 0:
        raise ValueError(f"It is larger than the run's {game.shape[0]}x{game.shape[1]} (env.size).")
    counts = {game.boxes} if hasattr(game, "boxes") else {*map(_boxes, game.boards)}
    if game.exact and _boxes(board) not in counts:
        raise ValueError(f"It has {_boxes(board)} box(es), and the run's levels {sorted(counts)}.")
    walled = np.pad(board, [(0, more) for more in room], constant_values=XSB.index("#"))
    return game._begin(walled.ravel())


def _boxes(board: np.ndarray) -> int:
    return int((board & ~TARGET == BOX).sum())


def _rows(text: str) -> list[str]:
    """Without blank lines, a common indent, and the numbers that prompts put before rows."""
    lines = [re.sub(r"^\s*(Row )?\d+:", "", line) for line in text.splitlines() if line.strip()]
    return textwrap.dedent("\n".join(lines)).splitlines()
