"""What `lamer train` prints at its end: a held-out trial in brief, the score and the report."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from envs_jax.probes import Probe
from lamer_jax.config import Config
from lamer_jax.config.games import PROBES
from lamer_jax.errors import printable
from lamer_jax.tasks.probes import optima_in_words, probe_of
from lamer_jax.text.grammar import REMARK_TAG
from lamer_jax.text.probes import clues_in_english, options_in_english
from lamer_jax.view.caveats import caveats
from lamer_jax.view.headline import headline_metrics
from lamer_jax.view.step import Step
from lamer_jax.view.transcript import Transcript

_MOST_CHARACTERS = 160  # of an attempt's actions, or of a remark
_REMARK = re.compile(f"(?:.*<{REMARK_TAG}>)?(.*?)</{REMARK_TAG}>", re.DOTALL)


def closing(config: Config, row: Mapping[str, Any], trials: Sequence[Transcript]) -> list[str]:
    """Returns the lines about a run's last evaluation, given its metrics and its stored trials."""
    is_probe = config.env.name in PROBES and not config.train.mix
    probe = probe_of(config.env) if is_probe else None
    lines = []
    played = [trial for trial in trials if trial.split != "train" and not trial.environment]
    if played:
        longest = max(played, key=lambda trial: len(trial.steps))
        lines.append(f"The longest of the evaluation's first {len(played)} trials:")
        lines += [f"  {line}" for line in in_brief(longest, probe, config.model.from_scratch)]
    scores = [f"{name} {row[f'eval/{name}']:.3f}" for name in headline_metrics(row)]
    lines.append(f"Step {row['step']}, on the split {config.eval.split}: {', '.join(scores)}.")
    if probe is not None and config.trial.ends_at_a_win:
        lines.append(optima_in_words(probe, config.trial.attempts))
    return [*lines, *caveats(row)]


def in_brief(trial: Transcript, probe: Probe | None, from_scratch: bool) -> list[str]:
    """Returns a line for each attempt and each reflection of a trial."""
    lines = []
    if probe is not None and trial.steps:
        lines.append(options_in_english(probe, trial.steps[0].before))
    for steps, ending in zip(trial.attempts, trial.endings, strict=True):
        actions = "; ".join(_action(step, probe) for step in steps if step.turn)
        lines.append(f"Attempt {steps[0].attempt}: {_short(actions)} ({ending})")
        for step in steps:
            if step.turn is None:
                heading = "Reflection, in the agent's own code" if from_scratch else "Reflection"
                lines.append(f"  {heading}: {_remark(step)}")
    return lines


def _action(step: Step, probe: Probe | None) -> str:
    """Returns a turn's action and, in a probe, what it has revealed."""
    if not step.action:
        return "no valid action"
    if probe is None:
        return step.action
    return step.action + clues_in_english(probe, step.after)


def _remark(step: Step) -> str:
    """Returns a reflection's remark in quotes."""
    found = _REMARK.match(step.reply)
    if found is None or not step.valid:
        return "no valid remark"
    return f'"{_short(found[1])}"'


def _short(text: str) -> str:
    """Returns `text` in one line, without its end if it is long."""
    return printable(textwrap.shorten(text, _MOST_CHARACTERS, placeholder=" …"))
