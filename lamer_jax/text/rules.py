"""A trial's schedule and memory rule, in the form that prompts and rollouts use."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from envs_jax import Split
from lamer_jax.config import TrialConfig
from lamer_jax.text.writer import MemoryRule


class Ending(NamedTuple):
    """What a schedule knows of the attempt that has just ended.

    `attempt` counts from 0. `reward` is the attempt's sum, and `wins` counts the trial's wins with
    this one. In a game, `start` and `state` are the attempt's first and last states. In a text
    environment, `start` is the task's number, and `state` is None.

    `key` is random, and the same for this attempt in all trials of a task. `draw(key)` returns a
    random start of the split that is being played.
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
