"""Lets algorithms share the parts that take long to compile.

The cache is global. A part's key holds all that the part depends on, so the cache changes how long
a call takes, and never its result.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_in_use: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_latest: list[Any] = []  # The parts of the latest algorithm outlive it, for the next in a sweep.


class Parts:
    """Collects the parts of one algorithm. Unless it `shares`, it makes all of them anew."""

    def __init__(self, shares: bool) -> None:
        self._shares = shares
        self._parts: list[Any] = []

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns the part that another algorithm has under `key`, or else `make()`."""
        if not self._shares:
            return make()
        part = _in_use.get(key)
        if part is None:
            part = _in_use[key] = make()
        self._parts.append(part)
        return part

    def keep(self) -> None:
        """Keeps these parts in place of those of the algorithm before."""
        if self._shares:
            _latest[:] = self._parts


def forget() -> None:
    """Makes later algorithms share nothing with earlier ones."""
    _in_use.clear()
    _latest.clear()
