"""A study's results as Markdown and CSV."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from lamer_jax.studies.catalogue import Arm

_PASS = re.compile(r"eval/(.+/)?pass@(\d+)")


class Result(NamedTuple):
    """Of one arm."""

    arm: Arm
    curves: dict[int, list[dict[str, Any]]]  # for each seed, its evaluations in order

    @property
    def finals(self) -> list[dict[str, Any]]:
        return [rows[-1] for rows in self.curves.values()]

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.arm.agent, self.arm.condition)))

    @property
    def attempts(self) -> int:
        return max(int(found[2]) for found in map(_PASS.fullmatch, self.finals[0]) if found)

    def values(self, metric: str) -> list[float]:
        """One for each seed that has it."""
        return [v for row in self.finals if (v := row.get(f"eval/{metric}")) is not None]


def markdown(results: Sequence[Result], columns: Sequence[str]) -> str:
    """Percentages, but for `diversity`. A kind of task gets a column for the last attempt."""
    attempts = max(result.attempts for result in results)
    kinds = [
        name.removeprefix("eval/")
        for name in results[0].finals[0]
        if (found := _PASS.fullmatch(name)) and found[1] and int(found[2]) == attempts
    ]
    metrics = [*(f"pass@{k + 1}" for k in range(attempts)), *kinds, *columns]
    rows = [["agent", "seeds", *(name.replace("_", " ") for name in metrics)]]
    rows.append(["---"] * len(rows[0]))
    rows += [[r.label, str(len(r.curves)), *(_cell(r, name) for name in metrics)] for r in results]
    return "".join(f"| {' | '.join(c.replace('|', '/') for c in row)} |\n" for row in rows)


def _cell(result: Result, metric: str) -> str:
    """Over seeds, the mean and the standard deviation. For one seed, its 95% interval."""
    scale, digits = (1, 2) if metric == "diversity" else (100, 1)
    values = [scale * value for value in result.values(metric)]
    if not values:
        return ""
    text = f"{statistics.mean(values):.{digits}f}"
    if len(values) > 1:
        return f"{text} ± {statistics.stdev(values):.{digits}f}"
    low, high = (result.values(metric.replace("@", f"_{end}@")) for end in ("low", "high"))
    return (
        f"{text} [{scale * low[0]:.1f}, {scale * high[0]:.1f}]" if low and "@" in metric else text
    )


def as_csv(results: Sequence[Result]) -> str:
    """A line for each arm and seed, with its last evaluation's metrics."""
    rows = [
        {"agent": result.arm.agent, "condition": result.arm.condition, "seed": seed}
        | {name: value for name, value in curve[-1].items() if name.startswith(("eval/", "step"))}
        for result in results
        for seed, curve in result.curves.items()
    ]
    text = io.StringIO()
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def best(results: Sequence[Result]) -> dict[str, dict[str, Any]]:
    """Each agent's settings with the highest mean pass@k at the last k; of ties, the first."""
    chosen = {}
    for agent in dict.fromkeys(result.arm.agent for result in results):
        own = [result for result in results if result.arm.agent == agent]
        winner = max(own, key=lambda r: statistics.mean(r.values(f"pass@{r.attempts}") or [0]))
        chosen[agent] = {k: v for k, v in winner.arm.train.items() if not k.startswith("eval.")}
    return chosen
