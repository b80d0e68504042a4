"""`lamer play`. A person who types a model's replies must meet the model's prompts and rewards."""

import dataclasses
import io

import pytest
from PIL import Image

from lamer_jax import LamerError, Run, load_config
from lamer_jax.cli.main import main
from lamer_jax.tools.play import ByHand, Unplayable
from tests.helpers.short_run import SETTINGS
from tests.helpers.text_envs import COUNTER

slow = pytest.mark.slow
WORDS = {"trial.turns": 2, "trial.attempts": 2}
# A return is not known before the trial ends.
LATER = "reply", "step_return", "later_return"


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("minesweeper_tiny", SETTINGS),
        pytest.param("minesweeper_tiny", COUNTER | {"trial.memory": "both"}, marks=slow),
        pytest.param("sokoban_tiny", {}, marks=slow),
        pytest.param("minesweeper_smol", WORDS, marks=slow),
    ],
)
@pytest.mark.slow
def test_a_person_meets_what_the_model_met(preset, settings, small_folder):
    settings = settings | ({"model.name": small_folder} if settings is WORDS else {})
    config = load_config(preset, settings)
    with Run(config) as run:
        trial = max(map(run.play, range(1, 5)), key=lambda trial: len(trial.steps))
    assert any(step.turn is None for step in trial.steps)
    with ByHand(config, trial.task) as game:
        for step in trial.steps:
            assert not game.done
            if settings.get("model.name") and step.turn is None:
                # A remark of random bytes does not survive being decoded.
                game.reply(" look left")
                assert "look left\n" in game.prompt
                return
            typed = game.reply(step.reply)
            assert typed.log_prob is typed.entropy is None
            assert (
                dataclasses.replace(typed, **{name: getattr(step, name) for name in LATER}) == step
            )
        assert game.done and game.transcript.outcome == trial.outcome


def test_typing_is_forgiven_and_a_slip_costs_no_turn():
    with ByHand(load_config("minesweeper_tiny", SETTINGS), 1) as game:
        for typed in ("", "1", "1 2 3", "é", "<action>"):
            with pytest.raises(Unplayable):
                game.reply(typed)
        rows = [row.split() for row in game.board.splitlines()]
        assert len(game.actions) == game.board.count("?")
        r, c = next((r + 1, c + 1) for r in range(5) for c in range(5) if rows[r][c] != "?")
        spellings = f"{r} {c}", f" {r},{c}\r", f"({r}, {c})", f"so <action>({r},{c})</action>"
        for turn, typed in enumerate(spellings, 1):
            step = game.reply(typed)
            assert (step.turn, step.reply) == (turn, f"<action>({r}, {c})</action>")


def test_a_remark_needs_no_leading_space_and_a_refusal_lists_the_symbols():
    with ByHand(load_config("signpost_tiny", {"trial.memory": "note"}), 1) as game:
        game.reply("sign")
        with pytest.raises(Unplayable, match=r"(?s)no symbols.* orange .* sign "):
            game.reply("purple rain")
        assert game.reply("orange").valid
        assert "remark: orange" in game.prompt


def test_a_text_environment_offers_its_actions_and_its_failure_is_one_line():
    faults = {"env.args": {"faults": dict.fromkeys("4567", "raise")}}
    with ByHand(load_config("minesweeper_tiny", COUNTER | faults), 1) as game:
        assert game.actions == ["a", "b"] and game.reply("b").reward == 1
        with pytest.raises(LamerError, match="failed with: KeyError"):
            game.reply("a")


def test_the_command_plays_until_the_input_ends_and_saves_a_gif(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("?\nnonsense\n9 9\n"))
    assert main(["play", "--config=minesweeper_tiny", f"--gif={tmp_path / 'a.gif'}"]) == 0
    output = capsys.readouterr().out
    assert "  | act:" in output and "(5, 5)" in output and "That is no action." in output
    assert "## Attempt 1, turn 2" in output and output.endswith("Task 1, trial 1: not won.\n")
    assert Image.open(tmp_path / "a.gif").n_frames >= 2
