"""Builds a prompt's ids from a trial's history, on the device."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import PromptConfig, TrialConfig
from lamer_jax.errors import LamerError
from lamer_jax.text.ids import Ids, join
from lamer_jax.text.rules import TrialRules
from lamer_jax.text.vocabulary import Vocabulary
from lamer_jax.text.wording import Wording
from lamer_jax.text.writer import LARGEST_NUMBER, Attempt, Outcome, Pool, Slices, Text, Writer

_KEPT = 2**30  # the age of a text that is never dropped


class Sizes(NamedTuple):
    """The most tokens that each part of a prompt can have."""

    observation: int
    action: int
    remark: int
    page: tuple[int, int] | None = None  # its text and its menu, in a game that has pages
    feedback: int = 0


class Page(NamedTuple):
    """The newest observation at full length, of which the history keeps a summary."""

    text: Ids
    menu: Ids  # the legal actions


class History(NamedTuple):
    """All that a prompt can show of a trial."""

    current: Attempt  # the one that is being played, or reflected on
    page: Page | None  # the text after the latest action, and the menu for the next
    memory: Any  # the memory rule's
    last: Outcome  # of the latest attempt in the memory. Its number is -1 if there is none.


# A text with its age, which is a number or int[slices]. Texts are dropped in rising order of that.
_Aged = tuple[Text, Any]


def blank_attempt(trial: TrialConfig, sizes: Sizes) -> Attempt:
    """Returns an attempt in which everything is 0."""
    return Attempt(
        number=jnp.int32(0),
        turns=jnp.int32(0),
        won=jnp.array(False),
        opening=Ids.empty(sizes.page[0] if sizes.page else sizes.observation),
        actions=Ids.empty(trial.turns, sizes.action),
        observations=Ids.empty(trial.turns, sizes.observation),
        choices=jnp.zeros(trial.turns, jnp.uint32),
        rewards=jnp.zeros(trial.turns, jnp.float32),
        feedback=Ids.empty(sizes.feedback) if sizes.feedback else None,
        remark=Ids.empty(sizes.remark) if trial.reflects else None,
        has_remark=jnp.array(False),
    )


class Prompter:
    """Builds prompts from the rules, the opening, the memory, this attempt and the request.

    The parts come in that order. What changes least comes first, so that a prompt shares a long
    prefix with the one before.

    `capacity` is the most tokens in a prompt, and `least` is the most that can remain once all
    history is dropped. `first` and `added` are the rough lengths of a trial's first prompt and of
    what is new in a later one.
    """

    def __init__(
        self,
        wording: Wording,
        vocabulary: Vocabulary,
        rules: TrialRules,
        config: PromptConfig,
        sizes: Sizes,
        tags: tuple[str, str] = ("", ""),
    ) -> None:
        """Raises LamerError if a prompt's kept parts cannot fit.

        `tags` are the texts that begin the reply of a turn and of a reflection.
        """
        self._wording = wording
        self._rules = rules
        self._trial = rules.config
        self._config = config
        self._sizes = sizes
        self._encode = functools.cache(vocabulary.encode)
        self._before = tuple(vocabulary.before)
        self._after = [(*vocabulary.after, *vocabulary.encode(tag)) for tag in tags]

        longest, least = map(int, jax.jit(self._worst_case)())
        if least > config.max_tokens:
            fix = "lower prompt.observation_tokens" if sizes.page else "use a smaller board"
            raise LamerError(
                f"prompt.max_tokens is {config.max_tokens}, but the rules, the first and latest "
                f"observations and the request can need {least} tokens. Raise prompt.max_tokens to "
                f"at least {least}, or {fix}."
            )
        self.least = least
        self.capacity = min(longest, config.max_tokens)
        self.first, self.added = self._typical_lengths()

    def blank_attempt(self) -> Attempt:
        """Returns an attempt in which everything is 0."""
        return blank_attempt(self._trial, self._sizes)

    def new_history(self, opening: Ids, page: Page | None = None) -> History:
        """Returns a trial's history before its first turn. A `page`'s text replaces `opening`."""
        blank = self.blank_attempt()
        return History(
            current=blank._replace(opening=opening if page is None else page.text),
            page=page,
            memory=self._rules.memory.init(blank, self._trial),
            last=Outcome(jnp.int32(-1), blank.won, blank.reward),
        )

    def __call__(self, history: History, reflection: jax.Array) -> tuple[Ids, jax.Array]:
        """Returns the prompt of a turn or a reflection, and how many tokens it has dropped.

        A prompt that is too long loses whole items, oldest first: the texts of the memory, and
        then this attempt's turns except the latest.
        """
        pool = Pool(self._encode)
        memory = [
            text.when((history.last.number >= 0) & (reflection == reflecting))
            for reflecting in (False, True)
            for text in self._memory(pool, history, reflecting)
        ]
        (starts, lengths), ages = _flat(self._layout(pool, history, reflection, memory))
        by_age = jax.ops.segment_sum(lengths, ages, len(memory) + self._trial.turns)
        excess = lengths.sum() - self.capacity
        dropped_items = (jnp.cumsum(by_age) - by_age < excess).sum()
        kept = jnp.where(ages >= dropped_items, lengths, 0)
        tokens, offset = pool.whole()
        return join(tokens, starts + offset, kept, self.capacity), (lengths - kept).sum()

    def _writer(self, pool: Pool, reflecting: bool = False) -> Writer:
        window, shows_starts = self._config.memory_window, self._rules.chooses_starts
        return Writer(pool, self._wording, self._trial, window, shows_starts, reflecting)

    def _memory(self, pool: Pool, history: History, reflecting: bool) -> list[Text]:
        """Returns the texts of the memory. A turn is always told how the last attempt has ended."""
        if not self._trial.remembers or (reflecting and not self._trial.reflects):
            return []
        write = self._writer(pool, reflecting)
        texts = list(self._rules.memory.render(history.memory, write))
        if not reflecting and not write.has_told_outcome:
            texts.append(write.outcome(history.last))
        return texts

    def _layout(
        self, pool: Pool, history: History, reflection: jax.Array, memory: Sequence[Text]
    ) -> list[_Aged]:
        """Returns the texts of a prompt in order, around those of the `memory`."""
        trial, config = self._trial, self._config
        write, attempt = self._writer(pool), history.current
        worded = write.worded

        def template(ids: tuple[int, ...]) -> Text:
            start, length = pool.place(ids)
            return Text((Slices(jnp.array([start]), jnp.array([length])),), length)

        head = template(self._before) + worded("rules") + worded("review").when(reflection)
        head += worded("opening") + write.tokens(attempt.opening)

        # A trial without a memory of earlier attempts plays each as if it were the first.
        heading = Text()
        if trial.remembers:
            is_later = (history.last.number >= 0) & ~reflection
            heading += worded("attempt_number", attempt.number).when(is_later)
            if not self._rules.chooses_starts:
                heading += worded("restart").when(is_later & (attempt.turns == 0))
        heading += worded("this_attempt") + worded("no_turns").when(attempt.turns == 0)

        reflect_window = trial.turns if config.reflect_window is None else config.reflect_window
        window = jnp.where(reflection, reflect_window, config.history_window)
        turns = write.turns(attempt, window, last_is_page=history.page is not None)
        turn = np.arange(trial.turns).repeat(len(turns.slices[0].starts) // trial.turns)
        turn_ages = jnp.where(turn == attempt.turns - 1, _KEPT, len(memory) + turn)

        tail = Text()
        if history.page is not None:
            tail += write.tokens(history.page.text).when((attempt.turns > 0) & (window > 0))
            tail += write.tokens(history.page.menu).when(~reflection)
        tail += (worded("act") + template(self._after[0])).when(~reflection)
        if trial.reflects:
            request = write.outcome(attempt) + write.feedback(attempt) + worded("reflect")
            tail += (request + template(self._after[1])).when(reflection)

        aged_memory = [(text, age) for age, text in enumerate(memory)]
        return [(head, _KEPT), *aged_memory, (heading, _KEPT), (turns, turn_ages), (tail, _KEPT)]

    def _typical_lengths(self) -> tuple[int, int]:
        """Returns the rough length of a trial's first prompt, and of what is new in a later one.

        What is new is the latest action, the request, and the observations in the window, as those
        shift with each turn.
        """

        def length(*names: str) -> int:
            return sum(len(self._encode(self._wording.variants(name, 1)[0])) for name in names)

        sizes = self._sizes
        page, menu = sizes.page or (sizes.observation, 0)
        request = menu + length("act") + len(self._after[0])
        opening = len(self._before) + length("rules", "opening", "this_attempt", "no_turns") + page
        window = min(self._config.history_window, self._trial.turns - 1)
        observations = page + (window - 1) * sizes.observation if window else 0
        added = length("turn") + sizes.action + observations + request
        return min(opening + request, self.capacity), min(added, self.capacity)

    def _worst_case(self) -> tuple[jax.Array, jax.Array]:
        """Returns the most tokens that any prompt can have, in all and with history dropped."""
        trial = self._trial

        def full(ids: Any) -> Any:
            if not isinstance(ids, Ids):
                return ids
            return ids._replace(length=jnp.full_like(ids.length, ids.tokens.shape[-1]))

        page = None if self._sizes.page is None else Page(*map(Ids.empty, self._sizes.page))
        history = self.new_history(Ids.empty(self._sizes.observation), page)
        history = jax.tree.map(full, history, is_leaf=lambda x: isinstance(x, Ids))
        in_memory = [
            sum(text.most for text in self._memory(Pool(self._encode), history, reflecting))
            for reflecting in (False, True)
        ]

        def sizes(turns: jax.Array, reflection: jax.Array, won: jax.Array) -> jax.Array:
            """Returns both lengths, int[2], for the last attempt after that many `turns`."""
            attempt = history.current._replace(
                number=jnp.int32(trial.attempts - 1),
                turns=turns,
                won=won,
                rewards=jnp.full(trial.turns, -LARGEST_NUMBER),
            )
            later = history._replace(current=attempt, last=history.last._replace(number=turns * 0))
            (_, lengths), ages = _flat(self._layout(Pool(self._encode), later, reflection, []))
            longest = lengths.sum() + jnp.where(reflection, in_memory[1], in_memory[0])
            return jnp.stack([longest, jnp.where(ages == _KEPT, lengths, 0).sum()])

        # The longest prompt is that of a first turn, a last turn or a reflection.
        cases = [(0, False, False), (trial.turns - 1, False, False)]
        if trial.reflects:
            cases += [(trial.turns, True, False), (trial.turns, True, True)]
        longest, least = jax.vmap(sizes)(*map(jnp.array, zip(*cases, strict=True))).max(0)
        return longest, least


def _flat(texts: Sequence[_Aged]) -> tuple[Slices, jax.Array]:
    """Returns all slices of the texts in order, and the age of each, int[slices]."""
    slices = [each for text, _ in texts for each in text.slices]
    ages = [jnp.broadcast_to(age, each.starts.shape) for text, age in texts for each in text.slices]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *slices), jnp.concatenate(ages)
