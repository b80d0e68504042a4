"""Held-out evaluation: turning it off, and how it counts failed trials."""

import json

import pytest

from lamer_jax import LamerError, evaluate, report, train
from lamer_jax.algorithm.environments import list_tasks, open_environment
from lamer_jax.cli.main import main
from tests.helpers import fakes
from tests.helpers.doors import doors
from tests.helpers.text_envs import DOORS


def test_failures_are_counted_alike_for_a_player_and_a_model(capfd):
    """The ninth task is a last batch by itself. Whatever the environment prints is no result."""
    nine = {"eval.tasks": 9, "train.tasks": 1}
    config = doors(nine, tests=9)
    every = list_tasks(config, open_environment(config)).evaluated
    last = 1000 + open_environment(config).ids(range(1000, 1009)).tolist().index(every[-1])
    settings = DOORS | nine
    del settings["train.microbatch_tokens"]
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    flags.append(f"--config.env.args={{tests: 9, broken: [{last}]}}")
    for who in ([], ["--player=RandomPlayer"]):
        assert main(["eval", "--config=minesweeper_tiny", *flags, *who]) == 0
        out, err = capfd.readouterr()
        counts = [
            json.loads(out)[f"eval/{n}"] for n in ("trials", "failed_trials", "distinct_tasks")
        ]
        assert counts == [9, 1, 9] and "A new game!" in err and "The hinge broke" in err
        assert "raised in 1 of 9 trials" in err and "only 9 distinct task(s)" in err


@pytest.mark.slow
@pytest.mark.parametrize("limit", [2, 100])
@pytest.mark.parametrize(
    "score", [evaluate, lambda config: evaluate(config, player="RandomPlayer")]
)
def test_too_many_failures_or_nothing_else_end_an_evaluation(score, limit):
    config = doors(
        {"env.max_failures": limit, "train.tasks": 1}, tests=4, broken=[*range(1000, 1004)]
    )
    with pytest.raises(LamerError, match=r"failed in \d trials .* hinge broke"):
        score(config)


def test_evaluation_can_be_turned_off(faked, tmp_path, capsys):
    for steps in (5, 12):
        rows = train(fakes.config({"eval.every": None, "train.steps": steps}), tmp_path / "a")
    assert [row["step"] for row in rows] == list(
        range(13)
    ) and "Warn" not in capsys.readouterr().err
    assert not any(key.startswith("eval/") for row in rows for key in row)
    assert report(tmp_path / "a", tmp_path / "a.html").exists()
    assert main(["eval", f"--workdir={tmp_path / 'a'}", "--step=best"]) == 2
    assert "Train with checkpoint.best set" in capsys.readouterr().err
