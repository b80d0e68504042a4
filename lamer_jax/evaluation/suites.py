"""An evaluation on each environment of a run, as one row of metrics."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from lamer_jax.errors import LamerError
from lamer_jax.evaluation.exploration import Scores, with_intervals
from lamer_jax.evaluation.held_out import held_out
from lamer_jax.evaluation.intervals import Outcomes
from lamer_jax.experiment.environments import Member
from lamer_jax.experiment.mix import Mix
from lamer_jax.model.decoder import Decoder
from lamer_jax.tasks.identities import Tasks
from lamer_jax.view.metric_names import prefixed
from lamer_jax.view.transcript import Transcript


def evaluate_all(
    mix: Mix,
    model: Decoder,
    step: int,
    progress: bool,
    report: Callable[[list[str]], Any],
    trained: Sequence[Tasks] | Literal["own"] | None = "own",
) -> tuple[Scores, list[Transcript]]:
    """`held_out` for each."""
    found, some = {}, []
    for name, experiment in mix.experiments.items():
        found[name], trials = held_out(experiment, model, step, progress, report, trained)
        some += trials
    return combined(found, mix.first.members), some


def combined(found: Mapping[str, Scores], members: Sequence[Member]) -> Scores:
    """Each one's metrics under its name. Those with no name are of all that the run trains on."""
    whole = found.get("") or _pooled({m.name: found[m.name].outcomes for m in members if m.trains})
    row = dict(whole.metrics)
    for name in filter(None, found):
        if f"eval/{name}/trials" in row:
            raise LamerError(
                f"{name} is the name of a suite and of a kind of task. Rename the suite."
            )
        row |= prefixed(found[name].metrics, name)
    return Scores(row, whole.outcomes)


def _pooled(parts: Mapping[str, Outcomes]) -> Scores:
    """Text environments number their tasks alike, so the ids are salted with the names."""
    salted = [p._replace(tasks=p.tasks ^ zlib.crc32(name.encode())) for name, p in parts.items()]
    joined = Outcomes(*map(np.concatenate, zip(*salted, strict=True)))
    outcomes = Outcomes(*(field[np.argsort(joined.tasks)] for field in joined))
    trials = int(outcomes.trials.sum())
    row = {f"pass@{k}": int(wins) / trials for k, wins in enumerate(outcomes.wins.sum(0), 1)}
    return with_intervals(row | {"trials": trials}, outcomes)
