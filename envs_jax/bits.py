"""Sets of cells as bits, so that one machine operation handles a whole board."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# A direction is an index into this: up, down, left, right. `direction ^ 1` is its opposite.
DIRECTIONS = ((-1, 0), (1, 0), (0, -1), (0, 1))


class Bits(NamedTuple):
    """A set of cells, or an array of sets: all words have one shape, which broadcasts.

    Words are separate arrays and not an axis, so that a batch of each lies side by side in memory.
    """

    words: tuple[Any, ...]

    def __and__(self, other: "Bits") -> "Bits":
        return jax.tree.map(operator.and_, self, other)

    def __or__(self, other: "Bits") -> "Bits":
        return jax.tree.map(operator.or_, self, other)

    def __sub__(self, other: "Bits") -> "Bits":
        return jax.tree.map(lambda a, b: a & ~b, self, other)

    def any(self) -> jax.Array:
        return functools.reduce(operator.or_, self.words) != 0

    def size(self) -> jax.Array:
        """The number of cells."""
        counts = [jax.lax.population_count(word).astype(jnp.int32) for word in self.words]
        return functools.reduce(operator.add, counts)

    def only_if(self, condition: Any) -> "Bits":
        return jax.tree.map(lambda word: jnp.where(condition, word, 0), self)

    def take(self, index: Any) -> "Bits":
        """Indexes an array of sets."""
        return jax.tree.map(lambda word: jnp.asarray(word)[index], self)


@dataclasses.dataclass(frozen=True)
class Grid:
    """The operations that depend on a board's shape. A cell is `row * cols + col`."""

    rows: int
    cols: int

    @property
    def cells(self) -> int:
        return self.rows * self.cols

    @property
    def _width(self) -> int:
        return 16 if self.cells <= 16 else 32

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype(f"uint{self._width}")

    @property
    def _starts(self) -> range:
        return range(0, self.cells, self._width)

    def pack(self, mask: Any) -> Bits:
        """From bool[..., cells], in NumPy or JAX."""
        bit = np.left_shift(1, np.arange(self._width)).astype(self._dtype)
        parts = [mask[..., start : start + self._width] for start in self._starts]
        return Bits(tuple((p * bit[: p.shape[-1]]).sum(-1, dtype=self._dtype) for p in parts))

    def unpack(self, bits: Bits) -> jax.Array:
        """To bool[..., cells]."""
        return self.has(jax.tree.map(lambda word: word[..., None], bits), np.arange(self.cells))

    def one(self, cell: Any) -> Bits:
        """The set of that cell, or the empty set if it is off the board."""
        bit = jnp.left_shift(self._dtype.type(1), (cell & self._width - 1).astype(self._dtype))
        spans = [(start, min(start + self._width, self.cells)) for start in self._starts]
        return Bits(tuple(jnp.where((cell >= a) & (cell < b), bit, 0) for a, b in spans))

    def has(self, bits: Bits, cell: Any) -> jax.Array:
        return (bits & self.one(cell)).any()

    def nth(self, bits: Bits, n: jax.Array) -> jax.Array:
        """The cell that has `n` cells of the set before it."""
        cell = jnp.zeros_like(n)
        for power in reversed(range((self.cells - 1).bit_length())):
            further = cell + (1 << power)
            cell = jnp.where((bits & self._before(further)).size() <= n, further, cell)
        return cell

    def move(self, bits: Bits, direction: int) -> Bits:
        """Moves every cell by one. Those that leave the board are lost."""
        down, right = DIRECTIONS[direction]
        row, col = np.divmod(np.arange(self.cells), self.cols)
        entered = (row >= down) & (col >= right) & (col - right < self.cols)
        whole, part = divmod(down * self.cols + right, self._width)
        words = dict(enumerate(bits.words))
        zero = jnp.zeros_like(words[0])

        def word(i: int) -> jax.Array:
            low = words.get(i - whole, zero) << part
            return low | words.get(i - whole - 1, zero) >> (self._width - part) if part else low

        return Bits(tuple(map(word, words))) & self.pack(entered)

    def _before(self, cell: jax.Array) -> Bits:
        def word(start: int) -> jax.Array:
            ones = jnp.clip(cell - start, 0, self._width).astype(self._dtype)
            return ~jnp.left_shift(~self._dtype.type(0), ones)  # XLA shifts all bits out to 0.

        return Bits(tuple(map(word, self._starts)))
