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
    """The products, goals and search of one index.

    A catalogue is read-only, so any number of shoppers and threads may share one. Its length is the
    number of products, `product(number)` returns one of them, and `goals` is the number of goals.
    """

    def __init__(self, index: Path) -> None:
        self._index = index
        self._lock = threading.Lock()
        address = f"{index.resolve().as_uri()}?immutable=1&mode=ro"
        self._db = sqlite3.connect(address, uri=True, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._order = np.frombuffer(self._array("order"), np.int32)
        self.product = functools.lru_cache(4096)(self._product)
        self._postings = functools.lru_cache(2**14)(self._term)
        digest = self._array("digest")
        try:
            self._data = np.asarray(np.memmap(postings_file(index), np.uint8, "r"))
            if self._data[-len(digest) :].tobytes() != digest:
                raise ValueError("its postings are not whole")
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{index} is damaged ({error}). Delete it, and the index will be built again."
            ) from None
        [(self.goals,)] = self._rows("SELECT length(data) FROM arrays WHERE name = 'goal'")

    def __len__(self) -> int:
        return len(self._order)

    def _rows(self, query: str, *values: Any) -> list[Any]:
        """Runs an SQL query, and returns all rows of its result."""
        try:
            with self._lock:
                return self._db.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise ValueError(
                f"{self._index} is damaged ({error}). Delete it, and the index will be built again."
            ) from None

    def _array(self, name: str) -> bytes:
        """Returns the bytes that the table `arrays` holds under `name`."""
        return self._rows("SELECT data FROM arrays WHERE name = ?", name)[0][0]

    def digest(self) -> str:
        """Returns the hash of the products and their instructions, in hexadecimal."""
        return self._array("digest").hex()

    def splits(self, by: str) -> np.ndarray:
        """Returns each goal's index into `index.SPLITS`, as uint8[goals].

        `by` is `goal` or `product`, and says which of the two decides the split.
        """
        return np.frombuffer(self._array(by), np.uint8)

    def _product(self, number: int) -> Product:
        [(text,)] = self._rows("SELECT json FROM products WHERE number = ?", number)
        return Product(*json.loads(text))

    def price(self, number: int) -> float:
        """Returns the product's price for scoring. For a range, this is one fixed draw from it."""
        return self._rows("SELECT price FROM products WHERE number = ?", number)[0][0]

    def goal(self, number: int) -> goals.Goal:
        """Returns the goal with this number, which is made on demand from its instruction."""
        query = "SELECT * FROM instructions WHERE first_goal <= ? ORDER BY first_goal DESC LIMIT 1"
        [(first, product, cap, text)] = self._rows(query, number)
        instruction = Instruction(*json.loads(text))
        return goals.make(self.product(product), instruction, cap, number - first)

    def weight(self, goal: goals.Goal) -> float:
        """Returns how often the original draws this goal, relative to the others.

        That is the mean, over its attributes, of 1 / the number of goals with that attribute. A
        human's goal, or one without attributes, has the weight 1.
        """
        if isinstance(goal.options, list) or not goal.attributes:
            return 1.0
        query = "SELECT goals FROM attributes WHERE json = ?"
        counts = [self._rows(query, json.dumps(attribute))[0][0] for attribute in goal.attributes]
        return statistics.fmean(1 / count for count in counts)

    def _term(self, term: str) -> list[ranking.Postings]:
        """Returns a list with the term's postings, which is empty if no product has the term."""
        rows = self._rows("SELECT start, documents FROM terms WHERE term = ?", term)
        return [ranking.Postings.read(self._data[at:], count, len(self)) for at, count in rows]

    def matches(self, words: str) -> list[tuple[ranking.Postings, int]]:
        """Returns the postings of each indexed term in `words`, and how often it occurs there."""
        return [
            (postings, repeats)
            for term, repeats in search.terms(words).items()
            for postings in self._postings(term)
        ]

    def search(self, words: str) -> list[int]:
        """Returns the numbers of the products that best match `words`, with the best first."""
        return ranking.best(self.matches(words), self._order)
