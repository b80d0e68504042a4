"""Adapts another package's games, so that every attempt has the same hidden task."""

import abc
import contextlib
import difflib
import functools
import hashlib
import inspect
import itertools
import json
import logging
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import numpy as np

from envs_jax.entries import find
from envs_jax.host.protocol import Observation, TextEnv
from envs_jax.splits import Split, buckets

SEEDS = 4096  # The seeds below this that give different games are the tasks.
FEWEST_TO_SPLIT = 100
ARROWS = ("up", "down", "left", "right")
_GENERATORS = threading.RLock()


class Game(NamedTuple):
    """How to play one of a package's games. Each function takes the package's game object."""

    action_format: str
    words: Callable[[Any], Sequence[Sequence[Any]]]  # the choices for each word of an action
    # What makes a task what it is. None if making one is slow: then each seed counts as a task.
    task: Callable[[Any], Any] | None
    corpora: tuple[str, ...] = ()  # of NLTK
    first_click: bool = False  # The first action lays out the task, so `reset` plays it.
    winnable: Callable[[Any], bool] | None = None  # for a game that also deals unwinnable tasks


class Step(NamedTuple):
    """What the package has answered, with its own format of an action rewritten to ours."""

    message: str
    board: str
    reward: float = 0.0
    done: bool = False
    won: bool = False


