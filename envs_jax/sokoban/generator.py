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

# A setting must yield this many levels in a test of `_Recipe.test_draws` draws. A reset may take
# `_MARGIN` times as many draws, so that all fail with a probability near exp(-8 * 8).
_MIN_TEST_LEVELS = 8
_MARGIN = 8

Level = tuple[jax.Array, Bits]  # the board, and the positions that have a solution


@dataclasses.dataclass(frozen=True)
class Sokoban(Rules):
    """The game of Sokoban on generated levels of `size` x `size` cells, including the outer wall.

    No box starts on a target, and the shortest solution has `min_solution` to `max_solution` moves.
    Settings that almost never produce such a level raise a `ValueError`.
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
        room = Grid(self.size - 2, self.size - 2)
        max_boxes = 1
        while 2 * (max_boxes + 1) < room.cells and search.fits(room, [max_boxes + 1]):
            max_boxes += 1
        if not 1 <= self.boxes <= max_boxes:
            raise ValueError(
                f"A generated {self.size}x{self.size} level cannot have {self.boxes} boxes: "
                f"use 1 to {max_boxes}."
            )
        if not 1 <= self.min_solution <= self.max_solution <= self.max_moves:
            raise ValueError(
                f"Solutions of {self.min_solution} to {self.max_solution} moves are impossible: "
                f"use 1 <= min_solution <= max_solution <= max_moves ({self.max_moves})."
            )
        _fallback_levels(self._recipe)  # Raises if such levels are too rare.

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        """The numbers of rows and columns, the outer wall included."""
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
        recipe = self._recipe
        buckets = splits.buckets(split)
        level = first_success(
            lambda keys, numbers: recipe.draw(keys, numbers, buckets),
            key,
            _fallback_levels(recipe)[split],
            tries=_MARGIN * recipe.test_draws,
            lanes=recipe.space.lanes,
        )
        return self._begin(*level)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """The settings that determine a level, and the code that draws a batch of such levels.

    Within the methods the batch of rooms is the last axis, as in the search.
    """

    size: int
    boxes: int
    shortest: int
    longest: int

    @property
    def room(self) -> Grid:
        """The grid of a board without its outer wall."""
        return Grid(self.size - 2, self.size - 2)

    @property
    def space(self) -> search.Space:
        """The numbering of this room's box sets."""
        return search.space(self.room, (self.boxes,))

    @property
    def test_draws(self) -> int:
        """The number of draws that test whether levels are common enough.

        It is lower where a draw costs more, so that refusing a setting does not take long.
        """
        return int(np.clip(2**27 // self.space.pushed.size * 8, 512, 2**14))

    def draw(self, keys: jax.Array, numbers: jax.Array, buckets: Any) -> tuple[Level, jax.Array]:
        """Tries once for each key to draw a level whose layout falls into `buckets`.

        `keys` and `numbers`, which count each key's tries, are [rooms]. Returns the levels, with a
        leading axis of rooms, and bool[rooms]: which of them are valid.
        """
        room = self.room
        space = self.space
        steps = int(_STEPS_PER_SIDE * self.size)
        sizes = np.cumsum([1, 1, steps, _PLACEMENTS * self.boxes])
        noise = jax.vmap(
            lambda key, n: jax.random.bits(jax.random.fold_in(key, n), (sizes[-1],), jnp.uint32),
            out_axes=1,
        )(keys, numbers)
        (start_noise,), (origin_noise,), walk_noise, target_noise = jnp.split(noise, sizes[:-1])

        floor = self._carve(origin_noise, walk_noise)
        targets = self._place(floor, target_noise.reshape(self.boxes, _PLACEMENTS, -1), buckets)
        solvable, (starts,) = space.search(
            floor, targets, [lambda length: (length >= self.shortest) & (length <= self.longest)]
        )
        starts = starts.only_if(~(space.boxes.take(np.s_[:, None]) & targets).any())

        # The authors' levels have their boxes far from the targets. Without this ours are easier.
        weight = jnp.left_shift(1, 2 * jnp.minimum(self._target_distance(targets), 4))
        counts = starts.size() * weight
        ends = jnp.cumsum(counts, axis=0)
        chosen = _random_below(start_noise, ends[-1])
        box_set = (ends <= chosen).sum(0) % len(ends)
        index = (box_set, np.arange(len(keys)))
        player = room.nth(starts.take(index), (chosen - (ends - counts)[index]) // weight[index])

        contents = {TARGET: targets, BOX: space.boxes.take(box_set), PLAYER: room.one(player)}
        inside = sum(value * room.unpack(bits) for value, bits in contents.items())
        inside = jnp.where(room.unpack(floor), inside, WALL).reshape(-1, room.rows, room.cols)
        boards = jnp.pad(inside.astype(jnp.int8), ((0, 0), (1, 1), (1, 1)), constant_values=WALL)
        levels = (boards.reshape(len(keys), -1), jax.tree.map(jnp.transpose, solvable))
        return levels, ends[-1] > 0

    def _target_distance(self, targets: Bits) -> jax.Array:
        """Returns int[box sets, rooms]: how far the boxes are from their nearest targets, in sum.

        Each box counts its moves beyond the first, up to three, and ignores walls.
        """
        distance = jnp.int32(0)
        near = targets
        for _ in range(3):
            near = functools.reduce(Bits.__or__, [self.room.move(near, d) for d in range(4)], near)
            distance += (self.space.boxes.take(np.s_[:, None]) - near).size()
        return distance

    def _carve(self, origin: jax.Array, noise: jax.Array) -> Bits:
        """Returns the floor that a random walk leaves, as sets [rooms].

        `origin`, uint32[rooms], chooses the first cell and direction. `noise` has a random word for
        each step, uint32[steps, rooms].
        """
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
        masks = []
        for shape in _SHAPES:
            offsets = ((0, 0), *shape)
            masks.append(sum((down == d) & (right == r) for d, r in offsets) > 0)
        stamps = room.pack(np.stack(masks))  # [shapes, cells]: each shape around each cell

        def step(carry: tuple, word: jax.Array) -> tuple[tuple, None]:
            cell, direction, floor = carry
            # Bits 0 to 1 choose a direction, 2 to 15 a shape, and 16 to 31 whether to turn.
            turns = (word >> 16) < round(_TURN_PROBABILITY * 2**16)
            direction = jnp.where(turns, word & 3, direction)
            cell = jnp.asarray(ahead)[cell, direction]
            shape_index = _random_below(word >> 2, len(_SHAPES), bits=14)
            return (cell, direction, floor | stamps.take((shape_index, cell))), None

        cell = _random_below(origin >> 2, room.cells)
        start = (cell, origin & 3, room.one(cell).only_if(False))
        (_, _, floor), _ = jax.lax.scan(step, start, noise)
        return floor

    def _place(self, floor: Bits, noise: jax.Array, buckets: Any) -> Bits:
        """Returns random targets, as sets [rooms], that put each layout into `buckets`.

        `noise` is uint32[boxes, placements, rooms]. A room gets the first placement that fits, or
        the empty set if none does.
        """
        room = self.room
        is_floor = room.unpack(floor)
        rows, cols = np.divmod(np.arange(room.cells), room.cols)
        top = jnp.where(is_floor, rows, room.cells).min(-1)
        left = jnp.where(is_floor, cols, room.cells).min(-1)
        codes = layout_code(False, rows - top[:, None], cols - left[:, None])
        hashes = (is_floor * codes).sum(-1, dtype=jnp.uint32)
        free = floor
        for words in noise:
            cell = room.nth(free, _random_below(words, free.size()))
            free -= room.one(cell)
            row, col = jnp.divmod(cell, room.cols)
            hashes += layout_code(True, row - top, col - left)
        good = splits.in_buckets(hashes, *buckets) & (floor.size() >= self.boxes)
        first = (jnp.argmax(good, axis=0), np.arange(good.shape[1]))
        return (floor - free.take(first)).only_if(good.any(0))


def _random_below(word: jax.Array, bound: Any, bits: int = 32) -> jax.Array:
    """Returns a number below `bound`, or 0 if that is 0, from a random word's lowest `bits`."""
    word &= np.uint32(2**bits - 1)
    return (word % jnp.maximum(bound, 1).astype(jnp.uint32)).astype(jnp.int32)


@functools.cache
def _fallback_levels(recipe: _Recipe) -> dict[Split, Level]:
    """Returns a level of each split, for use if all draws of a reset fail.

    Raises a `ValueError` if the recipe's levels are too rare in any split.
    """
    lanes = recipe.space.lanes

    @jax.jit
    def draw(first: int, buckets: tuple[int, int]) -> tuple[Level, jax.Array]:
        keys = jnp.broadcast_to(jax.random.key(0, impl="threefry2x32"), lanes)
        return recipe.draw(keys, first + jnp.arange(lanes), buckets)

    def find_level(split: Split) -> Level:
        count = 0
        for first in range(0, recipe.test_draws, lanes):
            levels, good = jax.device_get(draw(first, splits.buckets(split)))
            count += good.sum()
            if count >= _MIN_TEST_LEVELS:
                return jax.tree.map(operator.itemgetter(good.argmax()), levels)
        raise ValueError(
            f"Levels of size {recipe.size} with {recipe.boxes} box(es) and a solution of "
            f"{recipe.shortest} to {recipe.longest} moves are too rare: {recipe.test_draws} random "
            f"draws gave only {count} for the {split} split. Widen the range from min_solution to "
            "max_solution, or use another number of boxes or a larger board."
        )

    with jax.core.eval_context():  # A game may be built while its caller is being traced.
        train = find_level("train")
        validation = find_level("validation")
        test = find_level("test")
    return {"train": train, "validation": validation, "test": test, "all": train}
