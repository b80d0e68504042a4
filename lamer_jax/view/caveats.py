"""What a reader of a score has to know. Wherever a score is shown, so are these."""

from collections.abc import Iterator, Mapping
from typing import Any

from lamer_jax.view.metric_names import having, of_environment

FEW_TASKS = 30
# Where runs differ in these, their scores are not of the same tasks and rules.
TASK_KEYS = (
    "env.",
    "trial.turns",
    "eval.split",
    "eval.task",
    "eval.temp",
    "eval.top_",
    "train.mix",
)


def caveats(row: Mapping[str, Any]) -> Iterator[str]:
    """For the metrics of one evaluation, on one environment or on several."""
    yield from _of_one(row)
    for name in filter(None, having(row, "eval/distinct_tasks")):
        yield from (f"{name}: {text}" for text in _of_one(of_environment(row, name)))


def _of_one(row: Mapping[str, Any]) -> Iterator[str]:
    trials, tasks = row.get("eval/trials", 0), row.get("eval/distinct_tasks")
    failed = row.get("eval/failed_trials")
    if failed and "eval/cut_replies" in row:
        yield f"The environment raised in {failed} of {trials} trials, which count as lost."
    elif failed and row.get("eval/pass@1") is not None:
        yield (
            f"The environment or a request failed in {failed} of {trials + failed} trials, which "
            "an earlier release left out. The score may be too high: evaluate it again."
        )
    if trimmed := row.get("eval/trimmed_pages"):
        yield (
            f"{trimmed} observation(s) were cut to fit, or lost legal actions. Raise "
            "prompt.observation_tokens, prompt.menu_tokens or reply.trie_tokens."
        )
    if cut := row.get("eval/cut_feedback"):
        yield f"The feedback of {cut} turn(s) was cut to fit. Raise prompt.feedback_tokens."
    if trained := row.get("eval/trained_tasks"):
        yield f"Not held out: the run has trained on {trained} of these {tasks} distinct tasks."
    elif row.get("eval/trained_tasks", 0) is None:
        yield "These tasks may not be held out: they cannot be compared with those trained on."
    if tasks is not None and tasks < FEW_TASKS:
        yield f"The score rests on only {tasks} distinct task(s), and says little about others."
    if tasks is None and "eval/pass_low@1" in row:
        yield (
            "This interval is from version 0.1.0, which took repeats of a task for new tasks. It "
            "may be too narrow: `lamer eval` gives the right one."
        )
