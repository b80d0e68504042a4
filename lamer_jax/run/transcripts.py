"""Trials as text for people."""

import itertools
import unicodedata

import numpy as np

from lamer_jax.rollout.trials import Trials
from lamer_jax.text.vocabulary import Vocabulary


def transcript(
    trials: Trials, vocabulary: Vocabulary, count: int, advantage: np.ndarray | None = None
) -> str:
    """Up to `count` trials, from different tasks first, with every exact prompt and reply."""
    tasks, per_task, _ = trials.live.shape
    lines = []
    for trial, task in itertools.islice(np.ndindex(per_task, tasks), count):
        steps = Trials(*(field[task, trial] for field in trials))
        wins = steps.attempt[steps.won]
        outcome = f"won in attempt {wins[0] + 1}" if len(wins) else "not won"
        outcome = "the environment failed" if steps.failed.any() else outcome
        lines += [f"# Task {task + 1}, trial {trial + 1}: {outcome}", ""]
        for i in np.flatnonzero(steps.live):
            attempt, cut = steps.attempt[i], steps.prompt_length[i]
            if steps.reflection[i]:
                title = f"Reflection after attempt {attempt}"
            else:
                turn = ((steps.attempt == attempt) & ~steps.reflection)[: i + 1].sum()
                title = f"Attempt {attempt + 1}, turn {turn}: reward {steps.reward[i]:g}"
            title += "" if steps.valid[i] else ", invalid reply"
            title += "" if advantage is None else f", advantage {advantage[task, trial, i]:.3f}"
            prompt = vocabulary.decode(steps.tokens[i, :cut])
            reply = vocabulary.decode(steps.tokens[i, cut : cut + steps.reply_length[i]])
            lines += [f"## {title}", "Prompt:", *_quote(prompt), "Reply:", *_quote(reply), ""]
    return "\n".join(lines)


def _quote(text: str) -> list[str]:
    """Marks each line, and escapes what a terminal would obey, so that a reply stays text."""

    def shown(char: str) -> str:
        unsafe = unicodedata.category(char) in ("Cc", "Cf", "Zl", "Zp")
        return char.encode("unicode_escape").decode() if unsafe else char

    return [f"  | {''.join(map(shown, line))}" for line in text.split("\n")]
