"""A run notices that it has diverged, or that it has nothing to learn from."""

import numpy as np
import pytest

import lamer_jax
from lamer_jax import LamerError, Run, load_config
from lamer_jax.cli.main import main
from lamer_jax.training import health
from tests.helpers import fakes
from tests.helpers.commands import saved


def test_the_last_sound_checkpoint_outlasts_weights_that_diverge(faked_in_tmp_path):
    config = fakes.config({"checkpoint.every": 1, "checkpoint.keep": 1, "eval.every": None})
    with Run(config, "run", progress=False) as run:
        for _ in range(4):
            run.update(run.rollout())
        with pytest.raises(LamerError, match="has diverged"):
            for _ in range(3):  # The weights of step 4 give no finite gradient.
                run.update(trials := run.rollout(), np.where(trials.live, np.nan, 0))
    assert 3 in saved("run")
    lamer_jax.train(config, "sound", progress=False)
    assert saved("sound") == [12]


SHORT = {"train.steps": 4, "train.tasks": 2, "eval.tasks": 8, "trial.turns": 2}
SHORT |= {"checkpoint.every": 1, "checkpoint.keep": 1, "env.reward": "shaped"}


@pytest.mark.slow
def test_a_diverged_run_stops_fails_and_saves_nothing(tmp_path, capsys):
    flags = [f"--config.{k}={v}" for k, v in (SHORT | {"optim.learning_rate": 1e6}).items()]
    assert main(["train", "--config=minesweeper_tiny", f"--workdir={tmp_path}", *flags]) == 2
    errors = capsys.readouterr().err
    assert "has diverged at step 1" in errors and "Lower optim.learning_rate" in errors
    assert not list((tmp_path / "checkpoints").iterdir()) and "\r" not in errors


@pytest.mark.parametrize(
    ("figures", "cause"),
    [((0, 0), "no trial earns a reward"), ((1, 10), "won at once"), ((0, -3), "all score alike")],
)
def test_a_run_with_no_advantage_says_so_and_why(figures, cause):
    row = dict(zip(("train/pass@1", "train/reward"), figures, strict=True))
    row |= {"train/largest_weight": 1, "train/zero_advantage": 1.0}
    for preset, steps in (("webshop_smol", [4, 40]), ("minesweeper_tiny", [10, 100])):
        watch = health.Health(load_config(preset).last_step)
        said = {step: "".join(watch.check(row | {"step": step})) for step in range(1, 150)}
        assert [step for step in said if said[step]] == steps and cause in said[steps[0]]
    watch = health.Health(load_config("minesweeper_tiny").last_step, [row] * 9)
    assert not list(watch.check(row | {"step": 10, "train/zero_advantage": 0.9}))
