"""Boards that a user writes."""

import numpy as np
import pytest

from envs_jax import MineSweeper, Sokoban
from lamer_jax import LamerError, load_config
from lamer_jax.algorithm.environments import open_environment
from lamer_jax.tasks import boards
from tests.helpers.boards import BOARD, SEEN


def test_a_board_reads_alike_however_it_is_spaced():
    game = MineSweeper(4, 2)
    numbered = "\r\n".join(f"Row {n}: {row}" for n, row in enumerate(BOARD.split("\n"), 1))
    for text in (BOARD, BOARD.replace(" ", "").replace("1", "."), f"\n{numbered}\n\n"):
        state = boards.minesweeper(game, text)
        assert [row[7:] for row in game.render_text(state).split("\n")] == SEEN.split("\n")
        assert np.flatnonzero(state.cells == 9).tolist() == [3, 8]
    game = Sokoban(6, 1)
    state = boards.sokoban(game, "\n  #####\n  #@$.#\n  #####\n")
    assert game.to_level(state) == ["######", "#@$.##", *["######"] * 4]
    assert game.to_level(boards.sokoban(game, game.render_text(state))) == game.to_level(state)
    assert game.step(state, 3)[0].won


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (BOARD.replace("1", "2"), r"\(2, 2\) has 1 mine"),
        (BOARD.replace("*", "?", 1), "Mark all 2"),
        (BOARD.replace("*", "x"), "unknown character 'x'"),
        (BOARD + "\n????", "4 rows of 4"),
        (BOARD.replace("?", "."), "over before"),
        (np.zeros((4, 4)), "ndarray is no start"),
        (MineSweeper(5, 2).from_layout(np.eye(5)), "of its size"),
    ],
)
def test_a_bad_board_is_refused_with_the_mend(start, message):
    config = load_config("minesweeper_tiny", {"env.size": 4, "env.mines": 2})
    with pytest.raises(LamerError, match=message):
        open_environment(config).written(start)
