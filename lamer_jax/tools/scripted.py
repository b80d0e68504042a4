"""`lamer eval --player`: scripted players on the very tasks of a model's evaluation."""

from typing import Any

import numpy as np

from lamer_jax import console
from lamer_jax.config import Config
from lamer_jax.evaluation import exploration
from lamer_jax.experiment.environments import list_tasks, open_environment
from lamer_jax.view.caveats import caveats


def evaluate_player(config: Config, name: str) -> dict[str, Any]:
    """The metrics of `evaluate` that do not concern a language model."""
    return scores(config, name).metrics


def scores(config: Config, name: str) -> exploration.Scores:
    environment = open_environment(config)
    environment.check_player(name)
    environment.check_data(config.prompt)
    for note in environment.notes():
        console.say(note)
    tasks, settings = list_tasks(config, environment), config.eval
    keys = tasks.eval_keys(np.arange(settings.trials) // settings.trials_per_task)
    batch = max(config.train.trials, config.rollout.lanes)
    attempts = environment.play(name, keys, config.seed, batch)

    played = attempts.path[:, 0] != 0
    passes = np.logical_or.accumulate(attempts.won[played], -1).mean(0)
    row: dict[str, Any] = {f"pass@{k}": float(share) for k, share in enumerate(passes, 1)}
    row |= {"trials": int(played.sum()), "failed_trials": int((~played).sum())}
    found = exploration.scores(row, attempts, tasks.evaluated, settings)
    for caveat in caveats(found.metrics):
        console.say(caveat)
    return found
