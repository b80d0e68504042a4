"""MineSweeper's rules, its generator and its splits."""

import itertools
import random

import jax
import numpy as np
import pytest

from envs_jax import MineSweeper, minesweeper
from envs_jax.splits import in_split
from tests.helpers import plain

SPLITS = ("train", "validation", "test")


def resets(game, count, split="train", seed=0):
    keys = jax.random.split(jax.random.key(seed), count)
    return jax.device_get(jax.jit(jax.vmap(lambda key: game.reset(key, split)))(keys))


def board_of(states, i):
    return plain.Board.of(jax.tree.map(lambda x: x[i], states))


def layouts(states):
    return [tuple(np.flatnonzero(cells == minesweeper.MINE)) for cells in states.cells]


@pytest.mark.parametrize(
    ("size", "mines", "reward"),
    [(3, 2, "shaped"), (6, 3, "sparse"), (6, 3, "shaped"), (5, 20, "shaped"), (16, 12, "shaped")],
)
def test_random_play_follows_the_plain_rules(size, mines, reward):
    game, rng = MineSweeper(size, mines, reward), random.Random(0)
    states = resets(game, 40)
    boards = [board_of(states, i) for i in range(40)]
    step = jax.jit(jax.vmap(game.step))
    for _ in range(12):  # on past the end of most games
        actions = [rng.randrange(-2, size * size + 2) for _ in boards]
        states, rewards = jax.device_get(step(states, np.array(actions)))
        seen = np.array(list(".12345678*?"))[jax.vmap(game.observe)(states)]
        legal = np.asarray(jax.vmap(game.legal_actions)(states))
        for i, (board, action) in enumerate(zip(boards, actions, strict=True)):
            expected = board.click((action // size + 1, action % size + 1), reward == "shaped")
            assert rewards[i] == pytest.approx(expected)
            assert ["".join(row) for row in seen[i]] == board.rows()
            assert (states.done[i], states.won[i]) == (board.done, board.won)
            assert list(legal[i]) == [mark == "?" for mark in "".join(board.rows())]


def test_every_click_on_a_partly_open_board_follows_the_plain_rules():
    game, rng = MineSweeper(8, 6), np.random.default_rng(0)
    mines = rng.random((30, 64)) < np.linspace(0, 0.25, 30)[:, None]
    opened = (rng.random((30, 64)) < 0.2) & ~mines

    def click_each(mines, opened):
        start = game.from_layout(mines, opened)
        after, _ = jax.vmap(game.step, (None, 0))(start, np.arange(64))
        return start, jax.vmap(game.legal_actions)(after)

    starts, closed = jax.device_get(jax.jit(jax.vmap(click_each))(mines, opened))
    cells = list(itertools.product(range(1, 9), repeat=2))
    for i, (action, cell) in itertools.product(range(30), enumerate(cells)):
        board = board_of(starts, i)
        if cell not in board.opened:
            before, board.opened = board.opened, set()  # A flood passes through open cells.
            board.click(cell)
            board.opened |= before
        assert closed[i, action].tolist() == [cell not in board.opened for cell in cells]


@pytest.mark.parametrize(("size", "mines"), [(2, 1), (3, 1), (3, 7), (4, 1), (6, 3), (9, 40)])
def test_a_start_is_one_safe_click_and_never_finished(size, mines):
    states = resets(MineSweeper(size, mines), 200)
    assert not states.done.any()
    for i in range(200):
        board = board_of(states, i)
        assert len(board.mines) == mines and board.opened and not board.done
        fresh = plain.Board(size, board.mines, ())
        fresh.click(min(board.opened, key=board.mark))  # "." sorts first
        assert fresh.opened == board.opened


def test_splits_partition_the_layouts_and_each_is_drawn_uniformly():
    game = MineSweeper(4, 2)
    drawn = [layouts(resets(game, 6000, split, seed)) for seed, split in enumerate(SPLITS)]
    everything = sorted(layout for split in drawn for layout in set(split))
    assert everything == list(itertools.combinations(range(16), 2))
    for split in drawn:
        counts = np.unique(split, axis=0, return_counts=True)[1]
        assert np.abs(counts - counts.mean()).max() < 5 * counts.mean() ** 0.5


def test_the_held_out_set_does_not_change_between_releases():
    cells = np.array(list(itertools.combinations(range(25), 3)))
    every = np.eye(25, dtype=bool)[cells].any(1)
    assert [int(in_split(every, split).sum()) for split in SPLITS] == [1741, 280, 279]


def test_a_generator_out_of_draws_still_gives_a_task_of_the_split(monkeypatch, retraced):
    monkeypatch.setattr(minesweeper, "_MAX_DRAWS", 1)
    states = resets(MineSweeper(5, 3), 100, "test")
    assert in_split((states.cells == minesweeper.MINE).reshape(100, -1), "test").all()
    assert {len(layout) for layout in layouts(states)} == {3}


@pytest.mark.parametrize("settings", [(1, 1), (4, 0), (4, 15), (4, 16), (4, 2, "dense")])
def test_impossible_boards_are_refused(settings):
    with pytest.raises(ValueError, match=r"use|Choose"):
        MineSweeper(*settings)
