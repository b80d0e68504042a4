"""Tells whether a board of sliding tiles can be solved within a number of moves."""

import functools
import itertools
from collections.abc import Sequence

_MOST_MOVES_4X4 = 80  # that a solvable board can need

Board = tuple[int, ...]  # row by row, with 0 for the gap


def solvable(rows: Sequence[Sequence[int | None]], moves: int) -> bool:
    """Returns whether a board that is not solved yet is known to be solvable in `moves`."""
    size = len(rows)
    board = tuple(tile or 0 for row in rows for tile in row)
    if size <= 3:
        return 0 < _distances(size).get(board, 0) <= moves
    tiles = [tile for tile in board if tile]
    inversions = sum(a > b for a, b in itertools.combinations(tiles, 2))
    rows_above_the_last = size - 1 - board.index(0) // size
    has_solution = (inversions + rows_above_the_last) % 2 == 0  # the rule for an even size
    return size == 4 and moves >= _MOST_MOVES_4X4 and has_solution


@functools.cache
def _distances(size: int) -> dict[Board, int]:
    """Returns the fewest moves for each solvable board, by a search from the solved one."""
    boards = [(*range(1, size * size), 0)]
    distances = {boards[0]: 0}
    for board in boards:  # grows until no new board turns up
        gap = board.index(0)
        row, column = divmod(gap, size)
        for r, c in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
            if 0 <= r < size and 0 <= c < size:
                moved = list(board)
                moved[gap], moved[r * size + c] = moved[r * size + c], 0
                if tuple(moved) not in distances:
                    distances[tuple(moved)] = distances[board] + 1
                    boards.append(tuple(moved))
    return distances
