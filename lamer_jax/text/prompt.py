"""Builds a prompt's ids from a trial's history, on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import PromptConfig, TrialConfig
from lamer_jax.errors import LamerError
from lamer_jax.text.game import Wording
from lamer_jax.text.ids import Ids, Pieces, join
from lamer_jax.text.vocabulary import Vocabulary

_KEPT = 2**30  # the age of a part that is never dropped


class Sizes(NamedTuple):
    """The most tokens of each."""

    observation: int
    action: int
    remark: int
    page: tuple[int, int] | None = None  # its text and its menu, in a game that has pages
    feedback: int = 0


class Page(NamedTuple):
    """The newest observation at full length, of which the history keeps a summary."""

    text: Ids
    menu: Ids  # the legal actions


class Memory(NamedTuple):
    """What a trial's attempts leave for later ones. The fields are `History`'s."""

    actions: Ids
    observations: Ids
    remarks: Ids
    turns: jax.Array
    feedback: Ids | None


class History(NamedTuple):
    """All that a prompt can show of a trial."""

    opening: Ids  # the initial observation
    actions: Ids  # [attempts, turns]
    observations: Ids  # [attempts, turns]: the one after each action
    remarks: Ids  # [attempts]: the one written after each attempt
    turns: jax.Array  # int[attempts]: how many each attempt has had
    feedback: Ids | None = None  # [attempts]: the latest of each, in a game that gives it
    page: Page | None = None  # the text after the latest action, and the menu for the next

    @property
    def memory(self) -> Memory:
        return Memory(self.actions, self.observations, self.remarks, self.turns, self.feedback)


class _Part(NamedTuple):
    """A slice of the pool. Fields may be arrays that broadcast, for a part that repeats."""

    start: Any
    length: Any
    shown: Any = True
    age: Any = _KEPT  # parts are dropped in rising order of this


def fixed_texts(wording: Wording, trial: TrialConfig) -> dict[str, list[str]]:
    """Each text of the wording, once for every number that it can hold."""
    counts = dict.fromkeys(("earlier_attempt", "remark", "feedback"), trial.attempts)
    counts["turn"] = trial.turns
    return {
        name: [text.replace("{n}", str(n + 1)) for n in range(counts.get(name, 1))]
        for name, text in vars(wording).items()
    }


class Prompter:
    """Lays out the rules, the opening, the memory, this attempt and the request, in that order.

    What changes least comes first, so that a prompt shares a long prefix with the one before.
    """

    def __init__(
        self,
        wording: Wording,
        vocabulary: Vocabulary,
        trial: TrialConfig,
        config: PromptConfig,
        sizes: Sizes,
        tags: tuple[str, str] = ("", ""),
    ) -> None:
        """`tags` begin the reply of a turn and of a reflection."""
        self._trial, self._config, self._sizes = trial, config, sizes
        texts = fixed_texts(wording, trial)
        encoded = {name: [vocabulary.encode(t) for t in each] for name, each in texts.items()}
        encoded["before"] = [list(vocabulary.before)]
        encoded["after"] = [[*vocabulary.after, *vocabulary.encode(tag)] for tag in tags]
        self._pieces = Pieces([ids for each in encoded.values() for ids in each])
        bounds = np.cumsum([len(each) for each in encoded.values()])[:-1]
        self._index = dict(
            zip(encoded, np.split(np.arange(len(self._pieces.starts)), bounds), strict=True)
        )

        longest, least = map(int, jax.jit(self._worst_case)())
        if least > config.max_tokens:
            mend = "lower prompt.observation_tokens" if sizes.page else "use a smaller board"
            raise LamerError(
                f"prompt.max_tokens is {config.max_tokens}, but the rules, the first and latest "
                f"observations and the request can need {least} tokens. Raise it to at least "
                f"that, or {mend}."
            )
        self.least, self.capacity = least, min(longest, config.max_tokens)
        self.first, self.added = self._typical_lengths({k: len(v[0]) for k, v in encoded.items()})

    def new_history(self, opening: Ids, page: Page | None = None) -> History:
        return History(opening if page is None else page.text, *self.new_memory(), page)

    def new_memory(self) -> Memory:
        attempts, turns = self._trial.attempts, self._trial.turns
        observation, action, remark, _, feedback = self._sizes
        return Memory(
            Ids.empty(attempts, turns, action),
            Ids.empty(attempts, turns, observation),
            Ids.empty(attempts, remark),
            jnp.zeros(attempts, jnp.int32),
            Ids.empty(attempts, feedback) if feedback else None,
        )

    def __call__(
        self, history: History, attempt: jax.Array, reflection: jax.Array
    ) -> tuple[Ids, jax.Array]:
        """The prompt to play in `attempt`, or to reflect on it, and how many tokens were dropped.

        A prompt that is too long loses whole items, oldest first: each earlier attempt's
        trajectory, then its feedback and remark, and at last this attempt's turns but the latest.
        """
        pool, starts, lengths, ages = self._layout(history, attempt, reflection)
        items = 2 * self._trial.attempts + self._trial.turns
        by_age = jax.ops.segment_sum(lengths, ages, items)
        excess = lengths.sum() - self.capacity
        dropped_items = (jnp.cumsum(by_age) - by_age < excess).sum()
        kept = jnp.where(ages >= dropped_items, lengths, 0)
        return join(pool, starts, kept, self.capacity), (lengths - kept).sum()

    def _layout(
        self, history: History, attempt: jax.Array, reflection: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Returns a pool of ids and, for the prompt's parts in order, start, length and age."""
        trial, config = self._trial, self._config
        pools = [jnp.asarray(self._pieces.pool)]

        def stored(ids: Ids) -> _Part:
            offset, capacity = sum(map(len, pools)), ids.tokens.shape[-1]
            pools.append(ids.tokens.ravel())
            starts = offset + capacity * jnp.arange(ids.length.size).reshape(ids.length.shape)
            return _Part(starts, ids.length)

        def fixed(name: str, which: Any = 0) -> tuple[np.ndarray, np.ndarray]:
            index = self._index[name][which]
            return self._pieces.starts[index], self._pieces.lengths[index]

        opening, actions, observations, remarks = map(stored, history[:4])
        turn = np.arange(trial.turns)

        def trajectory(n: Any, window: Any, shown: Any, age: Any, whole_last: Any = False) -> _Part:
            played = shown & (turn < history.turns[n])
            recent = played & (turn >= history.turns[n] - window)
            recent &= ~(whole_last & (turn == history.turns[n] - 1))
            return _interleave(
                _Part(*fixed("turn", turn), played, age),
                _Part(actions.start[n], actions.length[n], played, age),
                _Part(observations.start[n], observations.length[n], recent, age),
            )

        told = history.feedback and stored(history.feedback)

        def feedback(n: Any, shown: Any, age: Any) -> list[_Part]:
            if told is None:
                return []
            heading = (jnp.asarray(x)[n] for x in fixed("feedback", np.arange(trial.attempts)))
            shown &= told.length[n] > 0
            return [_Part(*heading, shown, age), _Part(told.start[n], told.length[n], shown, age)]  # type: ignore[call-arg]

        parts = [_Part(*fixed("before")), _Part(*fixed("rules")), opening]
        for n in range(trial.attempts - 1):
            remembered = (n < attempt) & ~reflection & (history.turns[n] > 0)
            if trial.memory in ("both", "trajectories"):
                parts.append(_Part(*fixed("earlier_attempt", n), remembered, 2 * n))
                parts.append(trajectory(n, config.memory_window, remembered, 2 * n))
            if trial.memory != "none":
                parts += feedback(n, remembered, 2 * n + 1)
            if trial.reflects:
                shown = remembered & (history.remarks.length[n] > 0)
                remark = remarks.start[n], remarks.length[n]
                texts = (fixed("remark", n), remark, fixed("remark_end"))
                parts += [_Part(start, length, shown, 2 * n + 1) for start, length in texts]
        whole = trial.turns if config.reflect_window is None else config.reflect_window
        window = jnp.where(reflection, whole, config.history_window)
        ages = jnp.where(turn == history.turns[attempt] - 1, _KEPT, 2 * trial.attempts + turn)
        parts += [
            _Part(*fixed("this_attempt")),
            _Part(*fixed("no_turns"), history.turns[attempt] == 0),
            trajectory(attempt, window, True, ages, history.page is not None),
        ]
        if history.page is not None:
            text, menu = map(stored, history.page)
            parts.append(text._replace(shown=(history.turns[attempt] > 0) & (window > 0)))
            parts.append(menu._replace(shown=~reflection))
        parts += [
            *feedback(attempt, reflection, _KEPT),
            _Part(*fixed("act"), ~reflection),
            _Part(*fixed("reflect"), reflection),
            _Part(*fixed("after", 0), ~reflection),
            _Part(*fixed("after", 1), reflection),
        ]
        starts, lengths, shown, ages = _concatenate(parts)
        return jnp.concatenate(pools), starts, jnp.where(shown, lengths, 0), ages

    def _typical_lengths(self, texts: dict[str, int]) -> tuple[int, int]:
        """Returns the rough length of a trial's first prompt, and of what is new in a later one.

        `texts` has the length of each fixed text. What is new is the latest action, the request,
        and the observations in the window, as those shift with each turn.
        """
        sizes = self._sizes
        page, menu = sizes.page or (sizes.observation, 0)
        request = menu + texts["act"] + texts["after"]
        opening = (
            texts["before"] + texts["rules"] + page + texts["this_attempt"] + texts["no_turns"]
        )
        window = min(self._config.history_window, self._trial.turns - 1)
        observations = page + (window - 1) * sizes.observation if window else 0
        added = texts["turn"] + sizes.action + observations + request
        return min(opening + request, self.capacity), min(added, self.capacity)

    def _worst_case(self) -> tuple[jax.Array, jax.Array]:
        """The most tokens that any prompt can have: in all, and with all history dropped."""
        trial = self._trial

        def full(ids: Ids) -> Ids:
            return ids._replace(length=jnp.full_like(ids.length, ids.tokens.shape[-1]))

        def sizes(turns: jax.Array, reflection: jax.Array) -> jax.Array:
            room = self._sizes.page
            page = None if room is None else Page(*(full(Ids.empty(size)) for size in room))
            empty = self.new_history(Ids.empty(self._sizes.observation), page)
            played = jnp.full(trial.attempts, trial.turns).at[-1].set(turns)
            told = empty.feedback and full(empty.feedback)
            history = History(*map(full, empty[:4]), played, told, page)  # type: ignore[call-arg, arg-type]
            _, _, lengths, ages = self._layout(history, jnp.int32(trial.attempts - 1), reflection)
            return jnp.stack([lengths.sum(), jnp.where(ages == _KEPT, lengths, 0).sum()])

        cases = [(0, False), (trial.turns - 1, False)] + [(trial.turns, True)] * trial.reflects
        longest, least = jax.vmap(sizes)(*map(jnp.array, zip(*cases, strict=True))).max(0)
        return longest, least


def _interleave(*parts: _Part) -> _Part:
    """The first of each repeated part, then the second of each, and so on."""
    columns = [jnp.broadcast_arrays(*part) for part in parts]
    return _Part(*(jnp.stack(field, -1).ravel() for field in zip(*columns, strict=True)))


def _concatenate(parts: Sequence[_Part]) -> _Part:
    flat = [_interleave(part) for part in parts]
    return _Part(*(jnp.concatenate(field) for field in zip(*flat, strict=True)))
