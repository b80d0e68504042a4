"""The built-in values of `trial.schedule`. Each says what follows an attempt that has ended.

A schedule returns whether another attempt follows, and may add that attempt's start. A trial never
has more than `trial.attempts`.
"""

from typing import Any

import jax

from lamer_jax.text.rules import Ending


def until_win(ending: Ending) -> jax.Array:
    """Repeats the task until it is won, as LaMer does."""
    return ~ending.won


def all_attempts(ending: Ending) -> bool:
    """Repeats the task after a win too."""
    return True


def new_tasks(ending: Ending) -> tuple[bool, Any]:
    """Plays all attempts, each on a task of its own from the same split."""
    return True, ending.draw(ending.key)
