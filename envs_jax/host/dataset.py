"""A dataset and a grader as an environment: each row is a task, and each attempt one answer."""

import copy
import inspect
import json
import numbers
import random
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from envs_jax.entries import find
from envs_jax.host import rows
from envs_jax.host.protocol import Observation, Reply, TextEnv
from envs_jax.host.serving import checked
from envs_jax.splits import Split, buckets


class Grade(NamedTuple):
    """The result of grading one answer.

    A grader may also return a plain tuple of these fields, or only a reward. A reward alone counts
    as a win if it is at least 1.

    Attributes:
        reward: The answer's reward.
        won: Whether the answer counts as a win.
        feedback: A text that later attempts are shown.
        metrics: Numbers to log, by name.
    """

    reward: float
    won: bool
    feedback: str = ""
    metrics: Mapping[str, float] | None = None


class Dataset(TextEnv):
    """A text environment whose tasks are the rows of a dataset, with a grader to score answers.

    The rows come from the file `data`, or from `datasets.load_dataset(id, **options)`. The agent
    sees the field of a row that `question` names. A row may also have the fields `id`, `kind`,
    `split` and `choices`.

    `grader` names a function as `module:function`. The function takes a row and a `Reply`, and
    returns a `Grade`. With `has_wins=False`, an answer only earns its reward, and the grader's
    `won` is ignored.

    Rows with the same question are kept in the same split. If `group_by` names a field, rows with
    the same value in that field are kept together instead. `version=1` reads and splits the rows as
    lamer-jax 0.2.0 did, for the runs of that release.
    """

    rules = "Answer the question. If you are wrong, you may get feedback and try again."
    action_format = "your answer"
    gives_feedback = True
    sees_replies = True
    replays = False  # A grader may be a model, and its grade may depend on the attempt.

    def __init__(
        self,
        grader: str,
        data: str | None = None,
        id: str | None = None,
        question: str = "question",
        group_by: str | None = None,
        version: int = 2,
        has_wins: bool = True,
        **options: Any,
    ) -> None:
        self.has_wins = has_wins
        self._name = grader
        self._grader = find(grader)
        self._question = question
        try:
            inspect.signature(self._grader).bind(None, None)
        except TypeError:
            raise ValueError(
                f"The grader {grader} must be a function that takes two arguments, (row, reply)."
            ) from None
        source = rows.Source(data, id, json.dumps(options), question, group_by, version)
        self._rows, self._splits, self.groups, self.kinds, self._digest = rows.load(source)

    def tasks(self, split: Split) -> Sequence[int]:
        buckets(split)  # Refuses an unknown name.
        return self._splits[split]

    def reset(self, task: int | dict[str, Any]) -> Observation:
        """Begins an attempt at `task`, which is a row's index or the fields of a new row."""
        if isinstance(task, dict):
            rows.check(task, self._question, "The row")
            self._row = rows.Row(task, origin="The row", id="")
        else:
            self._row = self._rows[task]
        return Observation(self._text(self._row), _choices(self._row))

    def step(self, action: str) -> Observation:
        """Grades the answer, which ends the attempt. A grader's error names the row."""
        fields, origin, row_id = self._row
        reply = action if isinstance(action, Reply) else Reply(action)
        try:
            reward, won, feedback, metrics = _grade(self._grader(copy.deepcopy(fields), reply))
            feedback = "" if feedback is None else feedback
            won = won if self.has_wins else False
            return checked(
                Observation(
                    "", reward=reward, done=True, won=won, feedback=feedback, metrics=metrics
                )
            )
        except Exception as error:
            where = f"{origin} (id {row_id})" if "id" in fields else origin
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
            raise RuntimeError(f"{where}: {self._name} failed with {cause}") from error

    def kind(self, task: int | dict[str, Any]) -> str:
        fields = task if isinstance(task, dict) else self._rows[task].fields
        kind = rows.kind(fields)
        return kind if kind in self.kinds else self.kinds[0]

    def task_id(self, task: int) -> str:
        return self._rows[task].id

    def openings(self) -> Iterator[Observation]:
        """Yields the first observation of each row, as `reset` returns it."""
        return (Observation(self._text(row), _choices(row)) for row in self._rows)

    def random_action(self, seen: Observation, rng: random.Random) -> str:
        """Returns one of the row's choices, or else a digit, which the most graders can read."""
        return rng.choice(seen.actions or string.digits)

    def symbols(self) -> Sequence[str]:
        letters = {letter for row in self._rows for letter in self._text(row)}
        answers = {f"<action>{text}</action>" for row in self._rows for text in _choices(row)}
        return [*string.printable, *letters, *answers, "<action>", "</action>"]

    def digest(self) -> str:
        return self._digest

    def _text(self, row: rows.Row) -> str:
        """Returns the row's question as the agent sees it."""
        return rows.question_text(row.fields[self._question])


def _choices(row: rows.Row) -> list[str]:
    """Returns the row's legal answers, or an empty list if any answer is legal."""
    return [str(choice).strip() for choice in row.fields.get("choices") or ()]


def _grade(given: Any) -> Grade:
    """Converts what a grader has returned to a `Grade`, or raises a `TypeError`."""
    if isinstance(given, numbers.Real | np.bool_):
        return Grade(float(given), float(given) >= 1)
    if isinstance(given, tuple) and 2 <= len(given) <= len(Grade._fields):
        reward, won, *_ = given
        if isinstance(reward, bool | np.bool_) and isinstance(won, float | np.floating):
            raise TypeError(
                f"the grader must return the reward first and then the win, not {given!r:.60}"
            )
        return Grade(*given)
    raise TypeError(
        f"the grader must return (reward, won, feedback) or a reward, not {given!r:.60}"
    )
