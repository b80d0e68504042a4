"""The pieces from which a prompt is joined on the device, and the `Writer` that makes them."""

import dataclasses
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import TrialConfig
from lamer_jax.config.task import REWARD_WORDINGS
from lamer_jax.text.ids import Ids
from lamer_jax.text.wording import Wording

NUMERALS = (*string.digits, ".")
LARGEST_NUMBER = 999_999_936.0  # the largest float32 of nine digits
_WHOLE_DIGITS = 9
_DECIMALS = 6
_SIGNIFICANT_DIGITS = 4


class Attempt(NamedTuple):
    """The record of one attempt, which is passed to a memory rule.

    Every text is stored as padded token ids. To show one in a prompt, pass it to `Writer.tokens`.
    The fields `actions`, `observations`, `choices` and `rewards` have one entry for each of the
    `trial.turns` turns. A choice identifies an action: it is a game's action plus 1, a hash of a
    text action, or 0 for an invalid reply.

    Attributes:
        number: The attempt's number, counted from 0.
        turns: The number of turns played.
        won: Whether the attempt has won.
        opening: The observation before the first action.
        actions: The text of each action.
        observations: The observation after each action.
        choices: The choice of each turn.
        rewards: The reward of each turn.
        feedback: The environment's feedback, or None if it gives none.
        remark: The text between the reflection's remark tags, or None without reflections.
        has_remark: False if the reflection was invalid or only white space.
    """

    number: jax.Array
    turns: jax.Array
    won: jax.Array
    opening: Ids
    actions: Ids
    observations: Ids
    choices: jax.Array
    rewards: jax.Array
    feedback: Ids | None
    remark: Ids | None
    has_remark: jax.Array

    @property
    def reward(self) -> jax.Array:
        """The sum of the attempt's rewards."""
        return self.rewards.sum(-1)


class Outcome(NamedTuple):
    """As much of an `Attempt` as `Writer.outcome` needs."""

    number: jax.Array
    won: jax.Array
    reward: jax.Array


class Slices(NamedTuple):
    """Slices of a writer's pool of tokens, in order. Each field is int[slices]."""

    starts: jax.Array
    lengths: jax.Array


@dataclasses.dataclass(frozen=True)
class Text:
    """A piece of a prompt. Join two with `+`, and show one under a condition with `when`."""

    slices: tuple[Slices, ...] = ()
    most: int = 0  # the most tokens that it can have

    def __add__(self, other: "Text") -> "Text":
        return Text(self.slices + other.slices, self.most + other.most)

    def when(self, shown: Any) -> "Text":
        """Returns the text where `shown` holds, and no text otherwise."""
        kept = (Slices(each.starts, jnp.where(shown, each.lengths, 0)) for each in self.slices)
        return Text(tuple(kept), self.most)


class MemoryRule(Protocol):
    """What a trial keeps of its attempts, and what later prompts show of that.

    The memory is any pytree of arrays. All three methods are pure and unbatched.
    """

    def init(self, blank: Attempt, trial: TrialConfig) -> Any:
        """Returns the memory of a new trial. `blank` is an attempt in which everything is 0."""

    def update(self, memory: Any, attempt: Attempt) -> Any:
        """Returns the memory after an attempt and its reflection, in the same shapes."""

    def render(self, memory: Any, write: "Writer") -> Sequence[Text]:
        """Returns the texts to show. A prompt that is too long loses the first ones first.

        Later attempts see an environment's feedback only if the texts include `write.feedback`.
        """


class Pool:
    """Collects the tokens that a prompt's slices point to.

    Fixed texts get negative positions, and arrays positions from 0. So all fixed texts end up in
    one constant, however the two kinds are mixed.
    """

    def __init__(self, encode: Callable[[str], Sequence[int]]) -> None:
        self._encode = encode
        self._fixed: list[int] = []
        self._places: dict[str | tuple[int, ...], tuple[int, int]] = {}
        self._arrays: list[jax.Array] = []

    def place(self, text: str | tuple[int, ...]) -> tuple[int, int]:
        """Returns the start and the length of a fixed text, or of fixed ids."""
        if text not in self._places:
            ids = self._encode(text) if isinstance(text, str) else text
            self._fixed[:0] = ids
            self._places[text] = -len(self._fixed), len(ids)
        return self._places[text]

    def add(self, ids: Ids) -> Slices:
        """Adds padded sequences, and returns a slice for each."""
        offset = sum(map(len, self._arrays))
        self._arrays.append(ids.tokens.ravel())
        starts = offset + ids.tokens.shape[-1] * jnp.arange(ids.length.size)
        return Slices(starts, ids.length.ravel())

    def whole(self) -> tuple[jax.Array, int]:
        """Returns all tokens, and the number to add to a slice's start to index them."""
        fixed = np.array(self._fixed, np.int32)
        return jnp.concatenate([fixed, *self._arrays]), len(fixed)


