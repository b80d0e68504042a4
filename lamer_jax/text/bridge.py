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
from lamer_jax.config import EnvConfig, PromptConfig
from lamer_jax.text.automaton import THINK, THINK_END
from lamer_jax.text.dialogue import Info
from lamer_jax.text.grammar import ACTION_TAG, Grammar
from lamer_jax.text.host_game import WRITTEN, HostGame
from lamer_jax.text.ids import Ids
from lamer_jax.text.pages import encodable, offered, texts
from lamer_jax.text.prompt import Page
from lamer_jax.text.trie import MOST_EDGES, TrieGrammar
from lamer_jax.text.vocabulary import Vocabulary

_CHARACTERS = 64  # More than this for each token of room are cut before tokenizing.
_BEFORE_THE_TAGS = re.compile(
    rf"(?:{THINK}.*?(?:{THINK_END}|\Z)|(?!</?{ACTION_TAG}>).)*+", re.DOTALL
)


class View(NamedTuple):
    """An observation in arrays. It is a text environment's state on the device."""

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
    info: Info


@dataclasses.dataclass
class _Trial:
    task: int
    actions: list[str]
    replies: list[str] = dataclasses.field(default_factory=list)
    attempt: int = 1
    opening: str | None = None
    failed: bool = False
    offered: dict[bool, Sequence[str]] = dataclasses.field(default_factory=dict)


def read_action(reply: str) -> str:
    """What stands between the first closing tag and the last opening tag before it.

    A block of thinking before the first tag is passed over, as `automaton.py` does it.
    """
    reply = _BEFORE_THE_TAGS.sub("", reply, count=1)
    head, closed, _ = reply.partition(f"</{ACTION_TAG}>")
    _, opened, action = head.rpartition(f"<{ACTION_TAG}>")
    return action.strip() if closed and opened else ""


def name_hash(name: str) -> int:
    """A metric's name, or an action, on the device. It is never 0."""
    return zlib.crc32(name.encode(errors="replace")) or 1


def check_opening(seen: Observation, before: str | None) -> None:
    """`before` is what the trial's earlier attempts opened with."""
    if before not in (None, seen.text):
        raise ValueError("reset gave another observation for the same task. Seed it by it.")
    if seen.done:
        raise ValueError("The game is over before its first action. Leave this task out.")


def _put(views: View, lane: int, view: View) -> None:
    for array, value in zip(jax.tree.leaves(views), jax.tree.leaves(view), strict=True):
        array[lane] = value


def _cached(function: Callable, size: int) -> Callable:
    """By a hash of the arguments: a page may be of any size, and only the results are bounded."""

    def key(*args: Any) -> bytes:
        return hashlib.blake2b(ascii(args).encode(), digest_size=16).digest()

    return cachetools.cached(cachetools.LRUCache(size), key, threading.Lock())(function)


