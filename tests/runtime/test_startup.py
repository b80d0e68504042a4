"""A run starts even if its attention kernel cannot."""

import dataclasses

from lamer_jax import load_config, train
from lamer_jax.algorithm import placement
from tests.helpers.decoder import CUDNN


def test_a_run_whose_kernel_cannot_start_says_why_and_trains(tmp_path, monkeypatch, capsys):
    """This machine has no cuDNN, so here the real call fails."""
    monkeypatch.setattr(placement, "choose_kernels", lambda *_: dataclasses.replace(CUDNN))
    settings = {"train.steps": 1, "train.tasks": 2, "trial.turns": 2, "eval.every": None}
    config = load_config("minesweeper_tiny", settings | {"log.report": False})
    row = train(config, tmp_path, progress=False)[-1]
    said = capsys.readouterr().err
    assert "falls back on plain attention (cuDNN failed its check for the rollout: " in said
    assert row["train/logprob_gap"] < 1e-4 and row["train/grad_norm"] > 0
