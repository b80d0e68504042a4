"""A run's last evaluation in a few lines: one trial in brief, and the score."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from envs_jax.probes import Probe
from lamer_jax.config import Config, mix
from lamer_jax.config.games import PROBES
from lamer_jax.errors import printable
from lamer_jax.tasks.probes import optima_in_words, probe_of
from lamer_jax.text.grammar import REMARK_TAG
from lamer_jax.text.probes import clues_in_english, options_in_english
from lamer_jax.view.caveats import caveats
from lamer_jax.view.headline import scores_in_words
from lamer_jax.view.step import Step
from lamer_jax.view.transcript import Transcript

_MOST_CHARACTERS = 160  # of an attempt's actions, or of a remark
_REMARK = re.compile(f"(?:.*<{REMARK_TAG}>)?(.*?)</{REMARK_TAG}>", re.DOTALL)


def describe(config: Config, row: Mapping[str, Any], trials: Sequence[Transcript]) -> list[str]:
    """Returns the lines about an evaluation, given the metrics and stored trials of its step."""
    is_probe = config.env.name in PROBES and not config.train.mix
    probe = probe_of(config.env) if is_probe else None
    lines = []
    evaluated = [trial for trial in trials if trial.steps and trial.steps[0].advantage is None]
    played = [trial for trial in evaluated if trial.environment == evaluated[0].environment]
    if played and (config.train.mix or not played[0].environment):  # Not a suite's trials.
        longest = max(played, key=lambda trial: len(trial.steps))
        heading = f"The longest of the evaluation's first {len(played)} trials"
        lines.append(f"{mix.named(heading, longest.environment)}:")
        lines += [f"  {line}" for line in _in_brief(longest, probe)]
        if config.model.from_scratch and any(step.turn is None for step in longest.steps):
            lines.append("  (A model from scratch reflects in a code, and not in English.)")
    conditions = f"on the {config.eval.split} split"
    if config.eval.memory != "own":
        conditions += f", with {config.eval.memory} memory"
    lines.append(f"Step {row['step']}, {conditions}: {scores_in_words(row)}.")
    if probe is not None and config.trial.ends_at_a_win:
        lines.append(optima_in_words(probe, config.trial.attempts))
    return [*lines, *caveats(row)]


def _in_brief(trial: Transcript, probe: Probe | None) -> list[str]:
    """Returns a line for each attempt and each reflection, and for each new task of a probe."""
    lines = []
    start = None
    for steps, ending in zip(trial.attempts, trial.endings, strict=True):
        if probe is not None and steps[0].before != start:
            start = steps[0].before
            lines.append(options_in_english(probe, start))
        actions = "; ".join(_action(step, probe) for step in steps if step.turn)
        lines.append(f"Attempt {steps[0].attempt}: {_short(actions)} ({ending})")
        lines += [f"  Reflection: {_remark(step)}" for step in steps if step.turn is None]
    return lines


def _action(step: Step, probe: Probe | None) -> str:
    """Returns a turn's action and, in a probe, what it has revealed."""
    if not step.valid:
        return "no valid action"
    action = step.action or step.reply
    if probe is None:
        return action
    return action + clues_in_english(probe, step.after)


def _remark(step: Step) -> str:
    """Returns a reflection's remark in quotes."""
    found = _REMARK.match(step.reply)
    if found is None or not step.valid:
        return "no valid remark"
    return f'"{_short(found[1])}"'


def _short(text: str) -> str:
    """Returns `text` in one line, without its end if it is long."""
    line = " ".join(text.split())
    if len(line) > _MOST_CHARACTERS:
        line = f"{line[:_MOST_CHARACTERS]}…"
    return printable(line)
