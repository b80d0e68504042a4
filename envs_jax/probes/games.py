"""The rules of the probes. In each, looking for the prize uses up an attempt that might have won.

A task has some *parts*: a door; a row and a column; three turnings. For each it shows a few options
out of a longer list of names, and hides which is right. Tasks are split by what they show, so in
every split each answer is as likely as any other, and the optima are the same.
"""

import abc
import dataclasses
import functools
import itertools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.game import compiled
from envs_jax.splits import Split, in_split

NOTHING = -1
_PRIZE = 10.0


class State(NamedTuple):
    """The state of one attempt at a probe. Options and answers are indices into its `names`."""

    options: jax.Array  # int8[parts, shown]
    answer: jax.Array  # int8[parts]: hidden
    path: jax.Array  # int8[turns]: this attempt's actions, and then NOTHING
    told: jax.Array  # int8[clues]: the names that this attempt has been told, or NOTHING
    done: jax.Array
    won: jax.Array


@dataclasses.dataclass(frozen=True)
class Probe(abc.ABC):
    """The base class of the probes, which are small games that test whether an agent explores.

    Each probe is a `MarkedGame`. A task has a hidden answer with one or more parts, such as the row
    and the column of a locker, and offers several options for each part. The observation is one row
    that holds the options, the actions of this attempt, and any answers that have been revealed.
    """

    parts: ClassVar[tuple[tuple[str, ...], ...]]  # the possible names for each part
    action_names: ClassVar[tuple[str, ...]]
    turns: ClassVar[int] = 1  # the most turns in an attempt

    @property
    @abc.abstractmethod
    def shown(self) -> int:
        """The number of options that a task offers for each part of the answer."""

    @property
    def clues(self) -> int:
        """The largest number of names that can be revealed in one attempt."""
        return len(self.parts)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all possible options, ordered by the part that they belong to."""
        return tuple(itertools.chain(*self.parts))

    @property
    def marks(self) -> tuple[str, ...]:
        """The word for each value that an observation can hold."""
        return ("?", *self.names, *(f"[{action}]" for action in self.action_names))

    @property
    def num_actions(self) -> int:
        """The number of actions, which either choose an option or look for a clue."""
        return len(self.action_names)

    @compiled
    def reset(self, key: jax.Array, split: Split = "train") -> State:
        """Returns the first state of a random task of `split`."""
        options_key, answer_key = jax.random.split(key)
        options = jax.random.choice(options_key, _layouts(self, split))
        chosen = jax.random.randint(answer_key, (len(self.parts), 1), 0, self.shown)
        return self.start(options, jnp.take_along_axis(options, chosen, 1)[:, 0])

    def start(self, options: jax.Array, answer: jax.Array) -> State:
        """Returns the first state for `options`, int8[parts, shown], and `answer`, int8[parts]."""
        false = jnp.array(False)
        path = jnp.full(self.turns, NOTHING, jnp.int8)
        told = jnp.full(self.clues, NOTHING, answer.dtype)
        return State(options, answer, path, told, done=false, won=false)

    @compiled
    def step(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        """Returns the next state and the reward. An action that is not legal changes nothing."""
        legal = (self.legal_actions(state) & (jnp.arange(self.num_actions) == action)).any()
        path = state.path.at[(state.path != NOTHING).sum()].set(jnp.int8(action), mode="drop")
        won, revealed = self._outcome(path, state.answer)
        done = won | revealed.any() | self._ends(path)
        told = jnp.where(revealed, self._clues(state), state.told)
        after = state._replace(path=path, told=told, done=done, won=won)
        after = jax.tree.map(functools.partial(jnp.where, legal), after, state)
        return after, jnp.float32(_PRIZE) * (legal & won)

    def observe(self, state: State) -> jax.Array:
        """Returns int[1, cells]: the options, this attempt's actions, and the revealed answers."""
        path = jnp.where(state.path == NOTHING, NOTHING, state.path + len(self.names))
        return jnp.concatenate([jnp.ravel(state.options), path, state.told])[None] + 1

    @compiled
    def legal_actions(self, state: State) -> jax.Array:
        """Returns bool[num_actions]: the legal actions. There are none once the attempt is over."""
        offered = (state.options.reshape(-1, 1) == jnp.arange(len(self.names))).any(0)
        return self._legal(state.path, offered) & ~state.done

    def render_text(self, state: State) -> str:
        """Returns the observation as one line of marks."""
        return " ".join(self.marks[value] for value in self.observe(state)[0].tolist())

    @abc.abstractmethod
    def _legal(self, path: jax.Array, offered: jax.Array) -> jax.Array:
        """Returns bool[num_actions]: the legal actions after `path`, int8[turns].

        `offered` is bool[names], and marks the task's options.
        """

    @abc.abstractmethod
    def _outcome(self, path: jax.Array, answer: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns whether `path` wins, and bool[parts]: which answers it reveals."""

    def _clues(self, state: State) -> jax.Array:
        """Returns int8[clues]: all that looking can tell."""
        return state.answer

    def _ends(self, path: jax.Array) -> jax.Array:
        """Returns whether `path` ends the attempt even if it neither wins nor reveals an answer."""
        return path[-1] != NOTHING


_COLOURS = "red blue green yellow black white brown pink gray orange gold silver"
_MOST_DOORS = 10  # More would leave too few sets of colours to split.


@dataclasses.dataclass(frozen=True)
class Signpost(Probe):
    """A probe with several doors, of which one hides the prize, and a sign that names that door.

    An attempt is one action. If `sign_doors` is above 1, the doors form groups of that size, and
    the sign names all doors in the prize's group.
    """

    doors: int = 6
    sign_doors: int = 1

    parts = (tuple(_COLOURS.split()),)
    action_names = (*parts[0], "sign")

    def __post_init__(self) -> None:
        if not 2 <= self.doors <= _MOST_DOORS:
            raise ValueError(f"doors is {self.doors}. Choose from 2 to {_MOST_DOORS}.")
        divisors = [size for size in range(1, self.doors) if self.doors % size == 0]
        if self.sign_doors not in divisors:
            raise ValueError(
                f"sign_doors is {self.sign_doors}, but {self.doors} doors must form two or more "
                f"equal groups. Choose from {', '.join(map(str, divisors))}."
            )

    @property
    def shown(self) -> int:
        return self.doors

    @property
    def clues(self) -> int:
        return self.sign_doors

    def _clues(self, state: State) -> jax.Array:
        groups = state.options.reshape(-1, self.sign_doors)
        return groups[(groups == state.answer).any(-1).argmax()]

    def _legal(self, path: jax.Array, offered: jax.Array) -> jax.Array:
        return jnp.append(offered, True)

    def _outcome(self, path: jax.Array, answer: jax.Array) -> tuple[jax.Array, jax.Array]:
        return path[0] == answer[0], path == len(self.names)


class Lockers(Probe):
    """A probe with 3 x 3 lockers, of which one hides the prize.

    Two further actions give no reward. One reveals the prize's row, and the other reveals its
    column. To be sure of the prize, an agent must combine the clues of two attempts.
    """

    parts = (tuple("ABCDE"), tuple("12345"))
    shown = 3
    action_names = (*map("".join, itertools.product(*parts)), "row", "column")

    def _legal(self, path: jax.Array, offered: jax.Array) -> jax.Array:
        rows, columns = jnp.split(offered, 2)
        return jnp.append(rows[:, None] & columns, jnp.ones(2, bool))

    def _outcome(self, path: jax.Array, answer: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, columns = map(len, self.parts)
        locker = answer[0] * columns + answer[1] - rows
        return path[0] == locker, path == rows * columns + jnp.arange(2)


class Maze(Probe):
    """A probe in which three forks in a row lead to eight ends, of which one holds the prize.

    A map of the way lies on the desk in the cellar. The desk is two turns off the path, and the
    cellar is a dead end.
    """

    parts = (
        ("north", "south", "east", "west"),
        ("bridge", "tunnel", "stairs", "ladder"),
        ("tower", "garden", "hall", "cave"),
    )
    shown = 2
    action_names = (*itertools.chain(*parts), "cellar", "desk", "barrel")
    turns = 3

    def _legal(self, path: jax.Array, offered: jax.Array) -> jax.Array:
        turn = (path != NOTHING).sum()
        in_cellar = self._in_cellar(path)
        fork = np.repeat(np.arange(self.turns), list(map(len, self.parts)))
        turnings = offered & (fork == turn) & ~in_cellar
        detours = jnp.stack([turn == 0, in_cellar, in_cellar])  # cellar, desk, barrel
        return jnp.append(turnings, detours)

    def _outcome(self, path: jax.Array, answer: jax.Array) -> tuple[jax.Array, jax.Array]:
        at_the_desk = path[1] == self.action_names.index("desk")
        return (path == answer).all(), jnp.repeat(at_the_desk, len(self.parts))

    def _ends(self, path: jax.Array) -> jax.Array:
        return jnp.where(self._in_cellar(path), path[1], path[-1]) != NOTHING

    def _in_cellar(self, path: jax.Array) -> jax.Array:
        return path[0] == self.action_names.index("cellar")


@functools.cache
def _layouts(game: Probe, split: Split) -> np.ndarray:
    """Returns int8[layouts, parts, shown]: the options of each task of `split`."""
    choices = []
    for part in game.parts:
        indices = [game.names.index(name) for name in part]
        choices.append(itertools.combinations(indices, game.shown))
    layouts = np.array(list(itertools.product(*choices)), np.int8)
    offered = (layouts.reshape(len(layouts), -1, 1) == np.arange(len(game.names))).any(1)
    return layouts[in_split(offered, split)]
