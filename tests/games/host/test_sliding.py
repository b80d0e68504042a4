"""Which sliding puzzles can be solved."""

import itertools

from envs_jax.host.suites import sliding


def test_a_sliding_puzzle_is_kept_only_if_it_can_be_won():
    two = [[board[:2], board[2:]] for board in itertools.permutations([1, 2, 3, None])]
    assert sum(sliding.solvable(board, 6) for board in two) == 11  # Half of 24, less the solved one
    hardest = [[8, 6, 7], [2, 5, 4], [3, None, 1]]
    assert sliding.solvable(hardest, 31) and not sliding.solvable(hardest, 30)
    rows = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, None], [13, 14, 15, 12]]
    assert sliding.solvable(rows, 80) and not sliding.solvable([[2, 1, 3, 4], *rows[1:]], 80)
