"""Pictures of boards: one small tile for each value that a cell can have."""

import functools
import io
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SIDE = 24  # pixels
_MAX_PREVIEWS = 16  # boards in the picture of a batch
_PREVIEWS_PER_ROW = 4

Colour = tuple[int, int, int]

# Each pixel's distance from the tile's centre: along each axis, the larger of those, and Euclidean.
_Y, _X = np.abs(np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2)
_SQUARE = np.maximum(_X, _Y)
_RADIUS = np.hypot(_X, _Y)

# The digits 1 to 8 in 3 x 5 dots: an octal figure for each row.
_DIGITS = ("26227", "71747", "71317", "55711", "74717", "74757", "71122", "75757")


def draw(tiles: np.ndarray, observation: Any) -> Any:
    """Returns a board's image, uint8[rows * SIDE, cols * SIDE, 3], in NumPy or JAX.

    `tiles` is uint8[values, SIDE, SIDE, 3], and `observation`, int[rows, cols], indexes it.
    """
    rows, cols = observation.shape
    table = tiles if isinstance(observation, np.ndarray) else jnp.asarray(tiles)
    return table[observation].swapaxes(1, 2).reshape(rows * SIDE, cols * SIDE, 3)


def png(pixels: np.ndarray) -> bytes:
    """Returns an image of tiles, uint8[height, width, 3], encoded as a PNG."""
    from PIL import Image

    file = io.BytesIO()
    # Tiles have fewer colours than this, so none is lost.
    Image.fromarray(pixels).quantize(32).save(file, "PNG")
    return file.getvalue()


def preview(states: Any, tiles: np.ndarray, observe: Callable[[Any], jax.Array]) -> bytes | None:
    """Returns a PNG of one state, or of the first few states of a batch.

    Returns None if the batch is empty or if any leaf is not an array.
    """
    all_arrays = all(
        isinstance(x, jax.Array | np.ndarray | np.generic) for x in jax.tree.leaves(states)
    )
    if not all_arrays or not states.done.size:
        return None
    batch_axes = states.done.ndim
    first = jax.tree.map(lambda x: x.reshape(-1, *x.shape[batch_axes:])[:_MAX_PREVIEWS], states)
    boards = np.stack([draw(tiles, board) for board in np.asarray(jax.vmap(observe)(first))])
    columns = min(len(boards), _PREVIEWS_PER_ROW)
    # Blank boards fill the last row, and a gap of one tile separates the boards.
    gaps = (0, -len(boards) % columns), (0, SIDE), (0, SIDE), (0, 0)
    boards = np.pad(boards, gaps, constant_values=255)
    grid = boards.reshape(-1, columns, *boards.shape[1:]).swapaxes(1, 2)
    return png(grid.reshape(-1, columns * boards.shape[2], 3)[:-SIDE, :-SIDE])


@functools.cache
def sokoban() -> np.ndarray:
    """Returns uint8[7, SIDE, SIDE, 3]: the tile for each value of an observed Sokoban cell."""
    floor = [(_SQUARE > 0, (222, 217, 205)), (_SQUARE < 11, (240, 236, 226))]
    target = [*floor, ((_SQUARE < 11) & (_SQUARE > 9), (205, 60, 50)), (_RADIUS < 3, (205, 60, 50))]
    player = (_RADIUS < 7.5, (40, 105, 200))

    def box(dark: Colour, light: Colour) -> list[tuple[np.ndarray, Colour]]:
        return [(_SQUARE < 9, dark), ((_SQUARE < 7) & (np.abs(_X - _Y) > 0.5), light)]

    return np.stack(
        [
            _paint(floor),
            _paint(target),
            _paint(floor + box((130, 85, 30), (215, 160, 75))),
            _paint(target + box((30, 105, 55), (95, 185, 115))),
            _paint([*floor, player]),
            _paint([*target, player]),
            _paint([(_SQUARE > 0, (60, 62, 70)), (_SQUARE < 11, (82, 85, 95))]),
        ]
    )


@functools.cache
def minesweeper() -> np.ndarray:
    """Returns uint8[11, SIDE, SIDE, 3]: the tile for each value of an observed MineSweeper cell."""
    opened = [(_SQUARE > 0, (205, 207, 212)), (_SQUARE < 11, (240, 241, 244))]
    inks: list[Colour] = [(30, 80, 210), (25, 125, 50), (200, 45, 40), (75, 35, 140)]
    inks += [(135, 40, 25), (15, 125, 130), (20, 20, 20), (105, 105, 105)]
    numbers = [[*opened, (_digit(rows), ink)] for rows, ink in zip(_DIGITS, inks, strict=True)]
    spikes = (np.minimum(_X, _Y) < 1) & (_RADIUS < 9)
    mine = [*opened, (_SQUARE < 11, (230, 80, 65)), ((_RADIUS < 6) | spikes, (20, 20, 20))]
    closed = [(_SQUARE > 0, (105, 115, 135)), (_SQUARE < 11, (145, 157, 180))]
    return np.stack([_paint(layers) for layers in (opened, *numbers, mine, closed)])


def _paint(layers: list[tuple[np.ndarray, Colour]]) -> np.ndarray:
    """Returns a tile with each layer, a mask bool[SIDE, SIDE] and a colour, painted in order."""
    tile = np.zeros((SIDE, SIDE, 3), np.uint8)
    for shape, colour in layers:
        tile[shape] = colour
    return tile


def _digit(rows: str) -> np.ndarray:
    """Returns bool[SIDE, SIDE]: the pixels of an entry of `_DIGITS`, enlarged and centred."""
    dots = np.array([[int(row) >> bit & 1 for bit in (2, 1, 0)] for row in rows], bool)
    return np.pad(dots.repeat(3, 0).repeat(3, 1), ((4, 5), (7, 8)))