class Writer:
    """Builds the pieces of a prompt that a memory rule's `render` method returns.

    The run passes a `Writer` to `render`, so you do not create one. Its attribute `reflecting` is a
    plain Python bool. It is true if the prompt asks for a reflection, and false if it asks for an
    action.
    """

    def __init__(
        self,
        pool: Pool,
        wording: Wording,
        trial: TrialConfig,
        window: int,
        shows_starts: bool,
        reflecting: bool = False,
    ) -> None:
        """A memory rule is given one. `window` is `prompt.memory_window`."""
        self._pool = pool
        self._wording = wording
        self._trial = trial
        self._window = window
        self._shows_starts = shows_starts
        self.reflecting = reflecting
        self.has_told_outcome = False

    def text(self, text: str) -> Text:
        """Returns a fixed text. For a model from scratch, each fixed text becomes one symbol."""
        return self.choice([text], 0)

    def choice(self, texts: Sequence[str], index: Any) -> Text:
        """Returns the fixed text `texts[index]`.

        If `index` is an array, the chosen texts follow each other.
        """
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise TypeError("write.text takes a str, and write.choice takes a list of str")
        starts, lengths = np.array([self._pool.place(text) for text in texts], np.int32).T
        if not lengths.any():
            return Text()
        index = jnp.ravel(jnp.asarray(index, jnp.int32))
        chosen = Slices(jnp.asarray(starts)[index], jnp.asarray(lengths)[index])
        return Text((chosen,), int(lengths.max()) * len(index))

    def number(self, value: Any, before: str = "") -> Text:
        """Returns a scalar written in digits, preceded by the fixed text `before`.

        The value is rounded to 4 significant digits or to a whole number, whichever is more
        precise. It has at most 9 digits before the decimal point, and at most 6 after it.
        """
        return self._number(value, [before], 0)

    def tokens(self, ids: Ids | None) -> Text:
        """Returns a text that is stored in an `Attempt`, such as its `remark` or `actions`."""
        if ids is None:
            raise TypeError(
                "the attempt has no such text. To show a remark, set trial.reflections to true. To "
                "show feedback, use an environment that gives it"
            )
        return Text((self._pool.add(ids),), ids.tokens.size)

    def trajectory(self, attempt: Attempt) -> Text:
        """Returns an attempt's heading and its turns.

        Observations are shown only for the last `prompt.memory_window` turns.
        """
        text = self.worded("earlier_attempt", attempt.number)
        if self._shows_starts:
            text += self.worded("earlier_start") + self.tokens(attempt.opening)
        window = min(self._window, self._trial.turns)
        turns = self.turns(attempt, window)
        unseen = (self._trial.turns - window) * attempt.observations.tokens.shape[-1]
        return text + dataclasses.replace(turns, most=turns.most - unseen)

    def outcome(self, attempt: Attempt | Outcome) -> Text:
        """Returns the sentence that says whether an attempt was won, or what it has earned."""
        self.has_told_outcome = True
        won = self.worded("won", attempt.number, attempt.reward).when(attempt.won)
        lost = self.worded("lost", attempt.number, attempt.reward).when(~attempt.won)
        return Text(won.slices + lost.slices, max(won.most, lost.most))

    def feedback(self, attempt: Attempt) -> Text:
        """Returns the environment's feedback on an attempt under a heading, if there is any."""
        if attempt.feedback is None:
            return Text()
        text = self.worded("feedback", attempt.number) + self.tokens(attempt.feedback)
        return text.when(attempt.feedback.length > 0)

    def remark(self, attempt: Attempt, alone: bool = True) -> Text:
        """Returns the agent's remark on an attempt under a heading.

        `alone` says that the remark is shown without the attempt's trajectory. An empty remark is
        then replaced by the text `no_remark` of `prompt.wording`.
        """
        remark = self.tokens(attempt.remark)
        is_written = remark.slices[0].lengths[0] > 0
        text = self.worded("remark", attempt.number) + remark + self.worded("remark_end")
        stand_in = self.worded("no_remark") if alone else Text()
        slices = text.when(is_written).slices + stand_in.when(~is_written).slices
        return Text(slices, max(text.most, stand_in.most))

    def worded(self, name: str, attempt: Any = 0, reward: Any = 0.0) -> Text:
        """Returns the text `name` of `prompt.wording`, with `attempt` and `reward` filled in."""
        return self._filled(name, self._trial.attempts, attempt, reward)

    def _filled(self, name: str, count: int, index: Any, reward: Any) -> Text:
        """Returns a text of the wording, in which `{n}` is `index + 1` and at most `count`."""
        variants = [around_rewards(name, text) for text in self._wording.variants(name, count)]
        *before_rewards, last = zip(*variants, strict=True)
        text = Text()
        for before in before_rewards:
            text += self._number(reward, before, index)
        return text + self.choice(last, index)

    def _number(self, value: Any, before: Sequence[str], index: Any) -> Text:
        """Returns `before[index]` and a number. A minus is tokenized with the text before it."""
        digits, shown, is_negative = _digits(value)
        signed = [*before, *(f"{text}-" for text in before)]
        sign = self.choice(signed, index + len(before) * is_negative)
        return sign + self.choice(NUMERALS, digits).when(shown)

    def turns(self, attempt: Attempt, window: Any, last_is_page: bool = False) -> Text:
        """Returns an attempt's turns, with the observations of the last `window` turns.

        With `last_is_page=True`, the latest observation is left out, because the prompt shows it in
        full elsewhere.
        """
        count = self._trial.turns
        turn = np.arange(count)
        played = turn < attempt.turns
        recent = played & (turn >= attempt.turns - window)
        if last_is_page:
            recent &= turn != attempt.turns - 1
        headings = self.choice(self._wording.variants("turn", count), turn)
        most = sum(self._pool.place(text)[1] for text in self._wording.variants("turn", count))
        columns = [
            dataclasses.replace(headings, most=most).when(played),
            self.tokens(attempt.actions).when(played),
            self._rewards(attempt).when(played[:, None]),
            self.tokens(attempt.observations).when(recent),
        ]
        tables = [each for column in columns for each in column.slices]
        # Every turn gets the same number of slices, so a prompt can drop one turn at a time.
        by_turn = jax.tree.map(lambda *parts: jnp.column_stack(parts).ravel(), *tables)
        return Text((by_turn,), sum(column.most for column in columns))

    def _rewards(self, attempt: Attempt) -> Text:
        """Returns `turn_reward` for each turn, as slices of the shape [turns, slices]."""
        if not self._wording.turn_reward:
            return Text()
        most = self._filled("turn_reward", 1, 0, 0.0).most
        slices = jax.vmap(lambda reward: self._filled("turn_reward", 1, 0, reward).slices)
        return Text(slices(attempt.rewards), most * self._trial.turns)


