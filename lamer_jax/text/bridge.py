"""The host's side of a text environment: ids of replies in, ids of observations out."""

import dataclasses
import hashlib
import re
import threading
import traceback
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cachetools
import jax
import numpy as np

from envs_jax import Split
from envs_jax.host import Observation
from envs_jax.host.pool import Pool
from envs_jax.host.protocol import MAX_METRICS
from envs_jax.host.serving import Failure, Request
from lamer_jax.config import HostConfig, PromptConfig
from lamer_jax.text.automaton import THINK, THINK_END
from lamer_jax.text.dialogue import Info
from lamer_jax.text.grammar import ACTION_TAG, Grammar
from lamer_jax.text.host_game import TASK_LIMIT, WRITTEN, HostGame
from lamer_jax.text.ids import Ids
from lamer_jax.text.pages import encodable, texts
from lamer_jax.text.prompt import Page
from lamer_jax.text.trie import MOST_EDGES, TrieGrammar
from lamer_jax.text.vocabulary import Vocabulary

# Before a text is tokenized, each of its ends is cut to this many characters per token of room.
_CHARACTERS_PER_TOKEN = 64
_BEFORE_THE_TAGS = re.compile(
    rf"(?:{THINK}.*?(?:{THINK_END}|\Z)|(?!</?{ACTION_TAG}>).)*+", re.DOTALL
)


class View(NamedTuple):
    """An observation as arrays of fixed size, which is a text environment's state on the device."""

    page: Page
    summary: Ids
    action: Ids  # the one that led here
    choice: Any  # see `Trials`
    feedback: Ids | None
    legal: Any
    anchor: Any
    reward: Any
    done: Any
    won: Any
    task: Any  # its number, for a schedule
    info: Info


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


def name_hash(name: str) -> int:
    """Returns the hash that stands for a metric's name or an action on the device, never 0."""
    return zlib.crc32(name.encode(errors="replace")) or 1


def check_opening(seen: Observation, before: str | None) -> None:
    """Raises ValueError if an attempt's first observation has changed, or ends the game.

    `before` is the text that the trial's earlier attempts opened with, or None in the first
    attempt.
    """
    if before not in (None, seen.text):
        raise ValueError("reset gave another observation for the same task. Seed it by it.")
    if seen.done:
        raise ValueError("The game is over before its first action. Leave this task out.")


def _put(views: View, lane: int, view: View) -> None:
    """Writes `view` into one lane of `views`, in place."""
    for array, value in zip(jax.tree.leaves(views), jax.tree.leaves(view), strict=True):
        array[lane] = value


def _cached(function: Callable, size: int) -> Callable:
    """Returns `function` with a cache of `size` results, keyed by a hash of the arguments.

    The arguments are not kept, because a page may be of any size. Only the results are bounded.
    """

    def key(*args: Any) -> bytes:
        return hashlib.blake2b(ascii(args).encode(), digest_size=16).digest()

    return cachetools.cached(cachetools.LRUCache(size), key, threading.Lock())(function)


