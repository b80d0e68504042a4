"""The tables of a report: the latest scores with their caveats, and the settings."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from lamer_jax.view.caveats import TASK_KEYS, caveats
from lamer_jax.view.runs import Arm, Logged, nearest_preset


def summary(arms: Sequence[Arm]) -> dict[str, Any]:
    """What the template `summary.html` shows."""
    varied = [key for key in arms[0].settings if len({arm.settings[key] for arm in arms}) > 1]
    parts = [(arm, part) for arm in arms for part in arm.by_environment()]
    ks = range(max(part.settings["trial.attempts"] for _, part in parts), 0, -1)
    table = [
        {
            "arm": part,
            "cells": [
                *(_score(part, f"eval/pass@{k}") for k in ks),
                _listed([run.evaluated.get("eval/trials") for run in part.runs]),
                part.settings["eval.split"],
                _listed([run.evaluated.get("step") for run in part.runs]),
                _listed([run.rows[-1]["step"] for run in arm.runs if run.rows]),
                part.settings["seed"],
            ],
        }
        for arm, part in parts
    ]
    facts = ["eval/trials", "eval.split", "evaluated at", "step", "seed"]
    return {
        "heads": [*(f"eval/pass@{k}" for k in ks), *facts],
        "table": table,
        "varied": {key: [arm.settings[key] for arm in arms] for key in varied},
        "unlike": [key for key in varied if key.startswith(TASK_KEYS)],
        "caveats": [f"{r.name}: {text}" for arm in arms for r in arm.runs for text in _caveats(r)],
        "seeds": any(len(arm.runs) > 1 for arm in arms),
    }


def all_settings(arm: Arm) -> dict[str, Any]:
    """Each with the nearest preset's value, and whether that is another."""
    name, preset = nearest_preset(own := arm.runs[0].settings)
    rows = [(k, shown, preset[k], own[k] != preset[k]) for k, shown in arm.settings.items()]
    return {"name": arm.name, "preset": name, "rows": rows}


def _listed(values: Sequence[Any]) -> str:
    return ", ".join(str(value) for value in dict.fromkeys(values) if value is not None)


def _score(arm: Arm, metric: str) -> str:
    """One seed's with its interval, or the mean and the standard deviation of several."""
    rows = [run.evaluated for run in arm.runs if type(run.evaluated.get(metric)) in (int, float)]
    missing = f" ({len(rows)} of {len(arm.runs)} seeds)" * (len(rows) < len(arm.runs))
    if len(values := [row[metric] for row in rows]) > 1:
        return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}{missing}"
    if not rows:
        return ""
    low, high = (rows[0].get(metric.replace("@", f"_{end}@")) for end in ("low", "high"))
    interval = "" if None in (low, high) else f" [{low:.3f}, {high:.3f}]"
    return f"{values[0]:.3f}{interval}{missing}"


def _caveats(run: Logged) -> Iterator[str]:
    yield from caveats(run.evaluated)
    names = {name for row in run.rows for name in row if name.startswith("train/")}
    for name, what in (
        ("failed_trials", "training trials failed"),
        ("skipped_updates", "updates were skipped"),
        ("cut_feedback", "turns of training had their feedback cut"),
    ):
        # A step has the count for its environment, or for the run, or the same one twice.
        own = [key for key in names if key.endswith(f"/{name}")]
        if count := sum(max((row.get(key) or 0 for key in own), default=0) for row in run.rows):
            yield f"{count} {what}."
