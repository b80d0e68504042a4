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

_MAX_BYTEWISE_CELLS = 64  # A larger board has so many bytes that it would take long to compile.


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
        """Returns whether each set has any cell, as booleans in the shape of a word."""
        return functools.reduce(operator.or_, self.words) != 0

    def size(self) -> jax.Array:
        """Returns the number of cells in each set, as int32 in the shape of a word."""
        counts = [jax.lax.population_count(word).astype(jnp.int32) for word in self.words]
        return functools.reduce(operator.add, counts)

    def only_if(self, condition: Any) -> "Bits":
        """Returns each set where the boolean `condition` holds, and the empty set elsewhere."""
        return jax.tree.map(lambda word: jnp.where(condition, word, 0), self)

    def take(self, index: Any) -> "Bits":
        """Indexes an array of sets."""
        return jax.tree.map(lambda word: jnp.asarray(word)[index], self)


@dataclasses.dataclass(frozen=True)
class Grid:
    """The operations on `Bits` that depend on a board's shape. A cell is `row * cols + col`."""

    rows: int
    cols: int

    @property
    def cells(self) -> int:
        """The number of cells on the board."""
        return self.rows * self.cols

    @property
    def _word_bits(self) -> int:
        return 16 if self.cells <= 16 else 32

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype(f"uint{self._word_bits}")

    @property
    def _word_starts(self) -> range:
        """The first cell of each word."""
        return range(0, self.cells, self._word_bits)

    def pack(self, mask: Any) -> Bits:
        """Returns the sets [...] of the true cells of `mask`, bool[..., cells] in NumPy or JAX."""
        bit = np.left_shift(1, np.arange(self._word_bits)).astype(self._dtype)
        parts = [mask[..., start : start + self._word_bits] for start in self._word_starts]
        words = [(part * bit[: part.shape[-1]]).sum(-1, dtype=self._dtype) for part in parts]
        return Bits(tuple(words))

    def unpack(self, bits: Bits) -> jax.Array:
        """Returns the sets [...] as a mask, bool[..., cells]."""
        bits = jax.tree.map(lambda word: word[..., None], bits)
        cell = np.arange(self.cells)
        if self.cells > _MAX_BYTEWISE_CELLS:
            return self.has(bits, cell)
        # Test bytes and not words, so that one vector operation covers more cells.
        found = jnp.uint8(0)
        for start in range(0, self.cells, 8):
            word, shift = divmod(start, self._word_bits)
            byte = (bits.words[word] >> shift).astype(np.uint8)
            found |= byte & np.where(cell // 8 == start // 8, 1 << cell % 8, 0).astype(np.uint8)
        return found != 0

    def one(self, cell: Any) -> Bits:
        """Returns the set that holds only `cell`, or the empty set if `cell` is off the board."""
        position = (cell & (self._word_bits - 1)).astype(self._dtype)
        bit = jnp.left_shift(self._dtype.type(1), position)
        spans = [(start, min(start + self._word_bits, self.cells)) for start in self._word_starts]
        words = [jnp.where((cell >= start) & (cell < stop), bit, 0) for start, stop in spans]
        return Bits(tuple(words))

    def has(self, bits: Bits, cell: Any) -> jax.Array:
        """Returns whether each set holds `cell`. The shapes of the two broadcast."""
        return (bits & self.one(cell)).any()

    def nth(self, bits: Bits, n: jax.Array) -> jax.Array:
        """Returns the set's cell number `n`, counted from 0, by binary search."""
        cell = jnp.zeros_like(n)
        for power in reversed(range((self.cells - 1).bit_length())):
            further = cell + (1 << power)
            cell = jnp.where((bits & self._cells_before(further)).size() <= n, further, cell)
        return cell

    def move(self, bits: Bits, direction: int) -> Bits:
        """Returns the set with every cell moved by one. Cells that leave the board are lost."""
        down, right = DIRECTIONS[direction]
        row, col = np.divmod(np.arange(self.cells), self.cols)
        entered = (row >= down) & (col >= right) & (col - right < self.cols)
        word_shift, bit_shift = divmod(down * self.cols + right, self._word_bits)
        words = dict(enumerate(bits.words))
        zero = jnp.zeros_like(words[0])

        def word(i: int) -> jax.Array:
            shifted = words.get(i - word_shift, zero) << bit_shift
            if not bit_shift:
                return shifted
            carried = words.get(i - word_shift - 1, zero) >> (self._word_bits - bit_shift)
            return shifted | carried

        return Bits(tuple(map(word, words))) & self.pack(entered)

    def _cells_before(self, cell: jax.Array) -> Bits:
        """Returns the set of all cells whose index is less than `cell`."""

        def word(start: int) -> jax.Array:
            ones = jnp.clip(cell - start, 0, self._word_bits).astype(self._dtype)
            return ~jnp.left_shift(~self._dtype.type(0), ones)  # XLA shifts all bits out to 0.

        return Bits(tuple(map(word, self._word_starts)))
