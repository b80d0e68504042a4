"""MineSweeper: open every safe cell without opening a mine."""

import dataclasses
import itertools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.game import Split
from envs_jax.splits import in_split

__all__ = ["CLOSED", "MINE", "MineSweeper", "State"]

# An observed cell is one of these, or its number of adjacent mines.
MINE = 9
CLOSED = 10

# A draw lands in the smallest split one time in eight, so all miss about once in 10^15 resets.
_MAX_DRAWS = 256


class State(NamedTuple):
    """One game in progress."""

    cells: jax.Array  # int8[size, size]: MINE, or the number of adjacent mines
    opened: jax.Array  # bool[size, size]
    done: jax.Array  # bool[]
    won: jax.Array  # bool[]


@dataclasses.dataclass(frozen=True)
class MineSweeper:
    """The rules for a square board. An action is `row * size + col`, counted from 0.

    Any other integer is a click off the board: like one on an open cell, it changes nothing.
    `sparse` pays 10 for a win. `shaped` also pays -0.1 for a mine, 0.5 for opening one cell,
    2 for opening several and -1 for no change.
    """

    size: int = 6
    mines: int = 3
    reward: Literal["sparse", "shaped"] = "sparse"

    def __post_init__(self) -> None:
        if self.size < 2:
            raise ValueError(f"A board of size {self.size} is impossible: use at least 2.")
        if not 1 <= self.mines <= self.num_actions - 2:
            raise ValueError(
                f"A {self.size}x{self.size} board cannot have {self.mines} mines: use 1 to "
                f"{self.num_actions - 2}, which leaves a safe cell after the opening click."
            )
        if self.reward not in ("sparse", "shaped"):
            raise ValueError(f"Unknown reward {self.reward!r}. Choose sparse or shaped.")

    @property
    def num_actions(self) -> int:
        return self.size * self.size

    def reset(self, key: jax.Array, split: Split = "train") -> State:
        """Draws a layout of `split` uniformly, and makes a random safe click that does not win."""
        layout_key, first_key, second_key = jax.random.split(key, 3)
        closed = self.from_layout(self._draw_layout(layout_key, split))
        safe = closed.cells != MINE
        first, _ = self.step(closed, _choose(first_key, safe))
        # If one empty cell wins then all do, and a numbered cell, which opens alone, never does.
        second, _ = self.step(closed, _choose(second_key, safe & (closed.cells > 0)))
        return jax.tree.map(lambda a, b: jnp.where(first.won, b, a), first, second)

    def from_layout(self, mines: jax.Array) -> State:
        """Returns the fully closed board with these mines, bool[size, size]."""
        mines = jnp.asarray(mines, bool).reshape(self.size, self.size)
        cells = jnp.where(mines, jnp.int8(MINE), _neighbourhood_sum(mines))
        return State(cells, jnp.zeros_like(mines), jnp.array(False), jnp.array(False))

    def step(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        """Opens one cell, and every cell that follows from it. Returns the state and reward."""
        clicked = (jnp.arange(self.num_actions) == action).reshape(self.size, self.size)
        new = _flood(clicked & ~state.opened & ~state.done, state.cells == 0) & ~state.opened
        opened, mines = state.opened | new, state.cells == MINE
        lost = (opened & mines).any()
        won = (opened | mines).all() & ~lost
        reward = jnp.float32(0)
        if self.reward == "shaped":
            by_count = jnp.array([-1.0, 0.5, 2.0])[jnp.minimum(new.sum(), 2)]
            reward = jnp.where(lost, -0.1, by_count)
        reward = jnp.where(state.done, 0.0, jnp.where(won, 10.0, reward))
        return State(state.cells, opened, won | lost, won), reward

    def observe(self, state: State) -> jax.Array:
        """Returns int8[size, size]: CLOSED, MINE, or the number of adjacent mines."""
        return jnp.where(state.opened, state.cells, jnp.int8(CLOSED))

    def legal_actions(self, state: State) -> jax.Array:
        """Returns bool[size * size]: the closed cells."""
        return ~state.opened.ravel()

    def _draw_layout(self, key: jax.Array, split: Split) -> jax.Array:
        def draw(index: jax.Array) -> jax.Array:
            noise = jax.random.uniform(jax.random.fold_in(key, index), (self.num_actions,))
            _, cells = jax.lax.top_k(noise, self.mines)
            return jnp.zeros(self.num_actions, bool).at[cells].set(True)

        _, layout, found = jax.lax.while_loop(
            lambda c: ~c[2] & (c[0] < _MAX_DRAWS),
            lambda c: (c[0] + 1, (drawn := draw(c[0])), in_split(drawn, split)),
            (jnp.int32(0), jnp.zeros(self.num_actions, bool), False),
        )
        return jnp.where(found, layout, self._first_layout(split))

    def _first_layout(self, split: Split) -> np.ndarray:
        """Proves that the split has a layout, and stands in if every draw misses."""
        for cells in itertools.combinations(range(self.num_actions), self.mines):
            layout = np.isin(np.arange(self.num_actions), cells)
            if in_split(layout, split):
                return layout
        raise ValueError(
            f"A {self.size}x{self.size} board with {self.mines} mine(s) has too few layouts to "
            f"fill the {split} split: use a larger board or another number of mines."
        )


def _choose(key: jax.Array, allowed: jax.Array) -> jax.Array:
    return jax.random.categorical(key, jnp.where(allowed.ravel(), 0.0, -jnp.inf))


def _neighbourhood_sum(cells: jax.Array) -> jax.Array:
    """Counts the true cells in each 3x3 window."""
    x = jnp.pad(cells.astype(jnp.int8), 1)
    x = x[:-2] + x[1:-1] + x[2:]
    return x[:, :-2] + x[:, 1:-1] + x[:, 2:]


def _flood(seed: jax.Array, empty: jax.Array) -> jax.Array:
    """Grows `seed` until it holds the neighbours of each of its empty cells."""

    def grow(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        region = carry[0] | (_neighbourhood_sum(carry[0] & empty) > 0)
        return region, (region != carry[0]).any()

    return jax.lax.while_loop(lambda c: c[1], grow, (seed, (seed & empty).any()))[0]
