"""One backward search from the goal, over every position of a small room.

A position is a set of boxes and a player's cell. For each box set the player's cells are one
bitset, so a step of the search is a few shifts and look-ups for each box set.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.batching import while_loop
from envs_jax.bits import DIRECTIONS, Bits, Grid

MAX_CELLS = 64
MAX_BOX_SETS = 2**16


def fits(room: Grid, counts: Sequence[int]) -> bool:
    """Returns whether a room with any of `counts` boxes is small enough to search.

    A room is a board without its outer wall.
    """
    sets = sum(math.comb(room.cells, count) for count in counts)
    return room.cells <= MAX_CELLS and sets <= MAX_BOX_SETS


class Space:
    """A numbering of every way to place any of `counts` boxes in a room, and of the pushes between.

    `search` takes a batch of rooms as the last axis, so that a look-up copies whole rows.
    """

    def __init__(self, room: Grid, counts: tuple[int, ...]) -> None:
        self.room = room
        sets: list[tuple[int, ...]] = []
        for count in counts:
            sets.extend(itertools.combinations(range(room.cells), count))
        # int[sets, boxes], where -1 pads a set of fewer boxes
        self.cells = np.array([s + (-1,) * (max(counts) - len(s)) for s in sets], np.int32)
        self.boxes = room.pack(self._masks(self.cells).any(1))

        down, right = np.array(DIRECTIONS).T
        row, col = np.divmod(self.cells[..., None], room.cols)
        row, col = row + down, col + right
        destination = row * room.cols + col  # [sets, boxes, directions]
        possible = (self.cells[..., None] >= 0) & (row >= 0) & (row < room.rows)
        possible &= (col >= 0) & (col < room.cols)
        possible &= (destination[..., None] != self.cells[:, None, None, :]).all(-1)

        # A set is looked up by its 64-bit mask. The appended 0 is the bit of the padding, -1.
        bit = np.append(np.uint64(1) << np.arange(room.cells, dtype=np.uint64), np.uint64(0))
        bitmasks = bit[self.cells].sum(-1)
        moved = bit[self.cells][..., None] | bit[np.where(possible, destination, -1)]
        after = np.where(possible, bitmasks[:, None, None] ^ moved, bitmasks[:, None, None])
        order = np.argsort(bitmasks)
        # int[sets, boxes, directions]: the set after that push, or the same if there is none
        self.pushed = order[np.searchsorted(bitmasks[order], after)].astype(np.int32)
        # How many rooms to search at once: enough to fill vectors, few enough to stay in cache.
        self.lanes = int(np.clip(2**17 // len(sets) // 16 * 16, 8, 256))

    def number(self, boxes: Bits) -> jax.Array:
        """Returns the number of one set of boxes, as an int32 scalar."""
        return jnp.argmin(((self.boxes - boxes) | (boxes - self.boxes)).any()).astype(jnp.int32)

    def push(self, number: jax.Array, cell: jax.Array, direction: jax.Array) -> jax.Array:
        """Returns the number of the box set after the box on `cell` of set `number` is pushed."""
        cells = jnp.asarray(self.cells)[number]
        box = sum(i * (cells[i] == cell) for i in range(len(cells)))
        return jnp.asarray(self.pushed).at[number, box, direction].get(mode="clip")

    def search(
        self, floor: Bits, targets: Bits, tests: Sequence[Callable[[jax.Array], Any]] = ()
    ) -> tuple[Bits, list[Bits]]:
        """Returns the positions that have a solution, and those that pass each of `tests`.

        Args:
            floor: The cells that are not wall, as sets [rooms].
            targets: The target cells, as sets [rooms].
            tests: Predicates on the length of a position's shortest solution.

        Returns:
            The player's cells that have a solution, as sets [box sets, rooms], and a list with the
            part of them that passes each test.
        """
        boxes = self.boxes.take(np.s_[:, None])
        free = (floor - boxes).only_if(~(boxes - floor).any())
        goal = free.only_if(~((boxes - targets) | (targets - boxes)).any())
        # A player who has just pushed a box stands where the box stood.
        box_cells = [self.room.pack(self._masks(cells[:, None])) for cells in self.cells.T]

        def step_back(reached: Bits) -> Bits:
            """Returns `reached`, and the positions from which one move leads into it."""
            before = reached
            for direction in range(len(DIRECTIONS)):
                after = reached
                for box, cell in enumerate(box_cells):
                    after |= reached.take(self.pushed[:, box, direction]) & cell
                before |= self.room.move(after, direction ^ 1)
            return before & free

        def deepen(carry: tuple) -> tuple:
            """Adds the positions whose shortest solution has `length` moves."""
            length, reached, passed, _ = carry
            grown = step_back(reached)
            new = grown - reached
            passed = [
                positions | new.only_if(test(length))
                for positions, test in zip(passed, tests, strict=True)
            ]
            return length + 1, grown, passed, new.any().any()

        def is_growing(carry: tuple) -> jax.Array:
            _, _, _, grew = carry
            return grew

        passed = [goal.only_if(test(jnp.int32(0))) for test in tests]
        start = (jnp.int32(1), goal, passed, goal.any().any())
        _, reached, passed, _ = while_loop(is_growing, deepen, start)
        return reached, passed

    def _masks(self, cells: np.ndarray) -> np.ndarray:
        """Returns bool[..., room cells]: each of `cells`, int[...], as a one-hot mask."""
        return cells[..., None] == np.arange(self.room.cells)


space = functools.cache(Space)
