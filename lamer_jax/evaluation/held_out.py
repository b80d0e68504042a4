"""Held-out pass@k."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lamer_jax import console
from lamer_jax.distributed import hosts
from lamer_jax.errors import Diverged
from lamer_jax.evaluation import exploration, overlap
from lamer_jax.evaluation.exploration import Scores
from lamer_jax.evaluation.swapped_memory import MemoryPool
from lamer_jax.experiment import out_of_memory, transcripts
from lamer_jax.experiment.programs import Experiment
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout import metrics
from lamer_jax.rollout.attempts import Attempts
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.sizes import RolloutSizes
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks.failures import NoScore
from lamer_jax.view.transcript import Transcript

# (experiment, step, the first trial's number, overrides) -> a batch's [trials, 1] on the host and,
# with overrides, their memories
Play = Callable[[Experiment, int, int, MemoryOverride | None], tuple[Trials, Any]]
# (experiment, a batch's [trials, 1], step, the first trial's number)
Keep = Callable[[Experiment, Trials, int, int], None]


def sampled(model: Decoder) -> Play:
    """By the compiled rollout."""

    def play(
        experiment: Experiment, step: int, first: int, overrides: MemoryOverride | None
    ) -> tuple[Trials, Any]:
        def run(sizes: RolloutSizes) -> tuple[Trials, Any]:
            if overrides is None:
                return hosts.fetch(experiment.eval_rollout(model, step, first)), None
            return hosts.fetch(experiment.eval_rollout_with_memory(model, step, first, overrides))

        return out_of_memory.retried(experiment, lambda: experiment.sizes.evaluation, run)

    return play


def held_out(
    experiment: Experiment,
    player: Play,
    step: int,
    progress: bool,
    report: Callable[[list[str]], Any],
    trained: Sequence[overlap.Trained] | None,
    keep: Keep | None = None,
) -> tuple[Scores, list[Transcript]]:
    """Plays `eval.trials_per_task` trials on each task. Returns the scores and some trials.

    `trained` are the tasks of the model's run, or None if they are unknown.
    """
    config, batch = experiment.config, experiment.eval_batch
    settings, attempts = config.eval, config.trial.attempts
    swapped = settings.memory == "swapped"

    def play(
        overrides: Callable[[int], MemoryOverride] | None,
    ) -> Iterator[tuple[int, Trials, Any]]:
        none_left, unplayed = True, 0
        for first in range(0, settings.trials, batch):
            trials, memories = player(
                experiment, step, first, overrides(first) if overrides else None
            )
            # A short last batch is played in full, so that one program serves, and then cut.
            trials = Trials._make(field[: settings.trials - first] for field in trials)
            last = first + batch >= settings.trials
            experiment.review(trials, report, alone=last and none_left)
            none_left &= bool((trials.failed | trials.raised).any(-1).all())
            unplayed += int(trials.failed.any(-1).sum())
            if not np.isfinite(trials.log_probs).all():
                raise Diverged(
                    f"The model of step {step} gives probabilities that are not finite, so it has "
                    "no score. Take an earlier checkpoint, or lower optim.learning_rate."
                )
            bar.update(len(trials.failed))
            yield first, trials, memories
        if unplayed:
            raise NoScore(unplayed, settings.trials)

    sums: collections.Counter = collections.Counter()
    pool, records, short = MemoryPool(experiment), [], 0
    some: list[Transcript] = []
    total = settings.trials * (1 + swapped)
    with console.progress_bar(
        progress, total=total, desc="eval", unit="trial", leave=False, delay=5
    ) as bar:
        for _, trials, memories in play(lambda _: pool.unused()) if swapped else ():
            pool.add(trials, memories)
        for first, trials, _ in play(None if settings.memory == "own" else pool.overrides):
            sums.update(experiment.totals(trials, attempts))
            records.append(Attempts.of(trials, attempts))
            if keep:
                keep(experiment, trials, step, first)
            short += pool.short(first, trials) if swapped else 0
            wanted = config.log.trials - len(some)
            some += transcripts.of_evaluation(experiment, trials, step, wanted, first)
    record = Attempts(*map(np.concatenate, zip(*records, strict=True)))
    row = metrics.summarise(dict(sums)) | ({"short_swaps": short} if swapped else {})
    scores = exploration.scores(row, record, experiment.tasks.evaluated, settings)
    count = overlap.count(scores.outcomes.tasks, experiment.tasks, trained, step)
    return scores._replace(metrics=scores.metrics | {"eval/trained_tasks": count}), some
