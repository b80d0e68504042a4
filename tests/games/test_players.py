"""The scripted players, against independent simulations."""

import itertools
import random

import jax
import numpy as np
import pytest

from envs_jax import MineSweeper, Sokoban, players
from tests.helpers import plain

pytestmark = pytest.mark.heavy

KEY = jax.random.key(0)


def plain_trial(rng, avoids):
    """The attempts that a random player needs on a random 5x5 board, or 4 if three fail."""
    start = plain.Board(5, (), ())
    start.mines = set(rng.sample(sorted(start.cells), 3))
    while not start.opened or start.done:
        start.opened = set()
        start.click(rng.choice(sorted(start.cells)))
    hit = set()
    for attempt in (1, 2, 3):
        board = start.copy()
        for _ in range(7):
            if not board.done:
                board.click(rng.choice(sorted(board.cells - board.opened - hit)))
        if board.won:
            return attempt
        hit |= board.opened & board.mines if avoids else set()
    return 4


@pytest.mark.slow
@pytest.mark.parametrize("player", [players.RandomPlayer, players.MineAvoider])
def test_random_players_score_like_plain_ones(player):
    rng = random.Random(0)
    needed = np.array([plain_trial(rng, player is players.MineAvoider) for _ in range(8192)])
    scores = players.pass_at_k(player(MineSweeper(5)), KEY, steps=7, trials=8192, split="all")
    np.testing.assert_allclose(scores, [(needed <= k).mean() for k in (1, 2, 3)], atol=0.02)


@pytest.mark.slow
def test_the_posterior_player_scores_like_an_independent_one():
    player = players.PosteriorPlayer(MineSweeper())
    scores = players.pass_at_k(player, KEY, steps=7, split="all")
    np.testing.assert_allclose(scores, [0.878, 0.917, 0.917], atol=0.03)


def test_the_posterior_player_opens_a_safest_cell():
    game = MineSweeper(4, 3)
    player = players.PosteriorPlayer(game)
    reset, act = jax.jit(game.reset), jax.jit(lambda s, key: player.act(player.begin(s), s, key))
    for key in jax.random.split(KEY, 15):
        board = plain.Board.of(state := reset(key))
        closed = sorted(board.cells - board.opened)
        layouts = [plain.Board(4, m, board.opened) for m in itertools.combinations(closed, 3)]
        layouts = [other.mines for other in layouts if other.rows() == board.rows()]
        risk = {cell: sum(cell in mines for mines in layouts) for cell in closed}
        row, col = divmod(int(act(state, key)), 4)
        assert risk[row + 1, col + 1] == min(risk.values())


def test_a_board_too_large_for_the_posterior_is_refused():
    with pytest.raises(ValueError, match="too many layouts"):
        players.PosteriorPlayer(MineSweeper(9, 10))


@pytest.mark.slow
def test_the_optimal_player_needs_just_the_shortest_solutions_moves():
    player = players.OptimalPlayer(Sokoban(min_solution=9, max_solution=9))
    assert players.pass_at_k(player, KEY, steps=9, trials=64).tolist() == [1, 1, 1]
    assert players.pass_at_k(player, KEY, steps=8, trials=64).tolist() == [0, 0, 0]
