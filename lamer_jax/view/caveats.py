"""The warnings that a reader of a score needs. They are shown wherever a score is."""

from collections.abc import Iterator, Mapping
from typing import Any

from lamer_jax.view.metric_names import having, of_environment

FEW_TASKS = 30
# Where runs differ in these, their scores are not of the same tasks and rules.
TASK_KEYS = (
    "env.",
    "trial.turns",
    "trial.schedule",
    "eval.split",
    "eval.task",
    "eval.temp",
    "eval.top_",
    "train.mix",
)


def caveats(row: Mapping[str, Any]) -> Iterator[str]:
    """Yields the warnings for the metrics of one evaluation, on one environment or several."""
    yield from _environment_caveats(row)
    for name in having(row, "eval/distinct_tasks"):
        if name:
            for text in _environment_caveats(of_environment(row, name)):
                yield f"{name}: {text}"


def _environment_caveats(row: Mapping[str, Any]) -> Iterator[str]:
    """Yields the warnings for the metrics whose names include no environment."""
    trials = row.get("eval/trials", 0)
    tasks = row.get("eval/distinct_tasks")
    failed = row.get("eval/failed_trials")
    if failed and "eval/cut_replies" in row:
        yield f"The environment raised in {failed} of {trials} trials, which count as lost."
    elif failed and row.get("eval/pass@1") is not None:
        yield (
            f"The environment or a request failed in {failed} of {trials + failed} trials, which "
            "an earlier release left out. The score may be too high: evaluate it again."
        )
    trimmed = row.get("eval/trimmed_pages")
    if trimmed:
        yield (
            f"{trimmed} observation(s) were cut to fit, or lost legal actions. Raise "
            "prompt.observation_tokens, prompt.menu_tokens or reply.trie_tokens."
        )
    cut = row.get("eval/cut_feedback")
    if cut:
        yield f"The feedback of {cut} turn(s) was cut to fit. Raise prompt.feedback_tokens."
    trained = row.get("eval/trained_tasks", 0)
    if trained:
        yield f"Not held out: the run has trained on {trained} of these {tasks} distinct tasks."
    elif trained is None:
        yield "These tasks may not be held out: they cannot be compared with those trained on."
    if tasks is not None and tasks < FEW_TASKS:
        yield f"The score rests on only {tasks} distinct task(s), and says little about others."
    if tasks is None and "eval/pass_low@1" in row:
        yield (
            "This interval is from version 0.1.0, which took repeats of a task for new tasks. It "
            "may be too narrow: `lamer eval` gives the right one."
        )
