"""The settings of short runs of `minesweeper_tiny`."""

from lamer_jax import load_config

ONE_STEP = {
    "train.steps": 1,
    "train.tasks": 2,
    "eval.tasks": 4,
    "trial.attempts": 1,
    "trial.turns": 1,
}


STEPS = 24
SETTINGS = {
    "train.steps": STEPS,
    "train.tasks": 4,
    "eval.every": 8,
    "eval.tasks": 40,
    "checkpoint.every": 3,
    "log.trials_every": 5,
}
CONFIG = load_config("minesweeper_tiny", SETTINGS)
