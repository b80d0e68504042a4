"""The HTML page about some runs, from their workdirs alone."""

import os
from collections.abc import Iterator, Sequence

from lamer_jax.config.files import flatten
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view.curves import Curves, summary
from lamer_jax.view.pages import render
from lamer_jax.view.transcript import OUTCOMES, Transcript

_MAX_TRIALS, _MAX_CHARACTERS = 400, 8 * 2**20  # of all runs together


def page(workdirs: Sequence[Workdir]) -> str:
    common = os.path.commonpath([os.path.dirname(f"/{w.absolute}") for w in workdirs])
    names = [os.path.relpath(f"/{w.absolute}", common) for w in workdirs]
    curves, trials, partial = [], [], False
    for name, workdir in zip(names, workdirs, strict=True):
        curves.append(Curves(name, flatten(workdir.config()), workdir.rows()))
        found, whole = _sample(workdir, 1 / len(workdirs))
        trials += [(name, trial) for trial in found]
        partial |= not whole
    choices = {
        "run": names,
        "environment": sorted({trial.environment for _, trial in trials} - {""}),
        "split": sorted({trial.split for _, trial in trials}),
        "step": sorted({trial.train_step for _, trial in trials}),
        "outcome": [o for o in OUTCOMES if any(trial.outcome == o for _, trial in trials)],
    }
    return render(
        "report.html", summary=summary(curves), trials=trials, partial=partial, choices=choices
    )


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
