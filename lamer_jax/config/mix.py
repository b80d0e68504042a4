"""The lists of environments, `train.mix` and `eval.suites`, and which one each step trains on.

A config holds such a list as JSON, so that it stays hashable and flat. Each entry has a `name`, in
a mix a `weight`, and the dotted keys in which its environment differs from the rest of the config.
"""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lamer_jax.errors import LamerError

LISTS = MIX, SUITES = "train.mix", "eval.suites"
MOST_ENTRIES = 32
_SECTIONS = ("env.", "trial.", "prompt.", "reply.", "rollout.", "eval.", "unset")
_OF_TRAINING = (
    *("credit.gamma_step", "credit.gamma_traj", "credit.invalid_penalty"),
    *("train.microbatch_tokens", "train.warm_start.player", "train.warm_start.trials"),
)


class Entry(NamedTuple):
    name: str
    weight: dict[int, float]  # at those steps, and linear in between; empty in a suite
    settings: dict[str, Any]

    def weight_at(self, step: int) -> float:
        return float(np.interp(step, list(self.weight), list(self.weight.values())))


def read(key: str, text: str | None, game: str = "") -> list[Entry]:
    """The entries of that list. One without a name is called after its game, or else `game`."""
    entries = []
    for settings in json.loads(text or "[]"):
        name = settings.pop("name", None) or settings.get("env.name") or game
        if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII) or name == "loss":
            raise LamerError(
                f"{key} has the name {name!r}, which cannot be part of a metric's. Use up to 40 "
                "ASCII letters, digits, _ and -, but not loss."
            )
        weight = _weight(settings.pop("weight", 1), name) if key == MIX else {}
        for setting in settings:
            _check_own(key, name, setting)
        entries.append(Entry(name, weight, settings))
    return entries


def write(entries: Sequence[Entry]) -> str | None:
    def plain(name: str, weight: dict[int, float], settings: dict[str, Any]) -> dict[str, Any]:
        varying = weight if len(weight) > 1 else next(iter(weight.values()), None)
        head = {"name": name} | ({"weight": varying} if weight else {})
        return head | dict(sorted(settings.items()))

    return json.dumps([plain(*entry) for entry in entries]) if entries else None


def check(mix: Sequence[Entry], suites: Sequence[Entry]) -> None:
    names = [entry.name for entry in (*mix, *suites)]
    if len(names) > MOST_ENTRIES:
        raise LamerError(
            f"{MIX} and {SUITES} have {len(names)} entries, and the limit is {MOST_ENTRIES}. Each "
            "is compiled by itself: let one environment draw among its variants."
        )
    for name in names:
        if names.count(name) > 1:
            raise LamerError(f"Two environments are called {name}. Give each a name of its own.")
    for step in sorted({max(step, 1) for entry in mix for step in entry.weight}):
        if not any(entry.weight_at(step) for entry in mix):
            raise LamerError(f"Every weight of {MIX} is 0 at step {step}. Raise one.")


class Schedule:
    """Gives each step to the environment that is furthest behind its share of the weights.

    It draws nothing at random and does not depend on `train.steps`, so a resumed run goes on alike.
    """

    def __init__(self, mix: Sequence[Entry]) -> None:
        self._mix, self._owed = mix, np.zeros(len(mix))
        self._names: list[str] = []

    def __call__(self, step: int) -> str:
        """The name of the one that trains at that step, from 1. Without a mix it is empty."""
        while self._mix and len(self._names) < step:
            weights = np.array([entry.weight_at(len(self._names) + 1) for entry in self._mix])
            self._owed += weights / weights.sum()
            chosen = int(np.where(weights > 0, self._owed, -np.inf).argmax())
            self._owed[chosen] -= 1
            self._names.append(self._mix[chosen].name)
        return self._names[step - 1] if self._mix else ""


def _weight(given: Any, name: str) -> dict[int, float]:
    points = given if isinstance(given, dict) else {1: given}
    try:
        found = {int(step): float(weight) for step, weight in points.items()}
    except (TypeError, ValueError):
        found = {}
    if not found or not all(0 <= x < math.inf for point in found.items() for x in point):
        raise LamerError(
            f"The weight of {name} in {MIX} is {given}. Give a number from 0, or such numbers by "
            "step, like {1: 0, 200: 1}."
        )
    return dict(sorted(found.items()))


def _check_own(key: str, name: str, setting: str) -> None:
    own = setting.startswith(_SECTIONS) or (key == MIX and setting in _OF_TRAINING)
    # A mix's scores are pooled, and an RL baseline's batch grows with the attempts.
    if not own or setting in ("eval.every", SUITES) or (key, setting) == (MIX, "trial.attempts"):
        mend = "Remove it" if setting == "weight" else "Set it for the whole run"
        raise LamerError(f"{setting} cannot be set for {name} alone, in {key}. {mend}.")
