"""A trial's schedule and memory rule, in the form that prompts and rollouts use."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from envs_jax import Split
from lamer_jax.config import TrialConfig
from lamer_jax.text.writer import MemoryRule


class Ending(NamedTuple):
    """The record of an attempt that has just ended, which is passed to a `trial.schedule`.

    Attributes:
        attempt: The attempt's number, counted from 0.
        won: Whether the attempt has won.
        reward: The sum of the attempt's rewards.
        wins: The number of wins in the trial, including this attempt.
        start: A game's first state in this attempt, or a text environment's task number.
        state: A game's last state in this attempt, or None in a text environment.
        key: A random key, the same for this attempt in all trials of a task.
        draw: A function from a key to a random start of the split that is being played.
    """

    attempt: jax.Array
    won: jax.Array
    reward: jax.Array
    wins: jax.Array
    start: Any
    state: Any
    key: jax.Array
    draw: Callable[[jax.Array], Any]


class TrialRules(NamedTuple):
    """The functions behind a `TrialConfig`. `tasks/trial_rules.py` finds and checks them."""

    config: TrialConfig
    # Returns whether another attempt follows, and its start, which is None unless `chooses_starts`.
    schedule: Callable[[Ending], tuple[jax.Array, Any]]
    chooses_starts: bool
    draw: Callable[[jax.Array, Split], Any]  # see `Ending`
    memory: MemoryRule
    texts: tuple[str, ...]  # those that a user's memory rule writes
    identity: Hashable  # equal for rules that compute the same

    @property
    def repeats_tasks(self) -> bool:
        """Whether a later attempt is shown the first one's opening again."""
        return self.config.attempts > 1 and not self.chooses_starts
