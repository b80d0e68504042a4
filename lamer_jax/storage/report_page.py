"""The HTML page about some runs, from their workdirs alone."""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lamer_jax.config.comparing import arm_of
from lamer_jax.config.overrides import flatten
from lamer_jax.errors import printable
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view import pages
from lamer_jax.view.comparison import Comparison
from lamer_jax.view.metric_groups import grouped
from lamer_jax.view.runs import Logged, arms_of
from lamer_jax.view.series import chart_data, series_of
from lamer_jax.view.summary import all_settings, summary
from lamer_jax.view.transcript import Transcript

MAX_RUNS = 256
# Limits on the trials that a page shows, for all of its runs together.
_MAX_TRIALS = 400
_MAX_CHARACTERS = 8 * 2**20


def page(
    workdirs: Sequence[Workdir],
    comparisons: Sequence[Comparison] = (),
    labels: Mapping[str, str] | None = None,
) -> str:
    """Returns an HTML page with the runs' summary, settings, curves and a sample of trials.

    The page opens with the `comparisons` of any studies, and then needs no workdirs. `labels` has
    a study's names for the arms of its runs, by `Workdir.absolute`.
    """
    values = _about_runs(workdirs, labels or {}) if workdirs else {"envs": []}
    if len(comparisons) == 1:
        values["title"] = comparisons[0].title
    elif comparisons:
        values["title"] = f"Report on {len(comparisons)} studies"
    return pages.render(
        "report.html",
        comparisons=comparisons,
        has_runs=bool(workdirs),
        scripts=pages.scripts(),
        **values,
    )


def _about_runs(workdirs: Sequence[Workdir], labels: Mapping[str, str]) -> dict[str, Any]:
    """Reads the runs, and returns the values that the template `report.html` shows of them."""
    common = os.path.commonpath([os.path.dirname(f"/{workdir.absolute}") for workdir in workdirs])
    runs = []
    experiments = []
    trials = []
    partial = False
    for workdir in workdirs:
        name = printable(os.path.relpath(f"/{workdir.absolute}", common))
        config = workdir.config()
        label = printable(labels.get(workdir.absolute, ""))
        runs.append(Logged(name, flatten(config), workdir.rows(), label))
        experiments.append(repr([arm_of(config), workdir.digests()]))
        sample, is_complete = _sample(workdir, 1 / len(workdirs))
        trials += [(name, trial) for trial in sample]
        partial |= not is_complete
    arms = arms_of(runs, experiments)
    series_by_arm = [series_of(arm) for arm in arms]
    groups, constants = grouped(arms, series_by_arm)
    group_by_metric = {metric: group.key for group in groups for metric in group.metrics}
    subject = ", ".join(arm.name for arm in arms) if len(arms) <= 2 else f"{len(runs)} runs"
    return {
        "title": f"Report on {subject}",
        "summary": summary(arms),
        "settings": [all_settings(arm) for arm in arms],
        "groups": groups,
        "constants": constants,
        "curves": pages.packed(chart_data(arms, series_by_arm, group_by_metric)),
        "trials": pages.packed([_entry(run, trial) for run, trial in trials]),
        "count": len(trials),
        "partial": partial,
        "envs": sorted({trial.env for _, trial in trials}),
    }


def _entry(run: str, trial: Transcript) -> dict[str, str]:
    """Returns a trial as `trials.js` reads it.

    `task` is empty for a training trial, because only an evaluation meets the same task again.
    """
    phase = "train" if trial.split == "train" else "eval"
    place = trial.environment, trial.train_step, phase, trial.task, trial.trial
    task = trial.environment, trial.split, trial.task, trial.task_id, trial.trial
    id_parts = [str(part) for part in place if part != ""]
    return {
        "id": ".".join([run, *id_parts]),
        "run": run,
        "environment": trial.environment,
        "phase": phase,
        "step": str(trial.train_step),
        "title": f"Task {trial.task or 'of your own'}, trial {trial.trial}",
        "outcome": trial.outcome,
        "attempts": ", ".join(trial.endings),
        "task": repr(task) if phase == "eval" else "",
        "html": pages.render("trial.html", trial=trial, run=run),
    }


def _sample(workdir: Workdir, share: float) -> tuple[list[Transcript], bool]:
    """Returns trials from all over the run, the latest first, and whether those are all.

    `share` is the fraction of the page's limits that this run may use.
    """
    sample: list[Transcript] = []
    size = 0
    is_complete = True
    steps = _spread(workdir.trial_steps())
    for trial in itertools.chain.from_iterable(map(workdir.transcripts, steps)):
        size += sum(len(s.prompt) + len(s.reply) + 3 * len(s.after) for s in trial.steps)
        if sample and (len(sample) >= share * _MAX_TRIALS or size > share * _MAX_CHARACTERS):
            is_complete = False
            break
        sample.append(trial)
    return sorted(sample, key=lambda trial: -trial.train_step), is_complete


def _spread(steps: list[int]) -> Iterator[int]:
    """Yields each step once: the last, the first, and then the middles of ever smaller gaps."""
    if not steps:
        return
    yield steps[-1]
    if steps[0] != steps[-1]:
        yield steps[0]
    gaps = deque([(0, len(steps) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            yield steps[middle]
            gaps.extend([(middle, high), (low, middle)])
