"""A study's results as Markdown and CSV."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from lamer_jax.evaluation.intervals import Outcomes, difference
from lamer_jax.studies.arms import Arm
from lamer_jax.view.comparison import Difference, Gap
from lamer_jax.view.headline import headline, success_metrics
from lamer_jax.view.metric_names import having

_PASS = re.compile(r"eval/(?P<kind>.+/)?(pass|return)@(?P<k>\d+)")
# If two arms differ in one of these keys, the same id may stand for different tasks.
_TASK_KEYS = re.compile(r"(^|\.)env\.(?!reward|grader|workers|timeout|max_failures)|^train\.mix$")


class Result(NamedTuple):
    """The evaluations of one arm, for each of its seeds."""

    arm: Arm
    curves: dict[int, list[dict[str, Any]]]  # for each seed, its evaluations in order
    outcomes: tuple[Outcomes | None, ...] = ()  # for each seed, its last evaluation by task

    @property
    def finals(self) -> list[dict[str, Any]]:
        """The last evaluation of each seed."""
        return [rows[-1] for rows in self.curves.values()]

    @property
    def label(self) -> str:
        """The arm's name in tables and figures: its agent and its condition."""
        return self.arm.label

    @property
    def headline(self) -> str:
        """The name of the arm's headline, which is "pass", or "return" if there are no wins."""
        return headline(self.finals[0])

    @property
    def last(self) -> str:
        """The headline's metric for the last attempt, such as `pass@3`."""
        return f"{self.headline}@{self.attempts}"

    @property
    def attempts(self) -> int:
        """The number of attempts in the evaluation: the largest k that the headline has."""
        matches = [_PASS.fullmatch(name) for name in self.finals[0]]
        return max(int(match["k"]) for match in matches if match and not match["kind"])

    def values(self, metric: str) -> list[float]:
        """Returns a metric's final value for each seed that has one. Omit the prefix `eval/`."""
        key = f"eval/{metric}"
        return [row[key] for row in self.finals if row.get(key) is not None]


def markdown(results: Sequence[Result], columns: Sequence[str]) -> str:
    """Returns the table of `score_rows` as Markdown."""
    return table(score_rows(results, columns))


def score_rows(results: Sequence[Result], columns: Sequence[str]) -> list[list[str]]:
    """Returns the main table: a head, and a row for each arm with each pass@k and `columns`.

    Shares are in percent. Each kind of task gets a column for the last attempt.
    """
    attempts = max(result.attempts for result in results)
    kinds = []
    for name in results[0].finals[0]:
        match = _PASS.fullmatch(name)
        if match and match["kind"] and int(match["k"]) == attempts:
            kinds.append(name.removeprefix("eval/"))
    names = list(dict.fromkeys(result.headline for result in results))
    if _win_again(results):
        names.append("success")
    metrics = [
        *(f"{name}@{k + 1}" for name in names for k in range(attempts)),
        *kinds,
        *by_environment(results[0], columns),
    ]
    rows = [["agent", "seeds", *(name.replace("_", " ") for name in metrics)]]
    for result in results:
        cells = [cell(result, name) for name in metrics]
        rows.append([result.label, str(len(result.curves)), *cells])
    return rows


def _win_again(results: Sequence[Result]) -> bool:
    """Returns whether some trials have won more than one attempt."""
    return any(success_metrics(row) for result in results for row in result.finals)


def by_environment(result: Result, metrics: Sequence[str]) -> list[str]:
    """Returns the name of each metric in each environment that has it.

    A metric that no environment has keeps its plain name.
    """
    names = []
    for metric in metrics:
        environments = having(result.finals[0], f"eval/{metric}") or [""]
        names += [f"{environment}/{metric}".lstrip("/") for environment in environments]
    return names


def differences(results: Sequence[Result]) -> str:
    """Returns the `paired_differences` as Markdown, or "" if there is no pair to compare."""
    rows = [["difference", f"{results[0].headline}@1", results[0].last]]
    for pair in paired_differences(results):
        rows.append([pair.label, *(gap.text if gap else "" for gap in (pair.first, pair.last))])
    if len(rows) == 1:
        return ""
    return f"\n{table(rows)}\n{difference_method(results)}\n"


def difference_method(results: Sequence[Result]) -> str:
    """Returns the note that says how the differences were computed."""
    unit = "In percentage points" if results[0].headline == "pass" else "In units of reward"
    note = (
        f"{unit}, at each run's last evaluation. The differences are paired by task and by seed, "
        "and [ ] is a 95% interval that covers the variation between tasks and between seeds. With "
        "a single seed, it covers only the variation between tasks."
    )
    if all(pair.first and pair.last for pair in paired_differences(results)):
        return note
    return (
        f"{note} A cell is empty if the arms share too few tasks, if one has fewer attempts, or if "
        "a run is from version 0.1.0, which kept no scores by task."
    )


