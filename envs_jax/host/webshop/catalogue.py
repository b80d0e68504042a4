"""Looks up products, goals and search hits in an index, which stays on disk."""

import functools
import json
import sqlite3
import statistics
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from envs_jax.host.webshop import goals, ranking, search
from envs_jax.host.webshop.files import Instruction, Product
from envs_jax.host.webshop.index import postings_file


class Catalogue:
    """Read-only, so any number of shoppers and threads may share one."""

    def __init__(self, index: Path) -> None:
        self._index, self._lock = index, threading.Lock()
        address = f"{index.resolve().as_uri()}?immutable=1&mode=ro"
        self._db = sqlite3.connect(address, uri=True, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._order = np.frombuffer(self._array("order"), np.int32)
        self.product = functools.lru_cache(4096)(self._product)
        self._postings, digest = functools.lru_cache(2**14)(self._term), self._array("digest")
        try:
            self._data = np.asarray(np.memmap(postings_file(index), np.uint8, "r"))
            if self._data[-len(digest) :].tobytes() != digest:
                raise ValueError("its postings are not whole")
        except (OSError, ValueError) as error:
            raise ValueError(f"{index} is damaged ({error}). Delete it.") from None
        [(self.goals,)] = self._rows("SELECT length(data) FROM arrays WHERE name = 'goal'")

    def __len__(self) -> int:
        return len(self._order)

    def _rows(self, query: str, *values: Any) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise ValueError(f"{self._index} is damaged ({error}). Delete it.") from None

    def _array(self, name: str) -> bytes:
        return self._rows("SELECT data FROM arrays WHERE name = ?", name)[0][0]

    def digest(self) -> str:
        return self._array("digest").hex()

    def splits(self, by: str) -> np.ndarray:
        """Each goal's place in `index.SPLITS`, when split by `goal` or by `product`."""
        return np.frombuffer(self._array(by), np.uint8)

    def _product(self, number: int) -> Product:
        [(text,)] = self._rows("SELECT json FROM products WHERE number = ?", number)
        return Product(*json.loads(text))

    def price(self, number: int) -> float:
        """The price that is scored: for a range, one draw from it."""
        return self._rows("SELECT price FROM products WHERE number = ?", number)[0][0]

    def goal(self, number: int) -> goals.Goal:
        query = "SELECT * FROM instructions WHERE first_goal <= ? ORDER BY first_goal DESC LIMIT 1"
        [(first, product, cap, text)] = self._rows(query, number)
        instruction = Instruction(*json.loads(text))
        return goals.make(self.product(product), instruction, cap, number - first)

    def weight(self, goal: goals.Goal) -> float:
        if isinstance(goal.options, list) or not goal.attributes:
            return 1.0
        query = "SELECT goals FROM attributes WHERE json = ?"
        return statistics.fmean(1 / self._rows(query, json.dumps(a))[0][0] for a in goal.attributes)

    def _term(self, term: str) -> list[ranking.Postings]:
        rows = self._rows("SELECT start, documents FROM terms WHERE term = ?", term)
        return [ranking.Postings.read(self._data[at:], count, len(self)) for at, count in rows]

    def matches(self, words: str) -> list[tuple[ranking.Postings, int]]:
        """The postings of each term that some product has, and how often the words have it."""
        terms = search.terms(words).items()
        return [(found, repeats) for term, repeats in terms for found in self._postings(term)]

    def search(self, words: str) -> list[int]:
        return ranking.best(self.matches(words), self._order)
