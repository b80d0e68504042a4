"""Sokoban with a new level for each key: carve a room, place targets, and search for a start."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import splits
from envs_jax.batching import first_success
from envs_jax.bits import DIRECTIONS, Bits, Grid
from envs_jax.game import Reward, compiled
from envs_jax.sokoban import search
from envs_jax.sokoban.levels import layout_code
from envs_jax.sokoban.rules import BOX, PLAYER, TARGET, WALL, Rules, State
from envs_jax.splits import Split

# What the walk that carves a room leaves around each cell that it visits, besides that cell.
_SHAPES = (
    ((0, -1), (0, 1)),
    ((-1, 0), (1, 0)),
    ((0, -1), (1, 0)),
    ((0, -1), (1, -1), (1, 0)),
    ((0, 1), (1, 0)),
)
_TURN_PROBABILITY = 0.35
_STEPS_PER_SIDE = 3.4
_PLACEMENTS = 16  # of the targets in one room: enough that one is likely to be in any split

# A setting must yield this many levels in a test of `_test_draws` draws. A reset may take
# `_MARGIN` times as many draws, so that all fail with a probability near exp(-8 * 8).
_PROOF, _MARGIN = 8, 8

Level = tuple[jax.Array, Bits]  # the board, and the positions that have a solution


@dataclasses.dataclass(frozen=True)
class Sokoban(Rules):
    """Generated levels of `size` x `size` cells, the outer wall included.

    No box starts on a target, and a shortest solution has `min_solution` to `max_solution` moves.
    Settings that hardly ever give such a level raise a `ValueError`.
    """

    size: int = 6
    boxes: int = 2
    reward: Reward = "sparse"
    max_moves: int = 30
    min_solution: int = 5
    max_solution: int = 21

    def __post_init__(self) -> None:
        self._check()
        if not 5 <= self.size <= 10:
            raise ValueError(f"Levels of size {self.size} cannot be generated: use 5 to 10.")
        room, most = Grid(self.size - 2, self.size - 2), 1
        while 2 * (most + 1) < room.cells and search.fits(room, [most + 1]):
            most += 1
        if not 1 <= self.boxes <= most:
            raise ValueError(
                f"A generated {self.size}x{self.size} level cannot have {self.boxes} boxes: "
                f"use 1 to {most}."
            )
        if not 1 <= self.min_solution <= self.max_solution <= self.max_moves:
            raise ValueError(
                f"Solutions of {self.min_solution} to {self.max_solution} moves are impossible: "
                f"use 1 <= min_solution <= max_solution <= max_moves ({self.max_moves})."
            )
        _proven_levels(self._recipe)

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        """Rows and columns, the outer wall included."""
        return self.size, self.size

    @property
    def _space(self) -> search.Space:  # type: ignore[override]
        return self._recipe.space

    @property
    def _recipe(self) -> "_Recipe":
        return _Recipe(self.size, self.boxes, self.min_solution, self.max_solution)

    @compiled
    def reset(self, key: jax.Array, split: Split = "train") -> State:
        """Generates a level whose walls and targets belong to `split`."""
        recipe, buckets = self._recipe, splits.buckets(split)
        level = first_success(
            lambda keys, numbers: recipe.draw(keys, numbers, buckets),
            key,
            _proven_levels(recipe)[split],
            tries=_MARGIN * recipe.test_draws,
            lanes=recipe.space.lanes,
        )
        return self._begin(*level)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Draws a batch of levels at once. Within it the batch is the last axis, as in the search."""

    size: int
    boxes: int
    shortest: int
    longest: int

    @property
    def room(self) -> Grid:
        return Grid(self.size - 2, self.size - 2)

    @property
    def space(self) -> search.Space:
        return search.space(self.room, (self.boxes,))

    @property
    def test_draws(self) -> int:
        """Fewer where each costs more, so that refusing a setting does not take long."""
        return int(np.clip(2**27 // self.space.pushed.size * 8, 512, 2**14))

    def draw(self, keys: jax.Array, numbers: jax.Array, buckets: Any) -> tuple[Level, jax.Array]:
        """One try for each key. Returns the levels, and which of them are good."""
        room, space = self.room, self.space
        steps = int(_STEPS_PER_SIDE * self.size)
        sizes = np.cumsum([1, 1, steps, _PLACEMENTS * self.boxes])
        noise = jax.vmap(
            lambda key, n: jax.random.bits(jax.random.fold_in(key, n), (sizes[-1],), jnp.uint32),
            out_axes=1,
        )(keys, numbers)
        (for_start,), (origin,), walk, placing = jnp.split(noise, sizes[:-1])

        floor = self._carve(origin, walk)
        targets = self._place(floor, placing.reshape(self.boxes, _PLACEMENTS, -1), buckets)
        solvable, (starts,) = space.search(
            floor, targets, [lambda length: (length >= self.shortest) & (length <= self.longest)]
        )
        starts = starts.only_if(~(space.boxes.take(np.s_[:, None]) & targets).any())

        # The authors' levels have their boxes far from the targets. Without this ours are easier.
        weight = jnp.left_shift(1, 2 * jnp.minimum(self._farness(targets), 4))
        counts = starts.size() * weight
        ends = jnp.cumsum(counts, axis=0)
        chosen = _below(for_start, ends[-1])
        where = ((ends <= chosen).sum(0) % len(ends), np.arange(len(keys)))
        player = room.nth(starts.take(where), (chosen - (ends - counts)[where]) // weight[where])

        things = {TARGET: targets, BOX: space.boxes.take(where[0]), PLAYER: room.one(player)}
        inside = sum(value * room.unpack(bits) for value, bits in things.items())
        inside = jnp.where(room.unpack(floor), inside, WALL).reshape(-1, room.rows, room.cols)
        boards = jnp.pad(inside.astype(jnp.int8), ((0, 0), (1, 1), (1, 1)), constant_values=WALL)
        return (boards.reshape(len(keys), -1), jax.tree.map(jnp.transpose, solvable)), ends[-1] > 0

    def _farness(self, targets: Bits) -> jax.Array:
        """int[sets, rooms]: the moves, beyond one each, from the boxes to their nearest targets."""
        far, near = jnp.int32(0), targets
        for _ in range(3):
            near = functools.reduce(Bits.__or__, [self.room.move(near, d) for d in range(4)], near)
            far += (self.space.boxes.take(np.s_[:, None]) - near).size()
        return far

    def _carve(self, origin: jax.Array, noise: jax.Array) -> Bits:
        """The floor that a random walk leaves. Takes a random word for each step."""
        room = self.room
        row, col = np.divmod(np.arange(room.cells), room.cols)
        ahead = np.stack(
            [
                np.clip(row + down, 0, room.rows - 1) * room.cols
                + np.clip(col + right, 0, room.cols - 1)
                for down, right in DIRECTIONS
            ],
            axis=1,
        ).astype(np.int32)
        down, right = row - row[:, None], col - col[:, None]
        shapes = [sum((down == d) & (right == r) for d, r in ((0, 0), *s)) > 0 for s in _SHAPES]
        stamps = room.pack(np.stack(shapes))

        def step(carry: tuple, word: jax.Array) -> tuple[tuple, None]:
            cell, direction, floor = carry
            turns = word >> 16 < round(_TURN_PROBABILITY * 2**16)
            direction = jnp.where(turns, word & 3, direction)
            cell = jnp.asarray(ahead)[cell, direction]
            return (cell, direction, floor | stamps.take((_below(word >> 2, 5, 14), cell))), None

        cell = _below(origin >> 2, room.cells)
        start = (cell, origin & 3, room.one(cell).only_if(False))
        return jax.lax.scan(step, start, noise)[0][2]

    def _place(self, floor: Bits, noise: jax.Array, buckets: Any) -> Bits:
        """Random targets that put the layout into these buckets, or none if no placement does."""
        room = self.room
        is_floor, places = room.unpack(floor), np.divmod(np.arange(room.cells), room.cols)
        top, side = (jnp.where(is_floor, place, room.cells).min(-1) for place in places)
        codes = layout_code(False, places[0] - top[:, None], places[1] - side[:, None])
        hashes = (is_floor * codes).sum(-1, dtype=jnp.uint32)
        left = floor
        for words in noise:
            cell = room.nth(left, _below(words, left.size()))
            left -= room.one(cell)
            row, col = jnp.divmod(cell, room.cols)
            hashes += layout_code(True, row - top, col - side)
        good = splits.in_buckets(hashes, *buckets) & (floor.size() >= self.boxes)
        first = (jnp.argmax(good, axis=0), np.arange(good.shape[1]))
        return (floor - left.take(first)).only_if(good.any(0))


def _below(word: jax.Array, bound: Any, bits: int = 32) -> jax.Array:
    """A number below `bound`, or 0, from the lowest `bits` bits of a random word."""
    word &= np.uint32(2**bits - 1)
    return (word % jnp.maximum(bound, 1).astype(jnp.uint32)).astype(jnp.int32)


@functools.cache
def _proven_levels(recipe: _Recipe) -> dict[Split, Level]:
    """Shows that levels are common enough. Returns one for each split, in case all draws fail."""
    lanes = recipe.space.lanes

    @jax.jit
    def draw(first: int, buckets: tuple[int, int]) -> tuple[Level, jax.Array]:
        keys = jnp.broadcast_to(jax.random.key(0, impl="threefry2x32"), lanes)
        return recipe.draw(keys, first + jnp.arange(lanes), buckets)

    def prove(split: Split) -> Level:
        count = 0
        for first in range(0, recipe.test_draws, lanes):
            levels, good = jax.device_get(draw(first, splits.buckets(split)))
            if (count := count + good.sum()) >= _PROOF:
                return jax.tree.map(operator.itemgetter(good.argmax()), levels)
        raise ValueError(
            f"Levels of size {recipe.size} with {recipe.boxes} box(es) and a solution of "
            f"{recipe.shortest} to {recipe.longest} moves are too rare: {count} in "
            f"{recipe.test_draws} draws for the {split} split. Use a wider range of solutions, "
            "another number of boxes or a larger board."
        )

    with jax.core.eval_context():  # A game may be built while its caller is being traced.
        train, validation, test = prove("train"), prove("validation"), prove("test")
    return {"train": train, "validation": validation, "test": test, "all": train}
