"""An evaluation on each environment of a run, as one row of metrics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lamer_jax.errors import LamerError
from lamer_jax.evaluation.exploration import Scores, with_intervals
from lamer_jax.evaluation.held_out import Keep, Play, held_out
from lamer_jax.evaluation.intervals import Outcomes
from lamer_jax.evaluation.overlap import Trained
from lamer_jax.experiment.environments import Member
from lamer_jax.experiment.mix import Mix
from lamer_jax.view.metric_names import prefixed
from lamer_jax.view.transcript import Transcript


def evaluate_all(
    mix: Mix,
    player: Play,
    step: int,
    progress: bool,
    report: Callable[[list[str]], Any],
    trained: Sequence[Trained] | None,
    keep: Keep | None = None,
) -> tuple[Scores, list[Transcript]]:
    """`held_out` for each."""
    found, some = {}, []
    for name, experiment in mix.experiments.items():
        found[name], trials = held_out(experiment, player, step, progress, report, trained, keep)
        some += trials
    return combined(found, mix.first.members), some


def combined(found: Mapping[str, Scores], members: Sequence[Member]) -> Scores:
    """Each one's metrics under its name. Those with no name are of all that the run trains on."""
    whole = found.get("") or _pooled([(m, found[m.name].outcomes) for m in members if m.trains])
    row = dict(whole.metrics)
    for name in filter(None, found):
        if f"eval/{name}/trials" in row:
            raise LamerError(
                f"{name} is the name of a suite and of a kind of task. Rename the suite."
            )
        row |= prefixed(found[name].metrics, name)
    return Scores(row, whole.outcomes)


def _pooled(parts: Sequence[tuple[Member, Outcomes]]) -> Scores:
    """A task that two environments share is one task. Ids that mean other tasks are kept apart."""
    environments, ids = [member.environment for member, _ in parts], []
    for ours, (_, part) in zip(environments, parts, strict=True):
        alike = [other.entry == ours.entry and other.shares_ids(ours) for other in environments]
        ids.append(part.tasks ^ np.uint64(alike.index(True)))
    tasks, which = np.unique(np.concatenate(ids), return_inverse=True)
    _, counts, won = map(np.concatenate, zip(*(part for _, part in parts), strict=True))
    outcomes = Outcomes(tasks, *(np.zeros((len(tasks), *x.shape[1:]), int) for x in (counts, won)))
    np.add.at(outcomes.trials, which, counts)
    np.add.at(outcomes.wins, which, won)
    trials = int(outcomes.trials.sum())
    row = {f"pass@{k}": int(wins) / trials for k, wins in enumerate(outcomes.wins.sum(0), 1)}
    return with_intervals(row | {"trials": trials}, outcomes)