class Bridge:
    """Answers the device's callbacks: decodes replies, plays them and tokenizes the observations.

    Each trial in progress has a slot, which is `replica * lanes + lane`. Replicas call the bridge
    at the same time, each for its own slots. The callbacks never raise. They flag a trial as failed
    instead.
    """

    growing: frozenset[str] = frozenset()  # the limits that must not cut
    shows_history = True  # whether any prompt shows an earlier turn
    shows_wins = False  # whether any prompt follows a win

    def __init__(
        self,
        game: HostGame,
        words: Vocabulary,
        grammar: Grammar,
        prompt: PromptConfig,
        env: HostConfig,
        eval_tasks: int,
    ) -> None:
        self._game = game
        self._words = words
        self._grammar = grammar
        self._sizes = prompt
        self._max_failures = env.max_failures
        self._eval_tasks = eval_tasks
        self._pool = Pool(game.entry, game.arguments, env.workers, env.timeout)
        self._trials: dict[int, _Trial] = {}
        self._failures: list[str] = []
        self._needs: dict[str, int] = {}
        self._lock = threading.Lock()
        self.metric_names: set[str] = set()
        # A group's trials see the same pages, again and again.
        self._fit = _cached(self._fit_uncached, 1024)
        self._legal = _cached(self._legal_uncached, 256)

    def close(self) -> None:
        """Ends the workers. Every later trial fails."""
        self._pool.close()

    def take_failures(self) -> list[str]:
        """Returns the reasons why trials have failed since the last call."""
        with self._lock:
            failures, self._failures = self._failures, []
        return failures

    def take_needs(self) -> list[tuple[str, int]]:
        """Returns the limits that texts have outgrown, as `Dialogue.take_needs` describes."""
        with self._lock:
            needs, self._needs = self._needs, {}
        return list(needs.items())

    def listed_actions(self, slot: int, first: bool) -> Sequence[str]:
        """Returns the legal actions of a slot's latest observation, or of its `first` one."""
        return self._trials[slot].legal_actions[first]

    def opening(self, slot: int) -> str:
        """Returns the text that a slot's trial has opened with."""
        return self._trials[slot].opening or ""

    def blank(self, lanes: int) -> View:
        """Returns an empty view of NumPy arrays, each with the leading axis [lanes]."""
        sizes = self._sizes

        def zeros(dtype: Any, *shape: int) -> Any:
            return np.zeros((lanes, *shape), dtype)

        def ids(capacity: int) -> Ids:
            return Ids(zeros(np.int32, capacity), zeros(np.int32))

        if isinstance(self._grammar, TrieGrammar):
            legal = zeros(np.int32, self._grammar.config.trie_tokens, 4)
        else:
            legal = np.ones((lanes, 1), bool)
        info = Info(*(zeros(default.dtype) for default in Info()))
        return View(
            page=Page(ids(sizes.observation_tokens), ids(max(sizes.menu_tokens, 1))),
            summary=ids(sizes.summary_tokens),
            action=ids(sizes.action_tokens),
            choice=zeros(np.uint32),
            feedback=ids(sizes.feedback_tokens) if self._game.described.gives_feedback else None,
            legal=legal,
            anchor=zeros(np.uint32, 2),
            reward=zeros(np.float32),
            done=zeros(bool),
            won=zeros(bool),
            task=zeros(np.int32),
            info=info._replace(metrics=zeros(np.uint32, MAX_METRICS, 2)),
        )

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
        views = self.blank(1)
        trial = _Trial(task=0, actions=[] if action is None else [action])
        _put(views, 0, self._view(trial, seen, kind=0))
        return views

    def _slots(self, replica: Any, wanted: np.ndarray) -> dict[int, int]:
        """Returns the slot of each wanted lane."""
        return {lane: int(replica) * len(wanted) + lane for lane in np.flatnonzero(wanted).tolist()}

    def _serve(self, replica: Any, wanted: Any, change: Callable[[int, int], None]) -> View:
        """Calls `change(lane, slot)` on each wanted lane, plays it, and returns the views."""
        slots = self._slots(replica, np.asarray(wanted))
        views = self.blank(len(wanted))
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
        """Tokenizes one observation, and records the growing limits that it exceeds."""
        if seen.won and not self._game.has_wins:
            raise ValueError("The environment has has_wins = False, but has reported a win.")
        is_opening = not trial.actions
        if is_opening:
            check_opening(seen, trial.opening)
            trial.opening = seen.text
        trial.legal_actions[is_opening] = seen.actions
        action = "" if is_opening else trial.actions[-1]
        shown = texts(seen, action, self._words, self._game.symbolic)
        too_long: dict[str, int] = {}  # the tokens that each limit would need

        def fit(text: str, name: str, is_shown: bool = True) -> Ids:
            """Returns the ids of `text` that fit `prompt.<name>`, and notes if there are more."""
            capacity = max(getattr(self._sizes, name), 1)
            ids, tokens = self._fit(text, capacity)
            key = f"prompt.{name}"
            if tokens > capacity and (is_shown or key not in self.growing):
                too_long[key] = tokens
            return ids

        menu = shown.menu if self._sizes.menu_tokens or self._menu_grows else ""
        page = Page(fit(shown.page, "observation_tokens"), fit(menu, "menu_tokens"))
        in_history = self.shows_history and not is_opening and (self.shows_wins or not seen.won)
        summary = fit(shown.summary, "summary_tokens", in_history)
        echo = fit(shown.action, "action_tokens", in_history)
        feedback = None
        if self._game.described.gives_feedback:
            feedback = fit(shown.feedback, "feedback_tokens", in_history)
        legal, left_out, edges = self._legal(None if seen.done else tuple(seen.actions))
        if edges:
            too_long["reply.trie_tokens"] = edges

        outgrown = {key: tokens for key, tokens in too_long.items() if key in self.growing}
        with self._lock:
            for key, tokens in outgrown.items():
                self._needs[key] = max(tokens, self._needs.get(key, 0))
        cut = {key.removeprefix("prompt.").removesuffix("_tokens") for key in too_long}
        is_numbered = isinstance(trial.task, int) and 0 <= trial.task < TASK_LIMIT
        digest = hashlib.blake2b(seen.text.encode(errors="replace"), digest_size=8).digest()
        return View(
            page=page,
            summary=summary,
            action=echo,
            choice=name_hash(action) if action else 0,
            feedback=feedback,
            legal=legal,
            anchor=np.frombuffer(digest, "<u4"),
            reward=seen.reward,
            done=seen.done,
            won=seen.won,
            task=trial.task if is_numbered else -1,
            info=Info(
                score=seen.score,
                kind=kind,
                trimmed=bool(cut & {"observation", "menu"}) or left_out > 0,
                failed=bool(outgrown),
                cut_feedback="feedback" in cut,
                metrics=self._metrics(seen),
                cut_history=in_history and bool(cut & {"summary", "action"}),
            ),
        )

    @property
    def _menu_grows(self) -> bool:
        """Whether the menu's limit may grow. It starts at 0 if the sample had no legal actions."""
        return "prompt.menu_tokens" in self.growing and not self._game.symbolic

    def _metrics(self, seen: Observation) -> np.ndarray:
        """Returns uint32[MAX_METRICS, 2]: a hash of each metric's name, and its float32's bits."""
        slots = np.zeros((MAX_METRICS, 2), np.uint32)
        for slot, (name, value) in enumerate((seen.metrics or {}).items()):
            self.metric_names.add(name)
            slots[slot] = name_hash(name), np.float32(value).view(np.uint32)
        return slots

    def _fit_uncached(self, text: str, capacity: int) -> tuple[Ids, int]:
        """Returns the ids that fit `capacity`, and about how many tokens the whole text has.

        A text that is too long loses its middle, because titles, prices and tasks stand at the
        ends.
        """
        end_length = _CHARACTERS_PER_TOKEN * capacity
        if len(text) > 2 * end_length and not self._game.symbolic:
            ids = self._words.encode(encodable(text[:end_length] + text[-end_length:]))
            needed = max(len(ids) * len(text) // (2 * end_length), capacity + 1)
        else:
            ids = self._words.encode(encodable(text))
            needed = len(ids)
        if needed > capacity:
            gap = [] if self._game.symbolic else self._words.encode(" ...")[: capacity // 4]
            kept = min(capacity - len(gap), len(ids))
            tail_length = kept // 3
            head = kept - tail_length
            tail = len(ids) - tail_length
            while 0 < head < len(ids) and self._continues(ids[head]):
                head -= 1
            while tail < len(ids) and self._continues(ids[tail]):
                tail += 1
            ids = [*ids[:head], *gap, *ids[tail:]]
        tokens: Any = np.zeros(capacity, np.int32)
        tokens[: len(ids)] = ids
        return Ids(tokens, np.int32(len(ids))), needed  # type: ignore[arg-type]

    def _continues(self, token: int) -> bool:
        """Returns whether a token starts in the middle of a UTF-8 character."""
        return self._words.spellings[token][0] & 0xC0 == 0x80

    def _legal_uncached(self, actions: tuple[str, ...] | None) -> tuple[Any, int, int]:
        """Returns a view's `legal`, the number of actions left out, and the edges they all need.

        `actions` is None once the game is over. The number of edges is 0 unless a larger trie would
        help. Without a trie to build, `legal` is a scalar that fills the lane's array.
        """
        if not isinstance(self._grammar, TrieGrammar):
            return True, 0, 0
        if actions is None:
            return 0, 0, 0
        legal, left_out = self._grammar.build(map(encodable, actions))
        edges = self._grammar.edges_needed(map(encodable, actions)) if left_out else 0
        if len(legal) >= min(edges, MOST_EDGES):
            edges = 0
        has_edges = legal[1:].any()  # Row 0 is not an edge.
        will_grow = edges > 0 and "reply.trie_tokens" in self.growing
        if not has_edges and not will_grow:
            raise ValueError(
                f"None of the {len(actions)} legal actions fits a reply. List some, raise "
                "reply.max_tokens and reply.trie_tokens, or set reply.mask to grammar."
            )
        return legal, left_out, edges
