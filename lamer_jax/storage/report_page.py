"""The HTML page about some runs, from their workdirs alone."""

import os
from collections.abc import Iterator, Sequence

from lamer_jax.config.files import flatten
from lamer_jax.errors import printable
from lamer_jax.storage.workdir import Workdir, arm_of
from lamer_jax.view import pages
from lamer_jax.view.runs import Logged, arms_of
from lamer_jax.view.series import chart_data
from lamer_jax.view.summary import all_settings, summary
from lamer_jax.view.transcript import Transcript

MAX_RUNS = 256
_MAX_TRIALS, _MAX_CHARACTERS = 400, 8 * 2**20  # of all runs together


def page(workdirs: Sequence[Workdir]) -> str:
    common = os.path.commonpath([os.path.dirname(f"/{w.absolute}") for w in workdirs])
    runs, experiments, trials, partial = [], [], [], False
    for workdir in workdirs:
        name, config = printable(os.path.relpath(f"/{workdir.absolute}", common)), workdir.config()
        runs.append(Logged(name, flatten(config), workdir.rows()))
        experiments.append(repr([arm_of(config), workdir.digests()]))
        found, whole = _sample(workdir, 1 / len(workdirs))
        trials += [(name, trial) for trial in found]
        partial |= not whole
    arms = arms_of(runs, experiments)
    return pages.render(
        "report.html",
        summary=summary(arms),
        settings=[all_settings(arm) for arm in arms],
        curves=pages.packed(chart_data(arms)),
        trials=pages.packed([_entry(*each) for each in trials]),
        count=len(trials),
        partial=partial,
        envs=sorted({trial.env for _, trial in trials}),
        scripts=pages.scripts(),
    )


def _entry(run: str, trial: Transcript) -> dict[str, str]:
    """For `viewer.js`. Only an evaluation meets the same `task` again."""
    phase = "train" if trial.split == "train" else "eval"
    place = trial.environment, trial.train_step, phase, trial.task, trial.trial
    task = trial.environment, trial.split, trial.task, trial.task_id, trial.trial
    return {
        "id": ".".join(map(str, [run, *filter(str, place)])),
        "run": run,
        "environment": trial.environment,
        "phase": phase,
        "step": str(trial.train_step),
        "outcome": trial.outcome,
        "task": repr(task) * (phase == "eval"),
        "html": pages.render("trial.html", trial=trial, run=run),
    }


def _sample(workdir: Workdir, share: float) -> tuple[list[Transcript], bool]:
    """Trials from all over the run, the latest first, and whether those are all."""
    found: list[Transcript] = []
    size, whole = 0, True
    for trial in (t for step in _spread(workdir.trial_steps()) for t in workdir.transcripts(step)):
        size += sum(len(s.prompt) + len(s.reply) + 3 * len(s.after) for s in trial.steps)
        if found and (len(found) >= share * _MAX_TRIALS or size > share * _MAX_CHARACTERS):
            whole = False
            break
        found.append(trial)
    return sorted(found, key=lambda trial: -trial.train_step), whole


def _spread(steps: list[int]) -> Iterator[int]:
    """The last, the first, and then the middles of ever smaller gaps."""
    yield from dict.fromkeys([*steps[-1:], *steps[:1]])
    gaps = [(0, len(steps) - 1)]
    for low, high in gaps:
        if high - low > 1:
            yield steps[middle := (low + high) // 2]
            gaps += [(middle, high), (low, middle)]
