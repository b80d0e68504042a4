"""The host's side of a text environment: ids of replies in, ids of observations out."""

import dataclasses
import re
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from envs_jax import Split
from envs_jax.host import Observation
from envs_jax.host.pool import Pool
from envs_jax.host.serving import Failure, Request
from lamer_jax.config import HostConfig
from lamer_jax.text.automaton import THINK, THINK_END
from lamer_jax.text.grammar import ACTION_TAG, Grammar
from lamer_jax.text.host_game import WRITTEN, HostGame
from lamer_jax.text.ids import Ids
from lamer_jax.text.views import View, Viewer, name_hash
from lamer_jax.text.vocabulary import Vocabulary

_BEFORE_THE_TAGS = re.compile(
    rf"(?:{THINK}.*?(?:{THINK_END}|\Z)|(?!</?{ACTION_TAG}>).)*+", re.DOTALL
)


@dataclasses.dataclass
class _Trial:
    """What the host keeps of a trial in progress."""

    task: int
    actions: list[str]  # of the current attempt
    replies: list[str] = dataclasses.field(default_factory=list)
    attempt: int = 1
    opening: str | None = None
    failed: bool = False
    # The legal actions of the first observation (True) and of the latest one after it (False).
    legal_actions: dict[bool, Sequence[str]] = dataclasses.field(default_factory=dict)


def read_action(reply: str) -> str:
    """Returns the text between the first closing tag and the last opening tag before it.

    The result is empty if either tag is missing. A block of thinking before the first tag is
    skipped, as in `automaton.py`.
    """
    reply = _BEFORE_THE_TAGS.sub("", reply, count=1)
    head, closed, _ = reply.partition(f"</{ACTION_TAG}>")
    _, opened, action = head.rpartition(f"<{ACTION_TAG}>")
    return action.strip() if closed and opened else ""


def check_opening(seen: Observation, before: str | None) -> None:
    """Raises ValueError if an attempt's first observation has changed, or ends the game.

    `before` is the text that the trial's earlier attempts opened with, or None in the first
    attempt.
    """
    if before not in (None, seen.text):
        raise ValueError(
            "reset gave another observation for the same task. Seed all randomness in reset with "
            "the task's number."
        )
    if seen.done:
        raise ValueError("The game is over before its first action. Leave this task out.")


def _put(views: View, lane: int, view: View) -> None:
    """Writes `view` into one lane of `views`, in place."""
    for array, value in zip(jax.tree.leaves(views), jax.tree.leaves(view), strict=True):
        array[lane] = value


