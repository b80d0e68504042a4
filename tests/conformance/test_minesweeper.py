"""MineSweeper against recordings of the authors' code."""

import functools
import json

import jax
import numpy as np
import pytest

from envs_jax import MineSweeper
from lamer_jax.text.minesweeper import MineSweeperText
from lamer_jax.text.wording import Phrasing

MARKS = np.array(list(".12345678*?"))


@functools.cache
def rules(size, mines):
    game = MineSweeper(size, mines, "shaped")
    return (
        game,
        jax.jit(game.step),
        MineSweeperText(game, 7, Phrasing(reasoning=True, symbolic=False)),
    )


@pytest.fixture(scope="module")
def cases(recordings):
    lines = (recordings / "minesweeper_transitions.jsonl").read_text("utf-8-sig").splitlines()
    cases = [json.loads(line) for line in lines if line.strip()]
    assert cases
    return cases


def opening(case):
    game, _, _ = rules(case["size"], case["num_mines"])
    mines = np.zeros((game.size, game.size), bool)
    mines[tuple(np.array(case["mines"]).T - 1)] = True
    opened = np.array([list(row) for row in case["opening_board"]]) != "?"
    return game.from_layout(mines, opened)


def shown(game, state):
    return ["".join(row) for row in MARKS[np.asarray(game.observe(state))]]


def test_openings_and_their_text(cases):
    for case in cases:
        game, _, text = rules(case["size"], case["num_mines"])
        state = opening(case)
        assert shown(game, state) == case["opening_board"]
        assert game.render_text(state) == case["text_rendering"]
        choices = zip(text.observation_slots, text.observe(state).tolist(), strict=True)
        assert "".join(slot[i] for slot, i in choices) == case["text_rendering"] + "\n"


def test_transitions(cases):
    for case in cases:
        game, step, text = rules(case["size"], case["num_mines"])
        for sequence in case["sequences"]:
            state = opening(case)
            for recorded in sequence["steps"]:
                written = "({},{})".format(*recorded["click"])
                parsed = functools.reduce(text.syntax.feed, written, text.syntax.start)
                state, reward = step(state, text.syntax.action(parsed))
                assert shown(game, state) == recorded["board"]
                assert float(reward) == pytest.approx(recorded["reward"], abs=1e-6)
                assert (state.done, state.won) == (recorded["done"], recorded["won"])


def test_openings_are_distributed_like_the_authors(recordings):
    stats = json.loads((recordings / "minesweeper_board_stats.json").read_text())
    states = jax.jit(jax.vmap(MineSweeper().reset))(jax.random.split(jax.random.key(0), 20_000))
    opened = np.asarray(~jax.vmap(MineSweeper().legal_actions)(states)).sum(1)
    standard_error = opened.std() / stats["n"] ** 0.5
    assert abs(opened.mean() - stats["cells_open_at_start_mean"]) < 3 * standard_error
