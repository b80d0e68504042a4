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
    """Whether a room, which is a board without its outer wall, is small enough to search."""
    sets = sum(math.comb(room.cells, count) for count in counts)
    return room.cells <= MAX_CELLS and sets <= MAX_BOX_SETS


class Space:
    """Numbers every way to place any of `counts` boxes in a room, and the pushes between them.

    Its methods take a batch of rooms, as the last axis: a look-up then copies whole rows.
    """

    def __init__(self, room: Grid, counts: tuple[int, ...]) -> None:
        self.room = room
        sets = [s for count in counts for s in itertools.combinations(range(room.cells), count)]
        # int[sets, boxes], where -1 pads a set of fewer boxes
        self.cells = np.array([s + (-1,) * (max(counts) - len(s)) for s in sets], np.int32)
        self.boxes = room.pack(self._masks(self.cells).any(1))

        down, right = np.array(DIRECTIONS).T
        row, col = np.divmod(self.cells[..., None], room.cols)
        row, col = row + down, col + right
        to = row * room.cols + col  # [sets, boxes, directions]
        possible = (self.cells[..., None] >= 0) & (row >= 0) & (row < room.rows)
        possible &= (col >= 0) & (col < room.cols)
        possible &= (to[..., None] != self.cells[:, None, None, :]).all(-1)

        bit = np.append(np.uint64(1) << np.arange(room.cells, dtype=np.uint64), np.uint64(0))
        names = bit[self.cells].sum(-1)
        moved = bit[self.cells][..., None] | bit[np.where(possible, to, -1)]
        after = np.where(possible, names[:, None, None] ^ moved, names[:, None, None])
        order = np.argsort(names)
        # int[sets, boxes, directions]: the set after that push, or the same if there is none
        self.pushed = order[np.searchsorted(names[order], after)].astype(np.int32)
        # How many rooms to search at once: enough to fill vectors, few enough to stay in cache.
        self.lanes = int(np.clip(2**17 // len(sets) // 16 * 16, 8, 256))

    def number(self, boxes: Bits) -> jax.Array:
        """The number of one set of boxes."""
        return jnp.argmin(((self.boxes - boxes) | (boxes - self.boxes)).any()).astype(jnp.int32)

    def push(self, number: jax.Array, cell: jax.Array, direction: jax.Array) -> jax.Array:
        """The number of the set after its box on `cell` has been pushed."""
        cells = jnp.asarray(self.cells)[number]
        box = sum(i * (cells[i] == cell) for i in range(len(cells)))
        return jnp.asarray(self.pushed).at[number, box, direction].get(mode="clip")

    def search(
        self, floor: Bits, targets: Bits, tests: Sequence[Callable[[jax.Array], Any]] = ()
    ) -> tuple[Bits, list[Bits]]:
        """Takes [rooms] sets. Returns the player's cells, [sets, rooms], that have a solution.

        Also returns, for each test of a number, those whose shortest solution's length passes it.
        """
        boxes = self.boxes.take(np.s_[:, None])
        free = (floor - boxes).only_if(~(boxes - floor).any())
        goal = free.only_if(~((boxes - targets) | (targets - boxes)).any())
        # A player who has just pushed a box stands where it stood.
        stood = [self.room.pack(self._masks(cells[:, None])) for cells in self.cells.T]

        def step_back(reached: Bits) -> Bits:
            before = reached
            for direction in range(len(DIRECTIONS)):
                after = reached
                for box, cell in enumerate(stood):
                    after |= reached.take(self.pushed[:, box, direction]) & cell
                before |= self.room.move(after, direction ^ 1)
            return before & free

        def deepen(carry: tuple) -> tuple:
            length, reached, passed, _ = carry
            grown = step_back(reached)
            new = grown - reached
            passed = [p | new.only_if(test(length)) for p, test in zip(passed, tests, strict=True)]
            return length + 1, grown, passed, new.any().any()

        passed = [goal.only_if(test(jnp.int32(0))) for test in tests]
        start = (jnp.int32(1), goal, passed, goal.any().any())
        _, reached, passed, _ = while_loop(lambda carry: carry[3], deepen, start)
        return reached, passed

    def _masks(self, cells: np.ndarray) -> np.ndarray:
        return cells[..., None] == np.arange(self.room.cells)


space = functools.cache(Space)
