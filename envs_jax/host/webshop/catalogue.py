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

from envs_jax.host.webshop import goals, search
from envs_jax.host.webshop.files import Instruction, Product

_CACHED_POSTINGS = 2**23  # of 8 bytes each, if every cached term is in every product


class Catalogue:
    """Read-only, so any number of shoppers and threads may share one."""

    def __init__(self, index: Path) -> None:
        self._index, self._lock = index, threading.Lock()
        address = f"{index.resolve().as_uri()}?immutable=1&mode=ro"
        self._db = sqlite3.connect(address, uri=True, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._order = np.frombuffer(self._array("order"), np.int32)
        self.product = functools.lru_cache(4096)(self._product)
        self._postings = functools.lru_cache(_CACHED_POSTINGS // max(len(self), 2**9))(self._term)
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

    def _term(self, term: str) -> list[tuple[np.ndarray, np.ndarray]]:
        rows = self._rows("SELECT documents, weights FROM terms WHERE term = ?", term)
        return [(np.frombuffer(a, np.int32), np.frombuffer(b, np.float32)) for a, b in rows]

    def search(self, words: str) -> list[int]:
        postings = (
            (documents, weights * repeats if repeats > 1 else weights)
            for term, repeats in search.terms(words).items()
            for documents, weights in self._postings(term)
        )
        return search.best(postings, self._order)
