"""Runs' metrics as charts and as a table."""

import io
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lamer_jax.config import mix
from lamer_jax.view.caveats import TASK_KEYS, caveats
from lamer_jax.view.metric_names import of_environment
from lamer_jax.view.pages import data_url

_COLOURS, _DASHES = list(TABLEAU_COLORS.values()), ("solid", "dashed", "dotted")
MAX_RUNS = len(_COLOURS) * len(_DASHES)
_POINTS = 100  # a longer curve is drawn as the means of this many stretches
_METRICS = (
    *("eval/repeated_mistakes", "train/reward", "train/entropy", "train/loss", "train/kl"),
    *("train/value_loss", "train/grad_norm", "train/logprob_gap", "train/invalid_turns"),
    *("train/dropped_groups", "time/trials_per_second"),
)


class Curves(NamedTuple):
    """Of one run."""

    name: str
    settings: dict[str, Any]
    rows: list[dict[str, Any]]

    @property
    def attempts(self) -> int:
        return self.settings["trial.attempts"]

    @property
    def evaluated(self) -> dict[str, Any]:
        """The latest such row, or an empty one."""
        return next((row for row in reversed(self.rows) if "eval/pass@1" in row), {})

    def by_environment(self) -> list["Curves"]:
        """Itself, and then each of its mix and its suites as if that were a run."""
        found = [self]
        for name, _, own in (e for key in mix.LISTS for e in mix.read(key, self.settings[key])):
            rows = [of_environment(row, name) for row in self.rows]
            found.append(Curves(f"{self.name}: {name}", self.settings | own, rows))
        return found

    def points(self, metric: str) -> np.ndarray:
        """float[2, points]: steps and values."""
        found = [(r["step"], r[metric]) for r in self.rows if type(r.get(metric)) in (int, float)]
        if len(found) > _POINTS:
            found = [part.mean(0) for part in np.array_split(np.array(found), _POINTS)]
        return np.array(found, float).reshape(-1, 2).T


def summary(runs: Sequence[Curves]) -> dict[str, Any]:
    """What the template `summary.html` shows."""
    varied = [key for key in runs[0].settings if len({run.settings[key] for run in runs}) > 1]
    parts = [part for run in runs for part in run.by_environment()]
    ks = range(1, max(part.attempts for part in parts) + 1)
    table = [
        {
            "name": run.name,
            "colour": _style(i)["color"],
            "dashes": _style(i)["linestyle"],
            "cells": [
                run.rows[-1]["step"] if run.rows else "",
                run.evaluated.get("step", ""),
                f"{run.evaluated.get('eval/trials', 0):,} ({run.settings['eval.split']})",
                *(_with_interval(run.evaluated, k) for k in ks),
            ],
        }
        for i, run in enumerate(parts)
    ]
    return {
        "heads": ["step", "evaluated at", "trials", *(f"pass@{k}, %" for k in ks)],
        "table": table,
        "varied": {key: [run.settings[key] for run in runs] for key in varied},
        "unlike": [key for key in varied if key.startswith(TASK_KEYS)],
        "caveats": [f"{run.name}: {text}" for run in runs for text in _caveats(run)],
        "charts": list(_charts(parts)),
        "points": _POINTS,
    }


def _caveats(run: Curves) -> Iterator[str]:
    yield from caveats(run.evaluated)
    for name, what in (
        ("failed_trials", "training trials failed"),
        ("skipped_updates", "updates were skipped"),
    ):
        # A step has the count for its environment, or for the run, or the same one twice.
        counts = (
            [v or 0 for k, v in row.items() if k.endswith(f"/{name}") and k[:6] == "train/"]
            for row in run.rows
        )
        if count := sum(max(each, default=0) for each in counts):
            yield f"{count} {what}."


def _with_interval(row: dict[str, Any], k: int) -> str:
    values = [row.get(f"eval/pass{end}@{k}") for end in ("", "_low", "_high")]
    if not all(type(value) is float for value in values):
        return ""
    return "{:.1f} [{:.1f}, {:.1f}]".format(*100 * np.array(values))


def _charts(runs: Sequence[Curves]) -> Iterator[tuple[str, str]]:
    """The title and the URL of each that has a point."""
    lasts = sorted({run.attempts for run in runs} | {1}, reverse=True)
    for metric in [f"eval/pass@{k}" for k in lasts]:
        yield from _chart(metric, "step", [_with_band(run, metric) for run in runs])
    by_attempt = [
        [(k, run.evaluated.get(f"eval/pass@{k}")) for k in range(1, run.attempts + 1)]
        for run in runs
    ]
    lines = [
        np.array([p for p in line if type(p[1]) is float]).reshape(-1, 2).T for line in by_attempt
    ]
    yield from _chart("eval/pass@k, at the latest evaluation", "attempts k", lines)
    for metric in (*(f"train/pass@{k}" for k in lasts), *_METRICS):
        yield from _chart(metric, "step", [run.points(metric) for run in runs])


def _with_band(run: Curves, metric: str) -> np.ndarray:
    line, *bounds = (run.points(metric.replace("@", f"{end}@")) for end in ("", "_low", "_high"))
    return np.vstack([line, *(b[1] for b in bounds if b.shape == line.shape)])


def _chart(title: str, across: str, lines: Sequence[np.ndarray]) -> Iterator[tuple[str, str]]:
    """A line is float[2 or 4, points]: x, y and perhaps the bounds of a band."""
    if not any(line.size for line in lines):
        return
    figure = Figure(figsize=(4, 2.4))
    axes = figure.add_axes((0.16, 0.19, 0.8, 0.73))
    for i, (x, y, *band) in enumerate(lines):
        axes.plot(x, y, marker="o" if len(x) < 20 else None, markersize=3, **_style(i))
        if len(band) == 2:
            axes.fill_between(x, *band, color=_style(i)["color"], alpha=0.2, linewidth=0)
    axes.set_xlabel(across)
    if re.search("pass@|repeated|per_second", title):
        axes.update_datalim([(0, 0)], updatex=False)
        axes.set_ylim(0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    yield title, data_url("svg+xml", svg.getvalue())


def _style(number: int) -> dict[str, Any]:
    dashes, colour = divmod(number, len(_COLOURS))
    return {"color": _COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}
