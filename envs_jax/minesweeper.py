"""MineSweeper: open every safe cell without opening a mine."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import threefry, tiles
from envs_jax.batching import first_success, fixed_point
from envs_jax.bits import Bits, Grid
from envs_jax.game import Reward, check_reward, compiled
from envs_jax.splits import Split, in_split

__all__ = ["CLOSED", "MINE", "MineSweeper", "State"]

# An observed cell is one of these, or its number of adjacent mines.
MINE = 9
CLOSED = 10

# A draw lands in the smallest split one time in eight, so all miss about once in 10^15 resets.
_MAX_DRAWS = 256
_MAX_SIZE = 32


class State(NamedTuple):
    """The state of one game of MineSweeper."""

    cells: jax.Array  # int8[size * size]: MINE, or the number of adjacent mines
    mines: Bits
    empty: Bits  # the cells with no adjacent mine
    closed: Bits
    done: jax.Array  # bool[]
    won: jax.Array  # bool[]

    def _repr_png_(self) -> bytes | None:
        """Returns a picture of the state for Jupyter."""
        size = math.isqrt(self.cells.shape[-1])
        return tiles.preview(self, tiles.minesweeper(), MineSweeper(size, 1).observe)


@dataclasses.dataclass(frozen=True)
class MineSweeper:
    """The game of MineSweeper on a square board.

    An action is the cell `row * size + col`, with rows and columns counted from 0. Any other
    integer is a click off the board. Such a click changes nothing, and neither does a click on an
    open cell.

    The "sparse" reward is 10 for a win. The "shaped" reward also gives -0.1 for a mine, 0.5 for
    opening one cell, 2 for opening several cells, and -1 for a click that changes nothing.
    """

    size: int = 6
    mines: int = 3
    reward: Reward = "sparse"

    marks = ".12345678*?"

    def __post_init__(self) -> None:
        if not 2 <= self.size <= _MAX_SIZE:
            raise ValueError(f"A board cannot have size {self.size}: use 2 to {_MAX_SIZE}.")
        if not 1 <= self.mines <= self.num_actions - 2:
            raise ValueError(
                f"A {self.size}x{self.size} board cannot have {self.mines} mines: use 1 to "
                f"{self.num_actions - 2}, which leaves a safe cell after the opening click."
            )
        check_reward(self.reward)

    @property
    def num_actions(self) -> int:
        """The number of actions, which is one for each cell."""
        return self.size * self.size

    @compiled
    def reset(self, key: jax.Array, split: Split = "train") -> State:
        """Returns the first state of a random task of `split`.

        The layout of the mines is drawn uniformly. A random safe cell, which does not win the game,
        has already been clicked.
        """
        layout_key, first_key, second_key = jax.random.split(threefry.unrolled(key), 3)
        closed = self.from_layout(self._draw_layout(layout_key, split))
        safe = closed.closed - closed.mines
        first = _choose(first_key, self._grid.unpack(safe))
        # If one empty cell wins then all do, and a numbered cell, which opens alone, never does.
        second = _choose(second_key, self._grid.unpack(safe - closed.empty))
        after_first, _ = self.step(closed, first)
        start, _ = self.step(closed, jnp.where(after_first.won, second, first))
        return start

    def from_layout(self, mines: jax.Array, opened: jax.Array | None = None) -> State:
        """Returns the state with the given `mines` and `opened` cells, both bool[size, size]."""
        mines = jnp.asarray(mines, bool).reshape(self.size, self.size)
        cells = jnp.where(mines, jnp.int8(MINE), _neighbourhood_sum(mines)).ravel()
        closed = jnp.ones_like(cells, bool) if opened is None else ~jnp.asarray(opened, bool)
        pack = self._grid.pack
        mine_set = pack(mines.ravel())
        empty = pack(np.ones(self.num_actions, bool)) - self._with_neighbours(mine_set)
        return _state_with_outcome(cells, mine_set, empty, pack(closed.ravel()))

    @compiled
    def step(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        """Clicks one cell, and returns the next state and the reward.

        If the cell has no adjacent mine, its neighbours are opened too, and so on.
        """
        clicked = (self._grid.one(jnp.int32(action)) & state.closed).only_if(~state.done)
        new = self._flood(clicked, state.empty) & state.closed
        after = _state_with_outcome(state.cells, state.mines, state.empty, state.closed - new)
        reward = jnp.float32(0)
        if self.reward == "shaped":
            reward = jnp.where((new - clicked).any(), 2, jnp.where(new.any(), 0.5, reward - 1))
            reward = jnp.where(after.done, -0.1, reward)
        return after, jnp.where(state.done, 0, jnp.where(after.won, 10, reward))

    def observe(self, state: State) -> jax.Array:
        """Returns int8[size, size]: CLOSED, MINE, or the number of adjacent mines."""
        seen = jnp.where(self.legal_actions(state), jnp.int8(CLOSED), state.cells)
        return seen.reshape(self.size, self.size)

    def legal_actions(self, state: State) -> jax.Array:
        """Returns bool[size * size]: the closed cells."""
        return self._grid.unpack(state.closed)

    def render_text(self, state: State) -> str:
        """Returns the board as numbered rows of text.

        The marks are `?` for a closed cell, `.` for a cell with no adjacent mine, a digit for the
        number of adjacent mines, and `*` for a mine.
        """
        rows = np.array(list(self.marks))[np.asarray(self.observe(state))]
        return "\n".join(f"Row {i}: {' '.join(row)}" for i, row in enumerate(rows, 1))

    def render_image(self, state: State) -> jax.Array:
        """Returns the board as an RGB image, uint8[24 * size, 24 * size, 3]."""
        return tiles.draw(tiles.minesweeper(), self.observe(state))

    @property
    def _grid(self) -> Grid:
        return Grid(self.size, self.size)

    def _with_neighbours(self, cells: Bits) -> Bits:
        """Returns `cells` and every cell that touches one of them, diagonally too."""
        move = self._grid.move
        up, down, left, right = range(4)
        cells |= move(cells, up) | move(cells, down)
        return cells | move(cells, left) | move(cells, right)

    def _flood(self, seed: Bits, empty: Bits) -> Bits:
        """Grows `seed` until it holds the neighbours of each of its empty cells."""

        def grow(region: Bits, empty: Bits) -> Bits:
            return region | self._with_neighbours(region & empty)

        # A large board has many words, and would take long to compile unrolled.
        return fixed_point(grow, seed, empty, unroll=4 if self.size <= 8 else 1)

    def _draw_layout(self, key: jax.Array, split: Split) -> jax.Array:
        """Returns bool[size * size]: the mines of a layout of `split`, by rejection sampling."""

        @jax.vmap
        def draw(key: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array]:
            noise = jax.random.uniform(jax.random.fold_in(key, number), (self.num_actions,))
            _, cells = jax.lax.top_k(noise, self.mines)
            layout = jnp.zeros(self.num_actions, bool).at[cells].set(True)
            return layout, in_split(layout, split)

        default = jnp.asarray(self._first_layout(split))
        return first_success(draw, key, default, tries=_MAX_DRAWS, lanes=1024)

    def _first_layout(self, split: Split) -> np.ndarray:
        """Returns bool[size * size]: the first layout of `split`, for use if every draw misses.

        Raises a `ValueError` if the split has no layout.
        """
        for cells in itertools.combinations(range(self.num_actions), self.mines):
            layout = np.isin(np.arange(self.num_actions), cells)
            if in_split(layout, split):
                return layout
        raise ValueError(
            f"A {self.size}x{self.size} board with {self.mines} mine(s) has too few layouts to "
            f"fill the {split} split: use a larger board or another number of mines."
        )


def _choose(key: jax.Array, allowed: jax.Array) -> jax.Array:
    """Returns the index of a uniformly random true element of `allowed`, bool[cells]."""
    # This picks what `jax.random.categorical` picks, whose logarithms keep the order of the noise.
    # An `argmax` would stop a CPU from vectorising the noise, and two plain reductions do not.
    scores = jnp.where(allowed, jax.random.uniform(key, allowed.shape), -1)
    return jnp.where(scores == scores.max(), np.arange(len(scores)), len(scores)).min()


def _neighbourhood_sum(cells: jax.Array) -> jax.Array:
    """Returns int8[rows, cols]: the number of true cells in the 3x3 window around each cell."""
    x = jnp.pad(cells.astype(jnp.int8), 1)
    x = x[:-2] + x[1:-1] + x[2:]
    return x[:, :-2] + x[:, 1:-1] + x[:, 2:]


def _state_with_outcome(cells: jax.Array, mines: Bits, empty: Bits, closed: Bits) -> State:
    """Returns the state of this board, with `done` and `won` derived from its open cells."""
    lost = (mines - closed).any()
    won = ~(closed - mines).any() & ~lost
    return State(cells, mines, empty, closed, done=won | lost, won=won)
