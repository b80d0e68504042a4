"""Boards that a user writes, and the probability of each action."""

import math

import numpy as np
import pytest

from envs_jax import MineSweeper, Sokoban
from lamer_jax import Agent, LamerError, Run, load_config
from lamer_jax.config.files import read_config
from lamer_jax.experiment.environments import open_environment
from lamer_jax.tasks import boards

BOARD = "? ? ? *\n? 1 ? ?\n* ? ? ?\n? ? ? ."
SEEN = BOARD.replace("*", "?")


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
        (BOARD.replace("*", "x"), "It has 'x'"),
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


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("pretrained", [False, True])
def test_the_probabilities_are_those_that_the_rollout_draws_from(
    tmp_path, small_folder, pretrained
):
    settings = {"env.size": 4, "env.mines": 2, "train.steps": 0, "eval.every": None}
    settings |= {"eval.temperature": 1, "checkpoint.keep_every": 1, "trial.memory": "trajectories"}
    settings |= {"trial.turns": 2, "trial.attempts": 2}
    if pretrained:  # Each action then has one spelling, of several tokens.
        settings |= {"model.name": small_folder, "reply.force_tags": True, "reply.max_tokens": 24}
        settings |= {"reply.reflection_tokens": 24}
    with Run(read_config("minesweeper_tiny", settings), tmp_path, progress=False) as run:
        trial = run.train().play(BOARD)
        assert trial.steps[0].before == SEEN and run.play(start=BOARD.split("\n")) == trial
    agent = Agent.load(tmp_path)
    for steps in trial.attempts:
        state = agent.board(BOARD)
        for step in steps:
            chances = agent.probabilities(state)
            assert len(chances) == step.before.count("?") and agent.probabilities(state) == chances
            if not pretrained:
                assert math.log(chances[step.action]) == pytest.approx(step.log_prob, abs=1e-4)
                entropy = -sum(p * math.log(p) for p in chances.values())
                assert entropy == pytest.approx(step.entropy, abs=1e-4)
            else:  # The sampler may cut a spelling into other tokens.
                assert (
                    math.log(chances[step.action]) > step.log_prob - 3
                    and len({*chances.values()}) > 2
                )
            state, _ = agent.step(state, agent.act(state, step.reply))
            assert agent.prompt == step.prompt
        agent.reflect(state)