class Suite(TextEnv):
    """The base class of environments that play the games of another package.

    A task is a seed of the game `id`. `options` replace the arguments that the game is registered
    with. `version` 1 includes tasks that cannot be won, as lamer-jax 0.2.0 did, for its stored
    runs.
    """

    package: ClassVar[str]
    games: ClassVar[Mapping[str, Game]]  # by the name in an id
    unfit: ClassVar[Mapping[str, str]]  # why a game cannot be played, by the prefix of its id

    def __init__(self, id: str, version: int = 2, **options: Any) -> None:
        self._id = id
        self._row = self._find(id)
        self._winnable = self._row.winnable if version > 1 else None
        self.action_format = self._row.action_format
        self._states = random.Random(0).getstate(), np.random.RandomState(0).get_state()
        with self._own_generators(), _contained(self.package, id, self._row.corpora):
            known = self._registered()
            if id not in known:
                ids = difflib.get_close_matches(id, list(known), n=4, cutoff=0)
                raise ValueError(
                    f"{self.package} has no game {id}. The closest names are {', '.join(ids)}."
                )
            entry, registered = known[id]
            make = find(entry)
            unknown = options.keys() - inspect.signature(make).parameters.keys()
            if unknown:
                raise ValueError(f"{id} takes no argument {min(unknown)}. Remove it from env.args.")
            self._game = make(**registered | options)
            self._start(0)  # Some games know their size only then.

    @abc.abstractmethod
    def _registered(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """Returns, for each id in the package, its class as `module:name` and its arguments."""

    @abc.abstractmethod
    def _start(self, seed: int) -> Step:
        """Resets the package's game with `seed`, and returns its opening."""

    @abc.abstractmethod
    def _play(self, action: str) -> Step:
        """Plays `action` in the package's own format, and returns the game's response."""

    @property
    def has_splits(self) -> bool:  # type: ignore[override]
        """Whether the game has enough distinct tasks to hold some out."""
        return len(self._tasks) >= FEWEST_TO_SPLIT

    def tasks(self, split: Split) -> Sequence[int]:
        """Returns the split's seeds. `test` and `validation` get a tenth of the tasks each.

        Without `has_splits`, every split has all tasks.
        """
        buckets(split)  # Refuses an unknown name.
        seeds = list(self._tasks.values())
        tenth = len(seeds) // 10
        if split == "all" or not self.has_splits:
            return seeds
        held_out = {"test": seeds[:tenth], "validation": seeds[tenth : 2 * tenth]}
        return held_out.get(split, seeds[2 * tenth :])

    def digest(self) -> str:
        return _hash([self._id, list(self._tasks)])

    def reset(self, task: int) -> Observation:
        with self._own_generators():
            rules, board = self._begin(task)
        return Observation(_lines(rules, board), summary=board)

    def step(self, action: str) -> Observation:
        """Plays an action, and returns the game's message and board.

        The message stays with its action in the history, as it is what these games reveal.
        """
        with self._own_generators():
            message, board, reward, done, won = self._play(action)
        echo = _lines(action or "no valid action", message)
        return Observation(_lines(message, board), (), reward, done, won, summary=board, echo=echo)

    def random_action(self, seen: Observation, rng: random.Random) -> str:
        return _draw_action(self._row.words(self._game), rng)

    def _begin(self, task: int) -> tuple[str, str]:
        """Starts the game from the seed `task`, and returns its opening message and board.

        A game with `first_click` also gets a random first move. If that move ends the game, another
        is tried from the start, up to 100 times.
        """
        for click in itertools.count():
            random.seed(task)
            np.random.seed(task)
            first = self._start(task)
            if not self._row.first_click:
                return first.message, first.board
            rng = random.Random(f"{task} {click}")
            opened = self._play(_draw_action(self._row.words(self._game), rng))
            if not opened.done or click == 100:
                break
        return _lines(first.message, "The first move has been made for you."), opened.board

    @functools.cached_property
    def _tasks(self) -> dict[str, int]:
        """The first seed of each distinct task, keyed and ordered by the task's hash."""
        seeds: dict[str, int] = {}
        with self._own_generators():
            for seed in range(SEEDS):
                if self._row.task:
                    self._begin(seed)
                if self._winnable is None or self._winnable(self._game):
                    task = self._row.task(self._game) if self._row.task else seed
                    seeds.setdefault(_hash(task), seed)
        if not seeds:
            raise ValueError(
                f"{self._id} cannot be played: none of its tasks is known to have a win by the "
                "rules. Choose another game, or allow more turns in env.args if it has a limit."
            )
        return dict(sorted(seeds.items()))

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Swaps this instance's states into the global random generators, within the context.

        Both packages seed the global generators, and draw from them in play.
        """
        with _GENERATORS:
            outer_states = _swap(self._states)
            try:
                yield
            finally:
                self._states = _swap(outer_states)

    def _find(self, id: str) -> Game:
        """Returns the entry of `games` for `id`, or raises a `ValueError` that gives the reason."""
        reasons = [reason for prefix, reason in self.unfit.items() if id.startswith(prefix)]
        name = id.rpartition(":")[2].partition("-v")[0]  # "Sudoku" in "game:Sudoku-v0-easy"
        if not reasons and name in self.games:
            return self.games[name]
        reason = (
            reasons[0]
            if reasons
            else ("no one-player game of this name has been checked with lamer-jax")
        )
        raise ValueError(
            f"{id} cannot be played: {reason}. Choose the id of one of these games, or write your "
            f"own TextEnv: {', '.join(self.games)}."
        )


@contextlib.contextmanager
def _contained(package: str, id: str, corpora: Sequence[str]) -> Iterator[None]:
    """Lets a package be imported, but neither download nor turn on everyone's logging."""
    try:
        import nltk

        for corpus in corpora:
            try:
                nltk.data.find(f"{corpus}.zip")
            except LookupError:
                nltk.data.find(corpus)
        with mock.patch.object(nltk, "download"), mock.patch.object(logging, "basicConfig"):
            yield
    except ImportError as error:
        raise ValueError(f'{error}. Install the extra: pip install ".[{package}]".') from None
    except LookupError:
        if not corpora:
            raise
        names = " ".join(corpus.rpartition("/")[2] for corpus in corpora)
        raise ValueError(
            f"{id} needs word lists from NLTK, which are not downloaded automatically. Download "
            f"them first with: python -m nltk.downloader {names}"
        ) from None


def _swap(states: tuple[Any, Any]) -> tuple[Any, Any]:
    """Sets the states of Python's and NumPy's global generators, and returns the previous ones."""
    before = random.getstate(), np.random.get_state()
    python_state, numpy_state = states
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    return before


def _draw_action(words: Sequence[Sequence[Any]], rng: random.Random) -> str:
    """Returns an action with one random choice for each word."""
    return " ".join(str(rng.choice(choices)) for choices in words)


def _lines(*texts: str) -> str:
    """Joins the texts that are not blank with line breaks."""
    return "\n".join(text.strip("\n") for text in texts if text.strip())


def _hash(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda array: array.tolist())
    return hashlib.sha256(text.encode()).hexdigest()[:16]
