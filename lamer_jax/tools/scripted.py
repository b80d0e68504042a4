"""`lamer eval --player`: scripted players on the very tasks of a model's evaluation."""

from typing import Any

import numpy as np

from lamer_jax import console
from lamer_jax.config import Config
from lamer_jax.evaluation import exploration
from lamer_jax.evaluation.suites import combined
from lamer_jax.experiment.environments import Member, environment_notes, open_members, playable
from lamer_jax.view.caveats import caveats


def evaluate_player(config: Config, name: str) -> dict[str, Any]:
    """The metrics of `evaluate` that do not concern a language model."""
    return scores(config, name).metrics


def scores(config: Config, name: str) -> exploration.Scores:
    members = open_members(config)
    for member in members:  # before any has played
        member.environment.check_player(name)
    members = [playable(member) for member in members]
    for note in environment_notes(members):
        console.say(note)
    found = combined({member.name: _played(member, name) for member in members}, members)
    for caveat in caveats(found.metrics):
        console.say(caveat)
    return found


def _played(member: Member, name: str) -> exploration.Scores:
    _, config, environment, tasks, _ = member
    settings = config.eval
    keys = tasks.eval_keys(np.arange(settings.trials) // settings.trials_per_task)
    batch = max(config.train.trials, config.rollout.at_once)
    attempts = environment.play(name, keys, config.seed, batch)

    passes = np.logical_or.accumulate(attempts.won, -1).mean(0)
    row: dict[str, Any] = {f"pass@{k}": float(share) for k, share in enumerate(passes, 1)}
    row |= {"trials": settings.trials, "failed_trials": environment.raised_on_player}
    row["cut_replies"] = 0.0  # A script gives its actions directly.
    return exploration.scores(row, attempts, tasks.evaluated, settings)
