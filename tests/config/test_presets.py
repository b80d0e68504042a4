"""The presets, as shipped. The first notebook's test checks that `minesweeper_tiny` learns."""

import pytest

from lamer_jax import load_config, train
from lamer_jax.algorithm.build import assemble
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    first_update,
)

pytestmark = pytest.mark.heavy


@pytest.mark.slow
def test_the_tiny_model_learns_sokoban_in_a_quarter_of_its_steps(tmp_path):
    config = load_config("sokoban_tiny", {"train.steps": 150, "eval.every": 150})
    rows = train(config, tmp_path, progress=False)
    assert rows[-1]["eval/pass@3"] >= max(3 * 0.065, rows[0]["eval/pass@3"] + 0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "attention"),
    [("minesweeper_smol", "auto"), ("minesweeper_smol", "plain"), ("sokoban_smol", "auto")],
)
def test_smollm2_takes_a_training_step_with_masks_at_temperature_0_7(preset, attention):
    settings = {"train.trials_per_task": 2, "train.minibatch_trials": 2, "trial.attempts": 2}
    settings |= {"trial.turns": 1, "train.microbatch_tokens": 1024, "sampling.temperature": 0.7}
    algorithm = assemble(load_config(preset, settings | {"model.attention": attention}))
    model = first_params(algorithm)
    trials = batch_at(algorithm, model, 1)
    assert trials.reflection.any() and trials.valid[trials.live].all()
    _, metrics = first_update(algorithm, model, trials)
    assert metrics["logprob_gap"] < 1e-3 and metrics["grad_norm"] > 0
