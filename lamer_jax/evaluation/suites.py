"""An evaluation on each environment of a run, as one row of metrics."""

from collections.abc import Mapping, Sequence

import numpy as np

from lamer_jax.algorithm.bound import Environments
from lamer_jax.algorithm.environments import Member
from lamer_jax.algorithm.review import Report
from lamer_jax.errors import LamerError
from lamer_jax.evaluation.exploration import Scores, with_intervals
from lamer_jax.evaluation.held_out import Keep, held_out
from lamer_jax.evaluation.intervals import Outcomes
from lamer_jax.evaluation.overlap import Trained
from lamer_jax.evaluation.players import Player
from lamer_jax.view.metric_names import prefixed
from lamer_jax.view.transcript import Transcript


def evaluate_all(
    environments: Environments,
    player: Player,
    step: int,
    progress: bool,
    report: Report,
    trained: Sequence[Trained] | None,
    keep: Keep | None = None,
) -> tuple[Scores, list[Transcript]]:
    """Has a player play the evaluation of each environment. Returns the scores and some trials."""
    scores = {}
    shown = []
    for env in environments:
        scores[env.name], trials = held_out(env, player, step, progress, report, trained, keep)
        shown += trials
    return combined(scores, environments.members), shown


def combined(scores: Mapping[str, Scores], members: Sequence[Member]) -> Scores:
    """Joins the environments' scores into one row, with each one's metrics under its name.

    The metrics without a name are those of all environments that the run trains on.
    """
    overall = scores.get("")
    if overall is None:
        trained = [(member, scores[member.name].outcomes) for member in members if member.trains]
        overall = _pooled(trained)
        overall.metrics.update(_pooled_successes([scores[member.name] for member, _ in trained]))
    row = dict(overall.metrics)
    for name in scores:
        if not name:
            continue
        if f"eval/{name}/trials" in row:
            raise LamerError(
                f"{name} is the name of both a suite in eval.suites and a kind of task, so their "
                "metrics would have the same names. Rename the suite."
            )
        row |= prefixed(scores[name].metrics, name)
    return Scores(row, overall.outcomes)


def _pooled_successes(parts: Sequence[Scores]) -> dict[str, float]:
    """Returns each `eval/success@n` over the trials of the environments that have wins."""
    rows = [part.metrics for part in parts if "eval/success@1" in part.metrics]
    names = [name for name in rows[0] if name.startswith("eval/success@")] if rows else []
    trials = [row["eval/trials"] for row in rows]
    return {name: float(np.average([row[name] for row in rows], weights=trials)) for name in names}


def _pooled(parts: Sequence[tuple[Member, Outcomes]]) -> Scores:
    """Returns pass@k and its interval over the trials of several environments.

    A task that two environments share is one task. Equal ids that mean different tasks are kept
    apart. Environments without wins are left out, and if all are such, it returns return@k.
    """
    parts = [(member, part) for member, part in parts if member.game.has_wins] or parts
    games = [member.game for member, _ in parts]
    ids = []
    for member, part in parts:
        game = member.game
        same_ids = [other.entry == game.entry and other.shares_ids(game) for other in games]
        # Environments that share their ids get the same salt: the index of the first of them.
        ids.append(part.tasks ^ np.uint64(same_ids.index(True)))
    _, trials_by_task, wins, returns = zip(*(part for _, part in parts), strict=True)
    outcomes = Outcomes(
        tasks=np.concatenate(ids),
        trials=np.concatenate(trials_by_task),
        wins=np.concatenate(wins),
        returns=None if games[0].has_wins else np.concatenate(returns),
    ).merged()
    trials = int(outcomes.trials.sum())
    name = "pass" if games[0].has_wins else "return"
    row = {f"{name}@{k}": total.item() / trials for k, total in enumerate(outcomes.sums.sum(0), 1)}
    return with_intervals(row | {"trials": trials}, outcomes)
