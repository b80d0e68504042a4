"""Tokenizes a text environment's observations into arrays of fixed size."""

import hashlib
import threading
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import cachetools
import numpy as np

from envs_jax.host import Observation
from envs_jax.host.protocol import MAX_METRICS
from lamer_jax.config import PromptConfig, TrialConfig
from lamer_jax.text.dialogue import Info
from lamer_jax.text.grammar import Grammar
from lamer_jax.text.host_game import TASK_LIMIT, HostGame
from lamer_jax.text.ids import Ids
from lamer_jax.text.pages import encodable, texts
from lamer_jax.text.prompt import Page
from lamer_jax.text.trie import MOST_EDGES, TrieGrammar
from lamer_jax.text.vocabulary import Vocabulary

# Before a text is tokenized, each of its ends is cut to this many characters per token of room.
_CHARACTERS_PER_TOKEN = 64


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


def name_hash(name: str) -> int:
    """Returns the hash that stands for a metric's name or an action on the device, never 0."""
    return zlib.crc32(name.encode(errors="replace")) or 1


def _cached(function: Callable, size: int) -> Callable:
    """Returns `function` with a cache of `size` results, keyed by a hash of the arguments.

    The arguments are not kept, because a page may be of any size. Only the results are bounded.
    """

    def key(*args: Any) -> bytes:
        return hashlib.blake2b(ascii(args).encode(), digest_size=16).digest()

    return cachetools.cached(cachetools.LRUCache(size), key, threading.Lock())(function)


class Viewer:
    """Makes the `View` of each observation, and notes the limits that its texts exceed."""

    growing: frozenset[str] = frozenset()  # the limits that must not cut

    def __init__(
        self,
        game: HostGame,
        words: Vocabulary,
        grammar: Grammar,
        prompt: PromptConfig,
        trial: TrialConfig,
    ) -> None:
        self._game = game
        self._words = words
        self._grammar = grammar
        self._sizes = prompt
        self._shows_history = trial.turns > 1 or trial.remembers  # in any prompt
        self._shows_wins = not trial.ends_at_a_win
        self._needs: dict[str, int] = {}
        self._lock = threading.Lock()
        self.metric_names: set[str] = set()
        # A group's trials see the same pages, again and again.
        self._fit = _cached(self._fit_uncached, 1024)
        self._legal = _cached(self._legal_uncached, 256)

    def take_needs(self) -> list[tuple[str, int]]:
        """Returns the limits that texts have outgrown, as `Dialogue.take_needs` describes."""
        with self._lock:
            needs, self._needs = self._needs, {}
        return list(needs.items())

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

    def view(self, seen: Observation, action: str | None, task: Any, kind: int) -> View:
        """Tokenizes the observation that `action` has led to. That is None for an opening."""
        is_opening = action is None
        action = action or ""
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
        in_history = self._shows_history and not is_opening and (self._shows_wins or not seen.won)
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
        is_numbered = isinstance(task, int) and 0 <= task < TASK_LIMIT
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
            task=task if is_numbered else -1,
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
                f"None of the {len(actions)} legal actions fits a reply. Make the environment list "
                "at least one action, raise reply.max_tokens and reply.trie_tokens, or set "
                "reply.mask to grammar."
            )
        return legal, left_out, edges
