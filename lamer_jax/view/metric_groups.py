"""Sorts a report's metrics into a few leading charts, folded groups, and constants."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lamer_jax.config import mix
from lamer_jax.view.headline import is_headline
from lamer_jax.view.runs import Arm
from lamer_jax.view.series import Series

_MOST_LEADING = 6  # charts under one question
_SECTIONS = ("eval", "train")

# The key, title and pattern of each folded group. A metric joins the first whose pattern it has.
_FOLDED = (
    ("scores", "Scores and rewards", r"^(eval|train)/(.+/)?((pass|return|success|score)@|reward)"),
    ("own", "Your own metrics", r"^callback/|/env_|/loss/"),
    ("exploration", "Exploration", r"entropy|/repeated_|/diversity"),
    ("reflections", "Reflections", r"reflections$|/remark_"),
    ("speed", "Speed and memory", r"^time/|/update_|/(cache_reuse|useful_lanes|tokens_per_.*)$"),
    ("update", "The update", r"loss|clip_|/kl$|grad_|logprob|advantage|weight|learning_|skipped_"),
    ("trials", "Trials and tasks", r"/(trials|attempts|turns(@\d+)?|\w+_tasks)$"),
    ("text", "Lengths, cuts and failures", r"_tokens$|/(cut|invalid|truncated|trimmed|failed)_"),
    ("intervals", "Ends of the 95% intervals", r"_(low|high)@"),
    ("other", "Other metrics", r""),
)


class Group(NamedTuple):
    """Some charts under one heading."""

    key: str  # its name in the page's address
    title: str
    metrics: list[str]
    advice: str = ""  # on how to read the charts; only a leading group has any

    @property
    def is_leading(self) -> bool:
        """Whether the group stands at the top, and cannot be folded."""
        return bool(self.advice)


def grouped(
    arms: Sequence[Arm], series_by_arm: Sequence[Mapping[str, Series]]
) -> tuple[list[Group], dict[str, list[str]]]:
    """Returns the groups of charts, and the values of each constant metric as lines of text.

    Each metric appears once. A leading score gets a chart even if it has not changed.
    """
    metrics = sorted({name for series in series_by_arm for name in series}, key=_order)
    changing, scores = set(), set()
    for series in series_by_arm:
        for metric, curve in series.items():
            if (curve.values != curve.values[:, :1]).any():
                changing.add(metric)
            if is_headline(metric) and len(curve.steps):
                scores.add(metric)

    groups = _leading(arms, changing | scores)
    leading = {metric for group in groups for metric in group.metrics}
    folded = {key: Group(key, title, []) for key, title, _ in _FOLDED}
    constants = {}
    for metric in metrics:
        if metric in leading:
            continue
        if metric in changing:
            key = next(key for key, _, pattern in _FOLDED if re.search(pattern, metric))
            folded[key].metrics.append(metric)
        else:
            constants[metric] = _constant_lines(metric, arms, series_by_arm)
    return [group for group in (*groups, *folded.values()) if group.metrics], constants


def _leading(arms: Sequence[Arm], available: Collection[str]) -> list[Group]:
    """Returns the groups that tell whether the runs learn, explore and reflect."""
    environments: dict[str, None] = {}  # an ordered set
    for arm in arms:
        for key in mix.LISTS:
            environments |= {name: None for name, _, _ in mix.read(key, arm.settings[key])}

    def found(*wanted: str) -> list[str]:
        """Returns the wanted metrics that are available, for the run and for each environment."""
        names = []
        for metric in wanted:
            names.append(metric)
            names += [metric.replace("/", f"/{name}/", 1) for name in environments]
        return [name for name in dict.fromkeys(names) if name in available][:_MOST_LEADING]

    attempts = {part.settings["trial.attempts"] for arm in arms for part in arm.by_environment()}
    last_scores = [
        f"{name}@{k}" for k in sorted(attempts, reverse=True) for name in ("pass", "return")
    ]
    learning = found(
        *(f"eval/{score}" for score in last_scores), "eval/pass@1", "eval/return@1", "train/reward"
    )
    exploring = found("train/entropy@1", "eval/repeated_attempts", "eval/repeated_mistakes")
    reflecting = found(
        "train/distinct_reflections", "train/remark_tokens", "train/invalid_reflections"
    )
    return [
        Group(
            "learns",
            "Does it learn?",
            learning,
            "pass@k is the share of trials won within k attempts, and return@k is the reward of "
            "attempt k. The last attempt's score should rise. The first attempt's may fall if the "
            "agent learns to use that attempt to explore.",
        ),
        Group(
            "explores",
            "Does it explore?",
            exploring or found("train/entropy"),
            "An entropy near 0 means that the agent has stopped varying its play. An agent that "
            "uses its earlier attempts seldom repeats them, or their mistakes.",
        ),
        Group(
            "reflects",
            "Does it reflect?",
            reflecting,
            "Reflections can only help if they are valid, are not empty, and differ between "
            "trials. To see whether they do help, evaluate with eval.memory: swapped.",
        ),
    ]


def _constant_lines(
    metric: str, arms: Sequence[Arm], series_by_arm: Sequence[Mapping[str, Series]]
) -> list[str]:
    """Returns a constant metric's value, or a line for each value if the arms do not agree."""
    names_by_value: dict[str, list[str]] = {}
    for arm, series in zip(arms, series_by_arm, strict=True):
        names_by_value.setdefault(_constant_text(series.get(metric)), []).append(arm.name)
    if len(names_by_value) == 1:
        return list(names_by_value)
    return [f"{value}: {'; '.join(names)}" for value, names in names_by_value.items()]


def _constant_text(curve: Series | None) -> str:
    """Returns the value of a flat curve, with the ends of its band if they differ."""
    if curve is None or not len(curve.steps):
        return "no value"
    numbers = curve.values[:, 0].tolist()
    value, *band = (f"{x:,.0f}" if x.is_integer() else f"{x:.6g}" for x in numbers)
    if band and band[0] != band[1]:
        return f"{value} ({band[0]} to {band[1]})"
    return value


def _order(metric: str) -> tuple:
    """Returns a sort key that puts evaluation before training, and each section's scores first."""
    section = metric.partition("/")[0]
    place = _SECTIONS.index(section) if section in _SECTIONS else len(_SECTIONS)
    # The padding sorts pass@10 after pass@9.
    return place, not is_headline(metric), [part.zfill(3) for part in metric.split("@")]