class Bridge:
    """Replicas call this at the same time, each for slots of its own. It never raises."""

    growing: frozenset[str] = frozenset()  # the limits that must not cut
    shows_history = True  # whether any prompt shows an earlier turn

    def __init__(
        self,
        game: HostGame,
        words: Vocabulary,
        grammar: Grammar,
        prompt: PromptConfig,
        env: EnvConfig,
        eval_tasks: int,
    ) -> None:
        self._game, self._words, self._grammar, self._sizes = game, words, grammar, prompt
        self._max_failures, self._eval_tasks = env.max_failures, eval_tasks
        self._pool = Pool(game.entry, game.arguments, env.workers, env.timeout)
        self._trials: dict[int, _Trial] = {}
        self._failures: list[str] = []
        self._needs: dict[str, int] = {}
        self._lock = threading.Lock()
        self.metric_names: set[str] = set()
        # A group's trials see the same pages, again and again.
        self._fit = _cached(self._fit_anew, 1024)
        self._legal = _cached(self._legal_anew, 256)

    def close(self) -> None:
        self._pool.close()

    def take_failures(self) -> list[str]:
        """Why trials have failed since the last call."""
        with self._lock:
            failures, self._failures = self._failures, []
        return failures

    def take_needs(self) -> list[tuple[str, int]]:
        """See `Dialogue.take_needs`."""
        with self._lock:
            needs, self._needs = self._needs, {}
        return list(needs.items())

    def offered(self, slot: int, first: bool) -> list[str]:
        """The legal actions of a slot's latest observation, or of its `first` one."""
        return list(self._trials[slot].offered[first])

    def blank(self, lanes: int) -> View:
        sizes, trie = self._sizes, isinstance(self._grammar, TrieGrammar)

        def zeros(dtype: Any, *shape: int) -> Any:
            return np.zeros((lanes, *shape), dtype)

        def ids(capacity: int) -> Ids:
            return Ids(zeros(np.int32, capacity), zeros(np.int32))

        return View(
            page=Page(ids(sizes.observation_tokens), ids(max(sizes.menu_tokens, 1))),
            summary=ids(sizes.summary_tokens),
            action=ids(sizes.action_tokens),
            choice=zeros(np.uint32),
            feedback=ids(sizes.feedback_tokens) if self._game.described.gives_feedback else None,
            legal=zeros(np.int32, self._grammar.config.trie_tokens, 4) if trie else ~zeros(bool, 1),
            anchor=zeros(np.uint32, 2),
            reward=zeros(np.float32),
            done=zeros(bool),
            won=zeros(bool),
            info=Info(*(zeros(default.dtype) for default in Info()))._replace(
                metrics=zeros(np.uint32, MAX_METRICS, 2)
            ),
        )

    def open(self, split: Split, replica: Any, wanted: Any, task_keys: Any) -> View:
        def begin(lane: int, slot: int) -> None:
            key = np.asarray(task_keys)[lane]
            # What only fills up an evaluation's last batch is not played.
            padding = split != "train" and self._eval_tasks <= int(key[-1]) != WRITTEN
            self._trials[slot] = _Trial(self._game.task(split, key), [], failed=padding)

        return self._serve(replica, wanted, begin)

    def step(self, replica: Any, wanted: Any, replies: Ids, first: Any) -> View:
        tokens, lengths, first = map(np.asarray, (*replies, first))

        def restart(lane: int, slot: int) -> None:
            trial = self._trials[slot]
            trial.actions, trial.replies, trial.attempt = [], [], trial.attempt + 1

        def play(lane: int, slot: int) -> None:
            trial, reply = self._trials[slot], tokens[lane, : lengths[lane]].tolist()
            trial.actions = [*trial.actions, self.action(reply)]
            if self._game.described.sees_replies:
                text = self._words.decode([t for t in reply if t not in self._words.end])
                in_prompt = self._words.thought_start + self._grammar.forced(ACTION_TAG)
                trial.replies = [*trial.replies, in_prompt + text]

        # The device shows the first attempt's opening again. This makes sure that it is true.
        slots = self._slots(replica, np.asarray(wanted) & first)
        again = np.zeros(len(first), bool)
        again[[lane for lane, slot in slots.items() if self._trials[slot].actions]] = True
        if again.any():
            self._serve(replica, again, restart)
        return self._serve(replica, wanted, play)

    def action(self, reply: Sequence[int]) -> str:
        answer = self._words.decode(self._grammar.answer(reply))
        return read_action(self._grammar.forced(ACTION_TAG) + answer)

    def told(self, seen: Observation, action: str | None) -> View:
        """One lane's view of a game that someone else plays, at its start or after `action`."""
        views = self.blank(1)
        _put(views, 0, self._view(_Trial(0, [] if action is None else [action]), seen, 0))
        return views

    def _slots(self, replica: Any, wanted: np.ndarray) -> dict[int, int]:
        return {lane: int(replica) * len(wanted) + lane for lane in np.flatnonzero(wanted).tolist()}

    def _serve(self, replica: Any, wanted: Any, change: Callable[[int, int], None]) -> View:
        slots, views = self._slots(replica, np.asarray(wanted)), self.blank(len(wanted))
        for lane, slot in slots.items():
            change(lane, slot)
        trials = {lane: self._trials[slot] for lane, slot in slots.items()}
        requests = {
            lane: Request(slots[lane], trial.task, trial.actions, trial.replies, trial.attempt)
            for lane, trial in trials.items()
            if not trial.failed and len(self._failures) < self._max_failures
        }
        answers = dict(
            zip(requests, self._pool.play([*requests.values()], self._fail), strict=True)
        )
        for lane, trial in trials.items():
            answer = answers.get(lane)
            try:
                if isinstance(answer, Observation):
                    _put(views, lane, self._view(trial, answer, self._game.kind(trial.task)))
                    trial.failed = bool(views.info.failed[lane])
                    continue
                if answer is not None and answer.on_action:
                    views.info.kind[lane] = self._game.kind(trial.task)
                    views.choice[lane] = name_hash(trial.actions[-1]) if trial.actions[-1] else 0
                    views.done[lane] = views.info.raised[lane] = True
                    continue
            except Exception:
                self._fail(requests[lane], Failure(traceback.format_exc()))
            trial.failed = views.done[lane] = views.info.failed[lane] = True
        return views

    def _fail(self, request: Request, failure: Failure) -> bool:
        """Returns whether there have been so many failures that the run will stop."""
        with self._lock:
            self._failures.append(request.failure(failure.cause))
            return len(self._failures) >= self._max_failures

    def _view(self, trial: _Trial, seen: Observation, kind: int) -> View:
        if not trial.actions:
            check_opening(seen, trial.opening)
            trial.opening = seen.text
        trial.offered[not trial.actions] = offered(seen)
        action = (trial.actions or [""])[-1]
        shown = texts(seen, action, self._words, self._game.symbolic)
        too_long: dict[str, int] = {}  # the tokens that each limit would need

        def fit(text: str, name: str, is_shown: bool = True) -> Ids:
            capacity = max(getattr(self._sizes, name), 1)
            ids, tokens = self._fit(text, capacity)
            key = f"prompt.{name}"
            if tokens > capacity and (is_shown or key not in self.growing):
                too_long[key] = tokens
            return ids

        menu = shown.menu if self._sizes.menu_tokens or self._menu_grows else ""
        page = Page(fit(shown.page, "observation_tokens"), fit(menu, "menu_tokens"))
        in_history = self.shows_history and bool(trial.actions) and not seen.won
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
            self._needs |= {key: max(n, self._needs.get(key, 0)) for key, n in outgrown.items()}
        cut = {key.removeprefix("prompt.").removesuffix("_tokens") for key in too_long}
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
        """A sample without legal actions gives the menu no room at all."""
        return "prompt.menu_tokens" in self.growing and not self._game.symbolic

    def _metrics(self, seen: Observation) -> np.ndarray:
        slots = np.zeros((MAX_METRICS, 2), np.uint32)
        for slot, (name, value) in enumerate((seen.metrics or {}).items()):
            self.metric_names.add(name)
            slots[slot] = name_hash(name), np.float32(value).view(np.uint32)
        return slots

    def _fit_anew(self, text: str, capacity: int) -> tuple[Ids, int]:
        """Returns the ids that fit, and about how many the whole text has.

        A text that is too long loses its middle: titles, prices and tasks stand at the ends.
        """
        room = _CHARACTERS * capacity
        cut = len(text) > 2 * room and not self._game.symbolic
        ids = self._words.encode(encodable(text[:room] + text[-room:] if cut else text))
        needed = max(len(ids) * len(text) // (2 * room), capacity + 1) if cut else len(ids)
        if needed > capacity:
            gap = [] if self._game.symbolic else self._words.encode(" ...")[: capacity // 4]
            kept = min(capacity - len(gap), len(ids))
            head, tail = kept - kept // 3, len(ids) - kept // 3
            while 0 < head < len(ids) and self._continues(ids[head]):
                head -= 1
            while tail < len(ids) and self._continues(ids[tail]):
                tail += 1
            ids = [*ids[:head], *gap, *ids[tail:]]
        tokens: Any = np.zeros(capacity, np.int32)
        tokens[: len(ids)] = ids
        return Ids(tokens, np.int32(len(ids))), needed  # type: ignore[arg-type]

    def _continues(self, token: int) -> bool:
        """Whether it starts in the middle of a character."""
        return self._words.spellings[token][0] & 0xC0 == 0x80

    def _legal_anew(self, actions: tuple[str, ...] | None) -> tuple[Any, int, int]:
        """Returns the trie, how many actions it lacks, and the edges that more would take."""
        if not isinstance(self._grammar, TrieGrammar):
            return True, 0, 0
        if actions is None:
            return 0, 0, 0
        legal, left_out = self._grammar.build(map(encodable, actions))
        edges = self._grammar.edges_needed(map(encodable, actions)) if left_out else 0
        if not len(legal) < min(edges, MOST_EDGES):
            edges = 0
        if not legal[1:].any() and not (edges and "reply.trie_tokens" in self.growing):
            raise ValueError(
                f"None of the {len(actions)} legal actions fits a reply. List some, raise "
                "reply.max_tokens and reply.trie_tokens, or set reply.mask to grammar."
            )
        return legal, left_out, edges