class Bridge:
    """Answers the device's callbacks: decodes replies, plays them and tokenizes the observations.

    Each trial in progress has a slot, which is `replica * lanes + lane`. Replicas call the bridge
    at the same time, each for its own slots. The callbacks never raise. They flag a trial as failed
    instead.
    """

    def __init__(
        self,
        game: HostGame,
        words: Vocabulary,
        grammar: Grammar,
        viewer: Viewer,
        env: HostConfig,
        eval_tasks: int,
    ) -> None:
        self._game = game
        self._words = words
        self._grammar = grammar
        self.viewer = viewer
        self._max_failures = env.max_failures
        self._eval_tasks = eval_tasks
        self._pool = Pool(game.entry, game.arguments, env.workers, env.timeout)
        self._trials: dict[int, _Trial] = {}
        self._failures: list[str] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        """Ends the workers. Every later trial fails."""
        self._pool.close()

    def take_failures(self) -> list[str]:
        """Returns the reasons why trials have failed since the last call."""
        with self._lock:
            failures, self._failures = self._failures, []
        return failures

    def listed_actions(self, slot: int, first: bool) -> Sequence[str]:
        """Returns the legal actions of a slot's latest observation, or of its `first` one."""
        return self._trials[slot].legal_actions[first]

    def opening(self, slot: int) -> str:
        """Returns the text that a slot's trial has opened with."""
        return self._trials[slot].opening or ""

    def open(self, split: Split, replica: Any, wanted: Any, task_keys: Any) -> View:
        """Starts a trial in each wanted lane, and returns the first views of all lanes.

        `wanted` is bool[lanes], and `task_keys` is uint32[lanes, 3]. Other lanes get a blank view.
        """

        def begin(lane: int, slot: int) -> None:
            key = np.asarray(task_keys)[lane]
            number = int(key[-1])
            # A task that only fills up an evaluation's last batch is not played.
            padding = split != "train" and number >= self._eval_tasks and number != WRITTEN
            self._trials[slot] = _Trial(self._game.task(split, key), [], failed=padding)

        return self._serve(replica, wanted, begin)

    def reopen(self, split: Split, replica: Any, wanted: Any, last: Any, chosen: Any) -> View:
        """Starts an attempt at the `chosen` task in each wanted lane, as `open` starts a trial.

        `last` and `chosen` are int[lanes]. A trial fails if its schedule leaves the split.
        """

        def begin(lane: int, slot: int) -> None:
            trial, task = self._trials[slot], int(chosen[lane])
            if task == last[lane]:
                task = trial.task
            elif not trial.failed and not self._game.holds(split, task):
                cause = f"trial.schedule has chosen a task outside the {split} split."
                self._fail(Request(slot, task, []), Failure(f"{cause} Use ending.draw(key)."))
                trial.failed = True
            self._trials[slot] = _Trial(task, [], failed=trial.failed)

        return self._serve(replica, wanted, begin)

    def step(self, replica: Any, wanted: Any, replies: Ids, first: Any, attempt: Any) -> View:
        """Plays the reply of each wanted lane, and returns the next views of all lanes.

        All arguments have the leading axis [lanes]. `first` marks the replies that begin an
        attempt, and `attempt` counts from 0. Other lanes get a blank view.
        """
        tokens, lengths, first, attempt = map(np.asarray, (*replies, first, attempt))

        def restart(lane: int, slot: int) -> None:
            trial = self._trials[slot]
            trial.actions = []
            trial.replies = []

        def play(lane: int, slot: int) -> None:
            trial = self._trials[slot]
            trial.attempt = int(attempt[lane]) + 1
            reply = tokens[lane, : lengths[lane]].tolist()
            trial.actions = [*trial.actions, self.action(reply)]
            if self._game.described.sees_replies:
                text = self._words.decode([t for t in reply if t not in self._words.end])
                in_prompt = self._words.thought_start + self._grammar.forced(ACTION_TAG)
                trial.replies = [*trial.replies, in_prompt + text]

        # In a later attempt the device has shown the first attempt's opening again. Reset the
        # game before playing, to check that it does open in the same way.
        slots = self._slots(replica, np.asarray(wanted) & first)
        restarting = np.zeros(len(first), bool)
        for lane, slot in slots.items():
            if self._trials[slot].actions:
                restarting[lane] = True
        if restarting.any():
            self._serve(replica, restarting, restart)
        return self._serve(replica, wanted, play)

    def action(self, reply: Sequence[int]) -> str:
        """Returns the action in a reply's ids, or an empty string if there is none."""
        answer = self._words.decode(self._grammar.answer(reply))
        return read_action(self._grammar.forced(ACTION_TAG) + answer)

    def told(self, seen: Observation, action: str | None) -> View:
        """Returns the view, with one lane, of an observation from a game that the caller runs.

        `action` led to the observation, and is None at the start of an attempt.
        """
        views = self.viewer.blank(1)
        trial = _Trial(task=0, actions=[] if action is None else [action])
        _put(views, 0, self._view(trial, seen, kind=0))
        return views

    def _slots(self, replica: Any, wanted: np.ndarray) -> dict[int, int]:
        """Returns the slot of each wanted lane."""
        return {lane: int(replica) * len(wanted) + lane for lane in np.flatnonzero(wanted).tolist()}

    def _serve(self, replica: Any, wanted: Any, change: Callable[[int, int], None]) -> View:
        """Calls `change(lane, slot)` on each wanted lane, plays it, and returns the views."""
        slots = self._slots(replica, np.asarray(wanted))
        views = self.viewer.blank(len(wanted))
        for lane, slot in slots.items():
            change(lane, slot)
        trials = {lane: self._trials[slot] for lane, slot in slots.items()}
        requests = {
            lane: Request(slots[lane], trial.task, trial.actions, trial.replies, trial.attempt)
            for lane, trial in trials.items()
            if not trial.failed and len(self._failures) < self._max_failures
        }
        results = self._pool.play(list(requests.values()), self._fail)
        answers = dict(zip(requests, results, strict=True))
        for lane, trial in trials.items():
            answer = answers.get(lane)
            try:
                if isinstance(answer, Observation):
                    _put(views, lane, self._view(trial, answer, self._game.kind(trial.task)))
                    trial.failed = bool(views.info.failed[lane])
                    continue
                if answer is not None and answer.on_action:
                    # The environment raised on the action, so the trial is lost but still counts.
                    views.info.kind[lane] = self._game.kind(trial.task)
                    action = trial.actions[-1]
                    views.choice[lane] = name_hash(action) if action else 0
                    views.done[lane] = views.info.raised[lane] = True
                    continue
            except Exception:
                self._fail(requests[lane], Failure(traceback.format_exc()))
            trial.failed = views.done[lane] = views.info.failed[lane] = True
        return views

    def _fail(self, request: Request, failure: Failure) -> bool:
        """Records a failure, and returns whether there have been so many that the run will stop."""
        with self._lock:
            self._failures.append(request.failure(failure.cause))
            return len(self._failures) >= self._max_failures

    def _view(self, trial: _Trial, seen: Observation, kind: int) -> View:
        """Checks an observation, keeps what the trial needs of it, and returns its view."""
        if seen.won and not self._game.has_wins:
            raise ValueError(
                "The environment has has_wins = False, but has reported a win. Remove has_wins, or "
                "never set `won`."
            )
        is_opening = not trial.actions
        if is_opening:
            check_opening(seen, trial.opening)
            trial.opening = seen.text
        trial.legal_actions[is_opening] = seen.actions
        action = None if is_opening else trial.actions[-1]
        return self.viewer.view(seen, action, trial.task, kind)
