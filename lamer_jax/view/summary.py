"""The tables of a report: the latest scores with their caveats, and the settings."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from lamer_jax.view.caveats import TASK_KEYS, caveats
from lamer_jax.view.headline import headline, success_metrics
from lamer_jax.view.runs import Arm, Logged, nearest_preset


def summary(arms: Sequence[Arm]) -> dict[str, Any]:
    """Returns the scores, differing settings and caveats that the template `summary.html` shows."""
    varied = [key for key in arms[0].settings if len({arm.settings[key] for arm in arms}) > 1]
    parts = [(arm, part) for arm in arms for part in arm.by_environment()]
    attempts = max(part.settings["trial.attempts"] for _, part in parts)
    rows = [run.evaluated for _, part in parts for run in part.runs if run.evaluated]
    names = dict.fromkeys(map(headline, rows)) or {"pass": None}
    if any(map(success_metrics, rows)):
        names["success"] = None
    scores = [f"eval/{name}@{k}" for name in names for k in range(attempts, 0, -1)]
    table = []
    for arm, part in parts:
        facts = [
            _listed([run.evaluated.get("eval/trials") for run in part.runs]),
            part.settings["eval.split"],
            _listed([run.evaluated.get("step") for run in part.runs]),
            _listed([run.rows[-1]["step"] for run in arm.runs if run.rows]),
            part.settings["seed"],
        ]
        cells = [_score(part, metric) for metric in scores]
        table.append({"arm": part, "scores": cells, "facts": facts})
    runs = [run for arm in arms for run in arm.runs]
    return {
        "heads": [*scores, "eval/trials", "eval.split", "evaluated at", "step", "seed"],
        "table": table,
        "varied": {key: [arm.settings[key] for arm in arms] for key in varied},
        "unlike": [key for key in varied if key.startswith(TASK_KEYS)],
        "caveats": _shared_caveats(runs),
        "seeds": any(len(arm.runs) > 1 for arm in arms),
    }


def all_settings(arm: Arm) -> dict[str, Any]:
    """Returns an arm's settings beside those of the nearest preset.

    Each row holds the key, the arm's value, the preset's value, and whether the two differ.
    """
    first_run = arm.runs[0].settings
    name, preset = nearest_preset(first_run)
    rows = [
        (key, shown, preset[key], first_run[key] != preset[key])
        for key, shown in arm.settings.items()
    ]
    return {"name": arm.name, "preset": name, "rows": rows}


def _listed(values: Sequence[Any]) -> str:
    """Joins the distinct values other than None with commas."""
    return ", ".join(str(value) for value in dict.fromkeys(values) if value is not None)


def _score(arm: Arm, metric: str) -> str:
    """Formats one seed's score with its interval, or the mean and standard deviation of several."""
    rows = [run.evaluated for run in arm.runs if type(run.evaluated.get(metric)) in (int, float)]
    missing = f" ({len(rows)} of {len(arm.runs)} seeds)" if len(rows) < len(arm.runs) else ""
    values = [row[metric] for row in rows]
    if len(values) > 1:
        return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}{missing}"
    if not rows:
        return ""
    low, high = (rows[0].get(metric.replace("@", f"_{end}@")) for end in ("low", "high"))
    interval = "" if None in (low, high) else f" [{low:.3f}, {high:.3f}]"
    return f"{values[0]:.3f}{interval}{missing}"


def _shared_caveats(runs: Sequence[Logged]) -> list[str]:
    """Returns each warning once, after the names of the runs that it applies to."""
    names_by_caveat: dict[str, list[str]] = {}
    for run in runs:
        for caveat in _caveats(run):
            names_by_caveat.setdefault(caveat, []).append(run.name)
    lines = []
    for caveat, names in names_by_caveat.items():
        subject = "All runs" if len(names) == len(runs) > 1 else "; ".join(names)
        lines.append(f"{subject}: {caveat}")
    return lines


def _caveats(run: Logged) -> Iterator[str]:
    """Yields the warnings about a run's latest evaluation, and then those about its training."""
    yield from caveats(run.evaluated)
    names = {name for row in run.rows for name in row if name.startswith("train/")}
    for name, what in (
        ("failed_trials", "training trials failed"),
        ("skipped_updates", "updates were skipped"),
        ("cut_feedback", "turns of training had their feedback cut"),
    ):
        # A step has the count for its environment, or for the run, or the same one twice.
        keys = [key for key in names if key.endswith(f"/{name}")]
        count = 0
        for row in run.rows:
            count += max((row.get(key) or 0 for key in keys), default=0)
        if count:
            yield f"{count} {what}."
