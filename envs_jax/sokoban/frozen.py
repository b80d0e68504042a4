"""The dead-end test for levels that are too large to search: has a push frozen a box off target?

A box is frozen if a wall or a frozen box touches it along each axis. Cells more than two moves from
the pushed box count as floor, so no position with a solution is called dead. That leaves few enough
cases for a table, and a step needs one look-up and no loop.

A cell is named by its steps (ahead, aside) from the pushed box. In this picture the player P has
pushed the box X upwards:

        w
      b b b
    w b X b w
      w P w

A box on a cell `w` has floor on both sides along one axis, so only a wall matters there.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

# What a cell holds, as far as this test cares.
FREE, WALL, LOOSE_BOX, PLACED_BOX = range(4)

Cell = tuple[int, int]

_BOX_CELLS = ((0, -1), (0, 1), (1, -1), (1, 0), (1, 1))  # two bits of the table's index each
_WALL_CELLS = ((-1, -1), (-1, 1), (0, -2), (0, 2), (2, 0))  # one bit each


def is_dead_end(content: Callable[[Cell], jax.Array], on_target: jax.Array) -> jax.Array:
    """Returns whether a box near the pushed one, or that box itself, is frozen off target.

    Args:
        content: Returns what a cell holds, as an int32 scalar from `FREE` to `PLACED_BOX`.
        on_target: Whether the pushed box has landed on a target.
    """
    index = jnp.int32(on_target)
    for cell in _BOX_CELLS:
        index = 4 * index + content(cell)
    for cell in _WALL_CELLS:
        index = 2 * index + (content(cell) == WALL)
    return jnp.asarray(_table()).at[index].get(mode="clip", wrap_negative_indices=False)


@functools.cache
def _table() -> np.ndarray:
    """Returns bool[65536]: the result of `is_dead_end` for each index that it can compute."""
    shape = [2] + [4] * len(_BOX_CELLS) + [2] * len(_WALL_CELLS)
    on_target, *others = np.indices(shape, np.int8).reshape(len(shape), -1)
    contents = dict(zip(_BOX_CELLS + _WALL_CELLS, others, strict=True))
    contents[0, 0] = np.where(on_target, PLACED_BOX, LOOSE_BOX)
    boxes = ((0, 0), *_BOX_CELLS)

    # Start with every box frozen, and free those that can move. Each pass frees one, or all are.
    blocks = {cell: content != FREE for cell, content in contents.items()}
    for _ in boxes:
        for ahead, aside in boxes:
            along = blocks.get((ahead - 1, aside), False) | blocks.get((ahead + 1, aside), False)
            across = blocks.get((ahead, aside - 1), False) | blocks.get((ahead, aside + 1), False)
            blocks[ahead, aside] &= (along & across) | (contents[ahead, aside] == WALL)
    return np.any([blocks[cell] & (contents[cell] == LOOSE_BOX) for cell in boxes], axis=0)
