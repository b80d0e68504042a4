"""A study's results as Markdown and CSV."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from lamer_jax.evaluation.intervals import Outcomes, difference
from lamer_jax.studies.arms import Arm
from lamer_jax.view.metric_names import having

_PASS = re.compile(r"eval/(.+/)?pass@(\d+)")
# Where arms differ in these, one id need not mean one task.
_OF_TASKS = re.compile(r"(^|\.)env\.(?!reward|grader|workers|timeout|max_failures)|^train\.mix$")


class Result(NamedTuple):
    """Of one arm."""

    arm: Arm
    curves: dict[int, list[dict[str, Any]]]  # for each seed, its evaluations in order
    outcomes: tuple[Outcomes | None, ...] = ()  # and the last of them by task

    @property
    def finals(self) -> list[dict[str, Any]]:
        return [rows[-1] for rows in self.curves.values()]

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.arm.agent, self.arm.condition)))

    @property
    def attempts(self) -> int:
        found = map(_PASS.fullmatch, self.finals[0])
        return max(int(each[2]) for each in found if each and not each[1])

    def values(self, metric: str) -> list[float]:
        """One for each seed that has it."""
        return [v for row in self.finals if (v := row.get(f"eval/{metric}")) is not None]


def markdown(results: Sequence[Result], columns: Sequence[str]) -> str:
    """Shares are in percent. A kind of task gets a column for the last attempt."""
    attempts = max(result.attempts for result in results)
    kinds = [
        name.removeprefix("eval/")
        for name in results[0].finals[0]
        if (found := _PASS.fullmatch(name)) and found[1] and int(found[2]) == attempts
    ]
    metrics = [
        *(f"pass@{k + 1}" for k in range(attempts)),
        *kinds,
        *by_environment(results[0], columns),
    ]
    rows = [["agent", "seeds", *(name.replace("_", " ") for name in metrics)]]
    rows += [[r.label, str(len(r.curves)), *(cell(r, name) for name in metrics)] for r in results]
    return table(rows)


def by_environment(result: Result, metrics: Sequence[str]) -> list[str]:
    """Their names, for each environment that has them."""
    where = {metric: having(result.finals[0], f"eval/{metric}") or [""] for metric in metrics}
    return [f"{name}/{metric}".lstrip("/") for metric in metrics for name in where[metric]]


def differences(results: Sequence[Result]) -> str:
    """A table of the first arm less each other one, among those that play the same tasks."""
    firsts: dict[str, Result] = {}
    rows = [["difference", "pass@1", f"pass@{results[0].attempts}"]]
    for result in (result for result in results if not result.arm.most_seeds):
        games = [x for x in (result.arm.train | result.arm.test).items() if _OF_TASKS.search(x[0])]
        if (first := firsts.setdefault(str(games), result)) is not result:
            gaps = (_gap(first, result, k) for k in (1, results[0].attempts))
            rows.append([f"{first.label} − {result.label}", *gaps])
    note = (
        "In points, paired by task and by seed, with 95% intervals over both. With a single seed "
        "they are over tasks alone. A cell is empty where too few tasks were shared, or a run is "
        "of version 0.1.0, which kept no scores by task.\n"
    )
    return f"\n{table(rows)}\n{note}" if rows[1:] else ""


def _gap(first: Result, second: Result, k: int) -> str:
    sides = [dict(zip(each.curves, each.outcomes, strict=False)) for each in (first, second)]
    seeds = [seed for seed in sides[0] if seed in sides[1]]
    if min(map(len, sides)) > 1:  # A study that was run in parts may have other seeds for each.
        sides = [{seed: side[seed] for seed in seeds} for side in sides]
    ours, theirs = ([one for one in side.values() if one] for side in sides)
    known = ours and theirs and [len(ours), len(theirs)] == [len(side) for side in sides]
    found = (
        difference(ours, theirs, k) if known and k <= min(first.attempts, second.attempts) else None
    )
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * x for x in found)) if found else ""


def table(rows: list[list[str]]) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(c.replace('|', '/') for c in row)} |\n" for row in rows)


def is_share(metric: str) -> bool:
    return bool(re.search(r"(^|/)(pass@|repeated_|invalid_)[^/]*$", metric))


def cell(result: Result, metric: str) -> str:
    """Over seeds, the mean and the standard deviation. For one seed, its 95% interval."""
    scale, digits = (100, 1) if is_share(metric) else (1, 2)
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


def lines(results: Sequence[Result]) -> list[dict[str, Any]]:
    """One for each arm and seed, with its last evaluation's metrics and then the arm's settings."""
    return [
        {"agent": result.arm.agent, "condition": result.arm.condition, "seed": seed}
        | {name: value for name, value in curve[-1].items() if name.startswith(("eval/", "step"))}
        | result.arm.train
        | result.arm.test
        for result in results
        for seed, curve in result.curves.items()
    ]


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writerow({name: as_cell(name) for name in names})
    writer.writerows({name: as_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def as_cell(value: Any) -> Any:
    """Puts an apostrophe before a text that a spreadsheet would take for a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def best(results: Sequence[Result]) -> dict[str, dict[str, Any]]:
    """Each agent's settings with the highest mean pass@k at the last k; of ties, the first."""
    chosen = {}
    for agent in dict.fromkeys(result.arm.agent for result in results):
        own = [result for result in results if result.arm.agent == agent]
        winner = max(own, key=lambda r: statistics.mean(r.values(f"pass@{r.attempts}") or [0]))
        chosen[agent] = {k: v for k, v in winner.arm.train.items() if not k.startswith("eval.")}
    return chosen
