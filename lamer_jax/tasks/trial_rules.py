"""Finds a trial's schedule and memory rule, and tries a user's own before any model is built."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from envs_jax import Split
from envs_jax.entries import find
from lamer_jax.config import TrialConfig
from lamer_jax.config.hooks import HOOKS, is_users
from lamer_jax.errors import LamerError, blamed
from lamer_jax.tasks import plugins
from lamer_jax.tasks.plugins import form
from lamer_jax.text.prompt import Sizes, blank_attempt
from lamer_jax.text.rules import Ending, TrialRules
from lamer_jax.text.wording import Wording
from lamer_jax.text.writer import Attempt, Pool, Text, Writer

_SCHEDULE = "trial.schedule"
_MEMORY = "trial.memory"
_METHODS = {"init": "blank, trial", "update": "memory, attempt", "render": "memory, write"}
_SOME_SIZES = Sizes(observation=2, action=2, remark=2, feedback=2)


def find_rules(
    trial: TrialConfig, draw: Callable[[jax.Array, Split], Any], has_states: bool, wording: Wording
) -> TrialRules:
    """Returns the rules of a trial in an environment whose starts come from `draw`.

    A game `has_states` for a schedule to read, and a text environment has none.
    """
    schedule = _checked_schedule(trial)
    chooses_starts, schedule_digest = trial.schedule == "new_tasks", ""
    if is_users(_SCHEDULE, trial.schedule):
        chooses_starts, schedule_digest = _try_schedule(schedule, draw, has_states)
    texts: tuple[str, ...] = ()
    memory_digest = ""
    if is_users(_MEMORY, trial.memory):
        memory = _CheckedMemory(trial.memory)
        texts, memory_digest = _try_memory(memory, trial, wording)
    else:
        memory = find(HOOKS[_MEMORY].built_in[trial.memory])()
    identity = schedule_digest, memory_digest, texts
    return TrialRules(trial, schedule, chooses_starts, draw, memory, texts, identity)


def _checked_schedule(trial: TrialConfig) -> Callable[[Ending], tuple[jax.Array, Any]]:
    """Returns the schedule as a function that always gives a pair, and refuses other shapes."""
    function = plugins.hook_function(_SCHEDULE, trial.schedule)

    def schedule(ending: Ending) -> tuple[jax.Array, Any]:
        result = function(ending, trial)
        is_pair = type(result) is tuple and len(result) == 2
        goes_on, start = result if is_pair else (result, None)
        if not (isinstance(goes_on, bool) or form(goes_on) == "bool[]"):
            raise LamerError(
                f"{_SCHEDULE}: {trial.schedule} must return one bool, which says whether another "
                "attempt follows, or a pair of that bool and the next attempt's start. It has "
                f"returned {form(goes_on)}."
            )
        if start is not None:
            if isinstance(start, int):
                start = jnp.int32(start)
            if _forms(start) != _forms(ending.start):
                raise LamerError(
                    f"{_SCHEDULE}: {trial.schedule} must return a start like ending.start, "
                    f"{_forms(ending.start)}, and not {_forms(start)}. To get a random start, use "
                    "ending.draw(key)."
                )
        return jnp.asarray(goes_on), start

    return schedule


def _try_schedule(
    schedule: Callable, draw: Callable[[jax.Array, Split], Any], has_states: bool
) -> tuple[bool, str]:
    """Returns whether a schedule chooses starts, and a digest of what it computes."""
    key = jax.random.key(0)
    start = jax.ShapeDtypeStruct((), jnp.int32)
    if has_states:
        start = jax.eval_shape(lambda: draw(key, "train"))

    def decide(*fields: Any) -> tuple[jax.Array, Any]:
        ending = Ending(*fields, draw=lambda key: draw(key, "train"))  # type: ignore[misc]
        return schedule(ending)

    number, state = jnp.int32(0), start if has_states else None
    fields = number, jnp.array(False), jnp.float32(0), number, start, state, key
    _, chosen = jax.eval_shape(decide, *fields)
    return chosen is not None, plugins.program_digest(decide, *fields)


class _CheckedMemory:
    """A user's `MemoryRule`. Its results are checked, and what it raises says where."""

    def __init__(self, entry: str) -> None:
        self._entry = entry
        with blamed(entry, _MEMORY):
            rule = find(entry)
            self._rule: Any = rule() if isinstance(rule, type) else None
        for name, parameters in _METHODS.items():
            if not plugins.takes(getattr(self._rule, name, None), 2):
                raise LamerError(
                    f"{_MEMORY}: {entry} must be a class with the method {name}(self, "
                    f"{parameters}). See docs/between-attempts.md."
                )

    def init(self, blank: Attempt, trial: TrialConfig) -> Any:
        with blamed(self._entry, _MEMORY):
            return jax.tree.map(_strongly_typed, self._rule.init(blank, trial))

    def update(self, memory: Any, attempt: Attempt) -> Any:
        with blamed(self._entry, _MEMORY):
            updated = jax.tree.map(_strongly_typed, self._rule.update(memory, attempt))
        if _forms(updated) != _forms(memory):
            raise LamerError(
                f"{_MEMORY}: the update method of {self._entry} must keep the memory's shapes and "
                f"types, {_forms(memory)!s:.200}, but gives {_forms(updated)!s:.200}. Make init "
                "return the same shapes and types as update."
            )
        return updated

    def render(self, memory: Any, write: Writer) -> Sequence[Text]:
        with blamed(self._entry, _MEMORY):
            texts = self._rule.render(memory, write)
        if not isinstance(texts, list | tuple) or not all(isinstance(t, Text) for t in texts):
            raise LamerError(
                f"{_MEMORY}: the render method of {self._entry} must return a list of texts from "
                '`write`, such as [write.text("Before:\\n"), write.trajectory(attempt)].'
            )
        return texts


def _try_memory(
    memory: _CheckedMemory, trial: TrialConfig, wording: Wording
) -> tuple[tuple[str, ...], str]:
    """Returns the fixed texts that a memory rule writes, and a digest of what it computes."""
    texts: list[str] = []

    def encode(text: str) -> list[int]:
        texts.append(text)
        return [len(texts)]

    def use(attempt: Attempt) -> tuple:
        pool = Pool(encode)
        writer = functools.partial(Writer, pool, wording, trial, trial.turns, False)
        kept = memory.update(memory.init(blank_attempt(trial, _SOME_SIZES), trial), attempt)
        rendered = [*memory.render(kept, writer(False)), *memory.render(kept, writer(True))]
        return kept, [text.slices for text in rendered], pool.whole()[0]

    digest = plugins.program_digest(use, jax.eval_shape(lambda: blank_attempt(trial, _SOME_SIZES)))
    return tuple(texts), digest


def _strongly_typed(leaf: Any) -> jax.Array:
    """Returns a leaf as an array. A Python number gets a type that a loop's state can keep."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype)


def _forms(tree: Any) -> Any:
    return jax.tree.map(form, tree)
