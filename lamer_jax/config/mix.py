"""The lists of environments, `train.mix` and `eval.suites`, and which one each step trains on."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lamer_jax.config.mapping import PlainMapping
from lamer_jax.errors import LamerError

MIX = "train.mix"
SUITES = "eval.suites"
LISTS = (MIX, SUITES)
MOST_ENTRIES = 32
# The prefixes of the keys that an entry of either list may set.
_ENTRY_PREFIXES = ("env.", "trial.", "prompt.", "reply.", "rollout.", "eval.", "unset")
# The further keys that an entry of `train.mix` may set.
_MIX_ENTRY_KEYS = (
    "credit.gamma_step",
    "credit.gamma_traj",
    "credit.invalid_penalty",
    "train.microbatch_tokens",
    "train.warm_start.player",
    "train.warm_start.trials",
    "train.warm_start.later_turns",
)


class Entry(NamedTuple):
    """One environment of `train.mix` or `eval.suites`."""

    name: str
    weight: tuple[tuple[int, float], ...]  # (step, weight), linear in between; empty in a suite
    settings: PlainMapping  # the dotted keys in which it differs from the rest of the config

    def weight_at(self, step: int) -> float:
        """Returns the entry's weight at a step."""
        steps, weights = zip(*self.weight, strict=True)
        return float(np.interp(step, steps, weights))

    def as_written(self) -> dict[str, Any]:
        """Returns the entry as a config file has it."""
        written: dict[str, Any] = {"name": self.name}
        if len(self.weight) == 1:
            _, constant_weight = self.weight[0]
            written["weight"] = constant_weight
        elif self.weight:
            written["weight"] = {str(step): weight for step, weight in self.weight}
        return written | self.settings.copy()


# The one entry of a run that has no `train.mix`. Its name is empty, as its metrics have no prefix.
SOLE = Entry("", ((1, 1.0),), PlainMapping())


def read(key: str, text: str | None, game: str = "") -> tuple[Entry, ...]:
    """Parses the JSON of the list `key`. An entry without a name gets its game's, or `game`."""
    entries = []
    for settings in json.loads(text or "[]"):
        name = settings.pop("name", None) or settings.get("env.name") or game
        if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII) or name == "loss":
            raise LamerError(
                f"An entry of {key} has the name {name!r}, which cannot be part of a metric's "
                "name. Use up to 40 ASCII letters, digits, _ and -, but not loss, which is "
                "reserved."
            )
        weight = _parse_weight(settings.pop("weight", 1), name) if key == MIX else ()
        for setting in settings:
            _check_entry_key(key, name, setting)
        entries.append(Entry(name, weight, PlainMapping(settings)))
    return tuple(entries)


def write(entries: Sequence[Entry]) -> str | None:
    """Returns the JSON that `read` parses, or None for an empty list."""
    return json.dumps([entry.as_written() for entry in entries]) if entries else None


def check(mix: Sequence[Entry], suites: Sequence[Entry]) -> None:
    """Raises an error for too many entries, a name that comes twice, or a step without weight."""
    names = [entry.name for entry in (*mix, *suites)]
    if len(names) > MOST_ENTRIES:
        raise LamerError(
            f"{MIX} and {SUITES} have {len(names)} entries, but the limit is {MOST_ENTRIES}, "
            "because each entry is compiled separately. Combine variants into one environment that "
            "draws among them."
        )
    for name in names:
        if names.count(name) > 1:
            raise LamerError(f"Two environments are called {name}. Give each a name of its own.")
    for step in sorted({max(step, 1) for entry in mix for step, _ in entry.weight}):
        if not any(entry.weight_at(step) for entry in mix):
            raise LamerError(
                f"Every weight of {MIX} is 0 at step {step}. Give at least one environment a "
                "positive weight at that step."
            )


def about(name: str, text: str) -> str:
    """Returns a message about one environment, with its name in front if it has one."""
    return f"{name}: {text}" if name else text


def named(what: str, name: str) -> str:
    """Returns a phrase such as "the rollout of small", or just `what` for the `SOLE` entry."""
    return f"{what} of {name}" if name else what


def choose(names: Sequence[str], name: str | None) -> str:
    """Returns the environment that a user has asked for, or the first one for None."""
    if name is None:
        return names[0]
    if name not in names:
        known = ", ".join(filter(None, names))
        fix = f"Choose from {known}" if known else "It has only one environment, so do not name any"
        raise LamerError(f"This run has no environment {name!r}. {fix}.")
    return name


class Schedule:
    """Gives each step to the environment that is furthest behind its share of the weights.

    It draws nothing at random and does not depend on `train.steps`, so a resumed run makes the same
    choices.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._owed = np.zeros(len(entries))  # how many steps each entry is behind its share
        self._names: list[str] = []  # the choice for each step so far

    def __call__(self, step: int) -> str:
        """Returns the name of the environment that trains at a step. Steps count from 1."""
        if len(self._entries) == 1:
            return self._entries[0].name
        while len(self._names) < step:
            next_step = len(self._names) + 1
            weights = np.array([entry.weight_at(next_step) for entry in self._entries])
            self._owed += weights / weights.sum()
            chosen = int(np.where(weights > 0, self._owed, -np.inf).argmax())
            self._owed[chosen] -= 1
            self._names.append(self._entries[chosen].name)
        return self._names[step - 1]


def _parse_weight(given: Any, name: str) -> tuple[tuple[int, float], ...]:
    """Returns sorted (step, weight) pairs, from one number or a mapping of steps to numbers."""
    points = given if isinstance(given, dict) else {1: given}
    try:
        weights = {int(step): float(weight) for step, weight in points.items()}
    except (TypeError, ValueError):
        weights = {}
    numbers = [*weights.keys(), *weights.values()]
    if not weights or not all(0 <= number < math.inf for number in numbers):
        raise LamerError(
            f"The weight of {name} in {MIX} is {given}, which is not valid. Give a number from 0 "
            "upwards, or a mapping from steps to such numbers, like {1: 0, 200: 1}."
        )
    return tuple(sorted(weights.items()))


def _check_entry_key(list_key: str, name: str, setting: str) -> None:
    """Raises an error if the entry `name` of a list may not have its own value of `setting`."""
    in_mix = list_key == MIX
    allowed = setting.startswith(_ENTRY_PREFIXES) or (in_mix and setting in _MIX_ENTRY_KEYS)
    # A mix's scores are pooled, and an RL baseline's batch grows with the attempts.
    shared = setting in ("eval.every", SUITES) or (in_mix and setting == "trial.attempts")
    if not allowed or shared:
        fix = "Remove it" if setting == "weight" else "Set it for the whole run"
        raise LamerError(f"{setting} cannot be set for {name} alone, in {list_key}. {fix}.")
