"""The cases on which `lamer bench train` compares trainers. This module does not import JAX."""

import json
import random
import zlib
from pathlib import Path
from typing import Any

from lamer_jax.config import Config
from lamer_jax.config.loading import load_config

CASES = {"questions": "single-turn GRPO on questions", "minesweeper": "LaMer on MineSweeper"}
# No side evaluates, draws a report or finds compiled programs on disk.
_COMMON = {
    "model.lora.rank": 16,
    "eval.every": None,
    "log.report": False,
    "cluster.compilation_cache": None,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "questions": {
        "method": "grpo",
        "env.grader": f"{__name__}:grade",
        "trial.attempts": 1,
    },
    # A small or random model plays only under the mask, and seldom wins.
    "minesweeper": {"env.name": "minesweeper", "env.reward": "shaped", "reply.mask": "legal"},
}
SIZES: dict[str, dict[str, dict[str, Any]]] = {
    "small": {
        "questions": {"train.tasks": 2, "reply.max_tokens": 64},
        "minesweeper": {
            "train.tasks": 1,
            "train.trials_per_task": 4,
            "trial.attempts": 2,
            "trial.turns": 2,
            "reply.reasoning": False,
            "reply.max_tokens": 16,
            "reply.reflection_tokens": 32,
        },
    },
    "large": {
        "questions": {"train.tasks": 8, "reply.max_tokens": 256},
        "minesweeper": {
            "train.tasks": 4,
            "reply.max_tokens": 64,
            "reply.reflection_tokens": 128,
        },
    },
}
# Prefixes of the keys that shape a trial of several replies, and so leave `questions` alone.
TRIAL_KEYS = ("trial.", "prompt.", "reply.reflection_tokens")
_QUESTIONS = "questions.jsonl"
_GOODS = ("bolts", "lamps", "maps", "jars", "tiles", "brushes", "candles", "baskets")


def applied(case: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the user's overrides that apply to a case."""
    skipped = TRIAL_KEYS if case == "questions" else ()
    return {key: value for key, value in overrides.items() if not key.startswith(skipped)}


def case_config(case: str, size: str, overrides: dict[str, Any], folder: Path) -> Config:
    """Returns a case's config. A step has one optimizer update, unless `overrides` ask for more.

    `folder` is where `write_questions` puts the dataset.
    """
    overrides = applied(case, overrides)
    if case == "questions":
        overrides["env.data"] = str(folder / _QUESTIONS)
    settings = _COMMON | _SETTINGS[case] | SIZES[size][case] | overrides
    trials = load_config(None, settings | {"train.minibatch_trials": 1}).train.trials
    return load_config(None, {"train.minibatch_trials": trials} | settings)


def questions() -> list[str]:
    """Returns 256 word problems of about 110 tokens, which are the same in every run."""
    rng = random.Random(0)

    def delivery(week: int) -> str:
        arrive, leave = rng.randint(20, 99), rng.randint(2, 9)
        return f"In week {week}, {arrive} {rng.choice(_GOODS)} arrive and {leave} are sold."

    request = "How many items are in stock now? Explain each step of your work in detail."
    return [" ".join([*map(delivery, range(1, 7)), request]) for _ in range(256)]


def write_questions(folder: Path) -> None:
    """Writes the dataset of the case `questions` into `folder`."""
    rows = [json.dumps({"question": question}) for question in questions()]
    (folder / _QUESTIONS).write_text("\n".join(rows))


def grade(row: dict[str, Any], reply: Any) -> tuple[float, bool]:
    """Scores a reply by its hash, so that the rewards of a group differ whatever the model."""
    return zlib.crc32(reply.whole.encode()) / 2**32, False
