"""What it takes to give every attempt at a package's game the same hidden task."""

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
from envs_jax.splits import Split

SEEDS = 4096  # Those that give different games are the tasks.
FEWEST_TO_SPLIT = 100
ARROWS = ("up", "down", "left", "right")
_GENERATORS = threading.RLock()


class Game(NamedTuple):
    """Each function takes the package's game."""

    action_format: str
    words: Callable[[Any], Sequence[Sequence[Any]]]  # the choices for each word of an action
    # What makes a task what it is. None if making one is slow: then each seed counts as a task.
    task: Callable[[Any], Any] | None
    corpora: tuple[str, ...] = ()  # of NLTK
    first_click: bool = False  # It lays out its task at the first action, so that is made for it.
    winnable: Callable[[Any], bool] | None = None  # for a game that also deals other tasks


class Step(NamedTuple):
    """What the package has answered, with its own format of an action rewritten to ours."""

    message: str
    board: str
    reward: float = 0.0
    done: bool = False
    won: bool = False


class Suite(TextEnv):
    """A task is a seed of the game `id`. `options` replace those that it is registered with.

    `version` 1 includes tasks that cannot be won, as lamer-jax 0.2.0 did, for its stored runs.
    """

    package: ClassVar[str]
    games: ClassVar[Mapping[str, Game]]  # by the name in an id
    unfit: ClassVar[Mapping[str, str]]  # why not, by how an id begins

    def __init__(self, id: str, version: int = 2, **options: Any) -> None:
        self._id, self._row = id, self._find(id)
        self._winnable = self._row.winnable if version > 1 else None
        self.action_format = self._row.action_format
        self._states = random.Random(0).getstate(), np.random.RandomState(0).get_state()
        with self._own_generators(), _contained(self.package, id, self._row.corpora):
            known = self._registered()
            if id not in known:
                ids = difflib.get_close_matches(id, list(known), 4, 0)
                raise ValueError(f"{self.package} has no game {id}. Try {', '.join(ids)}.")
            entry, registered = known[id]
            make = find(entry)
            if unknown := options.keys() - inspect.signature(make).parameters.keys():
                raise ValueError(f"{id} takes no argument {min(unknown)}. Remove it from env.args.")
            self._game = make(**registered | options)
            self._start(0)  # Some games know their size only then.

    @abc.abstractmethod
    def _registered(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """For each id, its class as module:name and its arguments."""

    @abc.abstractmethod
    def _start(self, seed: int) -> Step: ...

    @abc.abstractmethod
    def _play(self, action: str) -> Step: ...

    @property
    def has_splits(self) -> bool:  # type: ignore[override]
        return len(self._tasks) >= FEWEST_TO_SPLIT

    def tasks(self, split: Split) -> Sequence[int]:
        seeds, tenth = list(self._tasks.values()), len(self._tasks) // 10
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
        """The answer stays with its action in the history, as it is what these games reveal."""
        with self._own_generators():
            message, board, reward, done, won = self._play(action)
        echo = _lines(action or "no valid action", message)
        return Observation(_lines(message, board), (), reward, done, won, summary=board, echo=echo)

    def random_action(self, seen: Observation, rng: random.Random) -> str:
        return _drawn(self._row.words(self._game), rng)

    def _begin(self, task: int) -> tuple[str, str]:
        for click in itertools.count():
            random.seed(task)
            np.random.seed(task)
            first = self._start(task)
            if not self._row.first_click:
                return first.message, first.board
            rng = random.Random(f"{task} {click}")
            opened = self._play(_drawn(self._row.words(self._game), rng))
            if not opened.done or click == 100:
                break
        return _lines(first.message, "The first move has been made for you."), opened.board

    @functools.cached_property
    def _tasks(self) -> dict[str, int]:
        """The first seed of each, in the order of their hashes."""
        found: dict[str, int] = {}
        with self._own_generators():
            for seed in range(SEEDS):
                if self._row.task:
                    self._begin(seed)
                if self._winnable is None or self._winnable(self._game):
                    task = self._row.task(self._game) if self._row.task else seed
                    found.setdefault(_hash(task), seed)
        if not found:
            raise ValueError(
                f"{self._id} cannot be played: none of its tasks is known to have a win by the "
                "rules. Choose another game, or allow more turns in env.args if it has a limit."
            )
        return dict(sorted(found.items()))

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Both packages seed the global generators, and draw from them in play."""
        with _GENERATORS:
            theirs = _swap(self._states)
            try:
                yield
            finally:
                self._states = _swap(theirs)

    def _find(self, id: str) -> Game:
        why = next((why for start, why in self.unfit.items() if id.startswith(start)), None)
        if not why and (row := self.games.get(id.rpartition(":")[2].partition("-v")[0])):
            return row
        raise ValueError(
            f"{id} cannot be played: {why or 'it is no one-player game that has been checked'}. "
            f"Choose an id of {', '.join(self.games)}, or write a TextEnv."
        )


@contextlib.contextmanager
def _contained(package: str, id: str, corpora: Sequence[str]) -> Iterator[None]:
    """Lets a package be imported, but neither download nor turn on everyone's logging."""
    try:
        import nltk

        for corpus in corpora:
            with contextlib.suppress(LookupError):
                nltk.data.find(f"{corpus}.zip")
                continue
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
            f"{id} would download word lists. Get them first: python -m nltk.downloader {names}"
        ) from None


def _swap(states: tuple[Any, Any]) -> tuple[Any, Any]:
    before = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    return before


def _drawn(words: Sequence[Sequence[Any]], rng: random.Random) -> str:
    return " ".join(str(rng.choice(choices)) for choices in words)


def _lines(*texts: str) -> str:
    return "\n".join(text.strip("\n") for text in texts if text.strip())


def _hash(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda array: array.tolist())
    return hashlib.sha256(text.encode()).hexdigest()[:16]