def around_rewards(name: str, text: str) -> list[str]:
    """Returns the parts of a wording's text that stand before, between and after its rewards."""
    return text.split("{reward}") if name in REWARD_WORDINGS else [text]


def _digits(value: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns a number's digits with 10 for the point, which are shown, and if it has a minus."""
    value = jnp.asarray(value, jnp.float32).reshape(())
    size = jnp.minimum(jnp.abs(value), LARGEST_NUMBER)
    powers = 10 ** np.arange(_WHOLE_DIGITS, dtype=np.int32)
    # Each threshold that the number is below gives it one more decimal.
    decimals = (size < 10.0 ** (_SIGNIFICANT_DIGITS - 1 - np.arange(_DECIMALS))).sum()
    scale = jnp.asarray(powers)[decimals]
    whole, fraction = jnp.divmod(jnp.round(size * scale).astype(jnp.int32), scale)
    fraction *= 10**_DECIMALS // scale
    before, after = powers[::-1], powers[_DECIMALS - 1 :: -1]
    digits = [whole // before % 10, jnp.array([10]), fraction // after % 10]
    shown = [(whole >= before) | (before == 1), (fraction > 0)[None], fraction % (10 * after) > 0]
    is_negative = (value < 0) & ((whole > 0) | (fraction > 0))
    return jnp.concatenate(digits), jnp.concatenate(shown), is_negative
