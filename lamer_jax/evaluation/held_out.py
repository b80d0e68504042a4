"""Scores a player on held-out tasks."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lamer_jax import console
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.review import Report, review
from lamer_jax.errors import Diverged
from lamer_jax.evaluation import exploration, overlap, reply_checks, transcripts
from lamer_jax.evaluation.exploration import Scores
from lamer_jax.evaluation.players import Player
from lamer_jax.evaluation.swapped_memory import MemoryPool
from lamer_jax.evaluation.totals import totals
from lamer_jax.rollout import metrics
from lamer_jax.rollout.attempts import Attempts
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks.failures import NoScore
from lamer_jax.view.transcript import Transcript

# Takes the environment, a batch of [trials, 1, steps], the step, and the first trial's number.
Keep = Callable[[BoundEnvironment, Trials, int, int], None]


def held_out(
    env: BoundEnvironment,
    player: Player,
    step: int,
    progress: bool,
    report: Report,
    trained: Sequence[overlap.Trained] | None,
    keep: Keep | None = None,
) -> tuple[Scores, list[Transcript]]:
    """Plays `eval.trials_per_task` trials on each task. Returns the scores and some trials.

    `trained` are the tasks of the model's run, or None if they are unknown.
    """
    config = env.config
    settings = config.eval
    batch = env.eval_batch
    attempts = config.trial.attempts
    swapped = settings.memory == "swapped"

    def play(
        overrides: Callable[[int], MemoryOverride] | None,
    ) -> Iterator[tuple[int, Trials, Any]]:
        """Yields the first trial's number, the trials and their memories, for each batch."""
        all_failed = True
        unplayed = 0
        for first in range(0, settings.trials, batch):
            trials, memories = player.play(
                env, step, first, overrides(first) if overrides else None
            )
            # A short last batch is played in full, so that one program serves, and then cut.
            trials = Trials._make(field[: settings.trials - first] for field in trials)
            last = first + batch >= settings.trials
            review(env, trials, report, alone=last and all_failed)
            all_failed &= bool((trials.failed | trials.raised).any(-1).all())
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
    pool = MemoryPool(env)
    records = []
    remarks: set[int] = set()
    short_swaps = 0
    shown: list[Transcript] = []
    total = 2 * settings.trials if swapped else settings.trials
    with console.progress_bar(
        progress, total=total, desc="eval", unit="trial", leave=False, delay=5
    ) as bar:
        if swapped:
            # An ordinary evaluation comes first, to collect the memories that are swapped in.
            for _, trials, memories in play(lambda _: pool.unused()):
                pool.add(trials, memories)
        for first, trials, _ in play(None if settings.memory == "own" else pool.overrides):
            sums.update(totals(env, trials, attempts))
            remarks |= metrics.distinct_remarks(trials)
            if step == first == 0:
                reply_checks.warn(env, trials)
            records.append(Attempts.of(trials, attempts))
            if keep:
                keep(env, trials, step, first)
            if swapped:
                short_swaps += pool.short(first, trials)
            wanted = config.log.trials - len(shown)
            shown += transcripts.of_evaluation(env, trials, step, wanted, first)
    record = Attempts(*map(np.concatenate, zip(*records, strict=True)))
    row = metrics.summarise(dict(sums) | {"distinct_reflections": len(remarks)})
    reply_checks.suggest_no_wins(env, record)
    if swapped:
        row["short_swaps"] = short_swaps
    scores = exploration.scores(row, record, env.tasks.evaluated, settings, env.game.has_wins)
    trained_tasks = overlap.count(scores.outcomes.tasks, env.tasks, trained, step)
    return scores._replace(metrics=scores.metrics | {"eval/trained_tasks": trained_tasks}), shown