def paired_differences(results: Sequence[Result]) -> list[Difference]:
    """Returns the first arm minus each other arm, among arms that play the same tasks.

    Arms with `most_seeds` are left out.
    """
    first_by_tasks: dict[str, Result] = {}
    pairs = []
    for result in results:
        if result.arm.most_seeds or result.headline != results[0].headline:
            continue
        settings = result.arm.train | result.arm.test
        task_settings = [(key, value) for key, value in settings.items() if _TASK_KEYS.search(key)]
        first = first_by_tasks.setdefault(str(task_settings), result)
        if first is not result:
            pairs.append(_difference(first, result, results[0].attempts))
    return pairs


def _difference(ours: Result, theirs: Result, attempts: int) -> Difference:
    """Returns our headline minus theirs, after one attempt and after `attempts`."""
    our_seeds, their_seeds = list(ours.curves), list(theirs.curves)
    if len(our_seeds) > 1 and len(their_seeds) > 1:
        # A study that was run in parts may have different seeds for each arm.
        our_seeds = their_seeds = [seed for seed in our_seeds if seed in theirs.curves]
    our_outcomes = _outcomes_at(ours, our_seeds)
    their_outcomes = _outcomes_at(theirs, their_seeds)
    scale, digits = (100, 1) if is_share(ours.last) else (1, 2)

    def gap_at(k: int) -> Gap | None:
        if not our_outcomes or not their_outcomes or k > min(ours.attempts, theirs.attempts):
            return None
        estimate = difference(our_outcomes, their_outcomes, k)
        if estimate is None:
            return None
        mean, low, high = (scale * value for value in estimate)
        return Gap(mean=mean, low=low, high=high, digits=digits)

    sides = (ours, our_seeds), (theirs, their_seeds)
    return Difference(
        ours=ours.label,
        theirs=theirs.label,
        seeds=(len(our_seeds), len(their_seeds)),
        covers_seeds=all(result.arm.scripted or len(seeds) > 1 for result, seeds in sides),
        first=gap_at(1),
        last=gap_at(attempts),
    )


def _outcomes_at(result: Result, seeds: Sequence[int]) -> list[Outcomes]:
    """Returns the outcomes of `seeds`, or an empty list if any of them has none."""
    by_seed = dict(zip(result.curves, result.outcomes, strict=False))
    outcomes = []
    for seed in seeds:
        seed_outcomes = by_seed.get(seed)
        if seed_outcomes is None:
            return []
        outcomes.append(seed_outcomes)
    return outcomes


def table(rows: list[list[str]]) -> str:
    """Returns rows as a Markdown table. The first row is the header."""
    header, *body = rows
    text = ""
    for row in [header, ["---"] * len(header), *body]:
        cells = [content.replace("|", "/") for content in row]
        text += f"| {' | '.join(cells)} |\n"
    return text


def is_share(metric: str) -> bool:
    """Returns whether a metric is a share between 0 and 1, which is shown in percent."""
    return bool(
        re.search(r"(^|/)(pass@|success@|repeated_|invalid_|empty_|cut_reflections)[^/]*$", metric)
    )


def cell(result: Result, metric: str) -> str:
    """Returns a metric's mean and standard deviation over seeds, as a table shows them.

    A single seed gets its 95% interval instead, if the metric has one.
    """
    scale, digits = (100, 1) if is_share(metric) else (1, 2)
    values = [scale * value for value in result.values(metric)]
    if not values:
        return ""
    text = f"{statistics.mean(values):.{digits}f}"
    if len(values) > 1:
        return f"{text} ± {statistics.stdev(values):.{digits}f}"
    low = result.values(metric.replace("@", "_low@"))
    high = result.values(metric.replace("@", "_high@"))
    if low and "@" in metric:
        return f"{text} [{scale * low[0]:.{digits}f}, {scale * high[0]:.{digits}f}]"
    return text


def lines(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Returns a CSV row for each arm and seed: its final metrics, and then the arm's settings."""
    rows = []
    for result in results:
        arm = result.arm
        for seed, curve in result.curves.items():
            identity = {"agent": arm.agent, "condition": arm.condition, "seed": seed}
            final = curve[-1]
            metrics = {name: final[name] for name in final if name.startswith(("eval/", "step"))}
            rows.append(identity | metrics | arm.train | arm.test)
    return rows


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Returns rows as CSV text, with a column for each key that any row has."""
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
    """Returns the training settings of each agent's best arm, without the keys of `eval`.

    The best arm has the highest mean pass@k at the last k. If trials win several attempts, it has
    the most wins, and without wins the highest sum of returns. In a tie, the first arm wins.
    """

    def score(result: Result) -> float:
        metrics = [result.last]
        if result.headline == "return" or (_win_again(results) and result.values("success@1")):
            name = "return" if result.headline == "return" else "success"
            metrics = [f"{name}@{k + 1}" for k in range(result.attempts)]
        return sum(statistics.mean(result.values(metric) or [0]) for metric in metrics)

    chosen = {}
    for agent in dict.fromkeys(result.arm.agent for result in results):
        agent_results = [result for result in results if result.arm.agent == agent]
        settings = max(agent_results, key=score).arm.train
        chosen[agent] = {
            key: value for key, value in settings.items() if not key.startswith("eval.")
        }
    return chosen
