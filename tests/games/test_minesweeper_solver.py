"""The solver against values worked out on paper, and against players of the real game."""

import jax
import numpy as np
import pytest

from envs_jax import MineSweeper, players
from envs_jax.minesweeper_solver import best, myopic


@pytest.mark.parametrize("solve", [best, myopic])
def test_a_board_on_which_numbers_tell_nothing(solve):
    """On 2x2 every safe cell shows the number of mines, so only hitting a mine reveals one."""
    np.testing.assert_allclose(solve(MineSweeper(2, 1), turns=2), [1 / 3, 1, 1])
    np.testing.assert_allclose(solve(MineSweeper(2, 1), turns=1), [0, 0, 0])
    np.testing.assert_allclose(solve(MineSweeper(2, 2), turns=1), [1 / 3, 2 / 3, 1])


def test_the_optima_bound_a_good_player_of_the_real_game():
    game = MineSweeper(3, 3)
    most, greedy = best(game, turns=3, attempts=2), myopic(game, turns=3, attempts=2)
    assert most[0] < greedy[0] and most[1] > greedy[1]
    played = players.pass_at_k(
        players.PosteriorPlayer(game), jax.random.key(0), steps=3, trials=8192, split="all"
    )
    assert played[0] < greedy[0] + 0.015 and played[1] < most[1] + 0.015
    # With many attempts, both win just the tasks that three clicks can win.
    assert played[2] - 0.015 < best(game, turns=3, attempts=4)[-1] < played[2] + 0.06


def test_impossible_problems_are_refused():
    with pytest.raises(ValueError, match="at least 1"):
        myopic(MineSweeper(2, 1), turns=-1)
    with pytest.raises(ValueError, match="7,140 layouts"):
        best(MineSweeper(6, 3), turns=7)
