"""The metrics that lead a result: pass@k, or return@k in an environment that has no wins."""

import re
from collections.abc import Mapping
from typing import Any

Row = Mapping[str, Any]


def headline(row: Row, section: str = "eval") -> str:
    """Returns the name of a row's headline, which is "pass" or "return"."""
    return "return" if f"{section}/return@1" in row else "pass"


def headline_metrics(row: Row, section: str = "eval") -> list[str]:
    """Returns the headline's metric for each attempt, such as `pass@1`, without the section."""
    return _by_attempt(row, section, headline(row, section))


def success_metrics(row: Row, section: str = "eval") -> list[str]:
    """Returns `success@n` for each attempt if trials win more than once, and otherwise nothing.

    As long as they do not, pass@k says the same.
    """
    names = _by_attempt(row, section, "success")
    if not names:
        return []
    wins = sum(row[f"{section}/{name}"] or 0 for name in names)
    return names if wins > (row[f"{section}/pass@{len(names)}"] or 0) + 1e-9 else []


def scores_in_words(row: Row) -> str:
    """Returns an evaluation's leading metrics, as in "pass@1 0.250, pass@2 0.500"."""
    names = [*headline_metrics(row), *success_metrics(row)]
    return ", ".join(f"{name} {row[f'eval/{name}']:.3f}" for name in names)


def is_evaluation(row: Row) -> bool:
    """Returns whether a row of the log holds an evaluation."""
    return f"eval/{headline(row)}@1" in row


def has_score(row: Row) -> bool:
    """Returns whether a row holds an evaluation in which every trial could be played."""
    return row.get(f"eval/{headline(row)}@1") is not None


def is_headline(metric: str) -> bool:
    """Returns whether a metric of any section or environment is a pass@k or a return@k."""
    return bool(re.search(r"/(pass|return)@\d+$", metric))


def _by_attempt(row: Row, section: str, name: str) -> list[str]:
    count = sum(key.startswith(f"{section}/{name}@") for key in row)
    return [f"{name}@{k}" for k in range(1, count + 1)]
