"""Sokoban on a fixed collection of levels."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import splits, threefry
from envs_jax.bits import Grid
from envs_jax.game import Reward, compiled
from envs_jax.sokoban import files, search
from envs_jax.sokoban.rules import BOX, PLAYER, TARGET, WALL, XSB, Rules, State
from envs_jax.splits import Split

_MAX_CELLS = 2**26  # of all boards together, which become a constant of the compiled program
_VALUES = bytes.maketrans(XSB.encode(), bytes(range(len(XSB))))


class SokobanLevels(Rules):
    """The game of Sokoban on a fixed collection of levels.

    `levels` is the path of a level file, or a list of levels. A level in such a list is a list of
    rows in XSB, the usual text format for Sokoban.

    All levels are padded with walls, below and to the right, to a common `shape` of at least
    `min_size` rows and columns. The test for dead ends is `exact` only if that shape and the
    numbers of boxes are small enough.
    """

    def __init__(
        self,
        levels: str | os.PathLike | Sequence[Sequence[str]],
        reward: Reward = "sparse",
        max_moves: int = 30,
        min_size: int = 0,
    ) -> None:
        self.reward = reward
        self.max_moves = max_moves
        self._check()
        if min_size > files.MAX_SIDE:
            raise ValueError(f"min_size is {min_size}: use at most {files.MAX_SIDE}.")
        if isinstance(levels, str | os.PathLike):
            self._source = str(levels)
            parsed = files.read(levels)
        else:
            self._source = "The list"
            parsed = [files.from_rows(rows, f"Level {i}") for i, rows in enumerate(levels, 1)]
        if not parsed:
            raise ValueError("The list of levels is empty. Give at least one.")
        rows = max(min_size, max(len(level.rows) for level in parsed))
        cols = max(min_size, max(len(row) for level in parsed for row in level.rows))
        if len(parsed) * rows * cols > _MAX_CELLS:
            raise ValueError(
                f"{self._source} has {len(parsed):,} levels of up to {rows}x{cols} cells, and the "
                f"limit is {_MAX_CELLS:,} cells. Every level is padded to the largest size, so "
                "remove the largest levels or use fewer."
            )
        self.shape = rows, cols
        self.boards = np.stack([_board(level, self.shape) for level in parsed])
        self.boards.flags.writeable = False

        boxes = ((self.boards & ~TARGET) == BOX).sum((1, 2))
        room = Grid(rows - 2, cols - 2)
        counts = tuple(np.unique(boxes).tolist())
        self._space = search.space(room, counts) if search.fits(room, counts) else None
        for affected, cause in self._defects():
            if affected.any():
                origin = parsed[affected.argmax()].origin
                raise ValueError(f"{origin}: the level {cause}. Fix or remove it.")

        self._hashes = np.array([_hash(board) for board in self.boards])
        self._splits = splits.partition(self._hashes)

    def __len__(self) -> int:
        return len(self.boards)

    def indices(self, split: Split) -> np.ndarray:
        """Returns the indices of the levels of `split`.

        Levels with the same walls and targets are in the same split.
        """
        splits.buckets(split)  # Raises if the split is unknown.
        return self._splits[split].copy()

    def _borrowed(self, split: Split) -> int:
        """Returns how many levels of a held-out split are training levels by their hash."""
        in_train = splits.in_buckets(self._hashes[self.indices(split)], *splits.buckets("train"))
        return int(in_train.sum()) if split in ("validation", "test") else 0

    def level(self, index: jax.Array | int) -> State:
        """Returns the first state of level `index`, counted from 0.

        Under `jit`, an index that is out of range is clipped instead of raising an error.
        """
        if not isinstance(index, jax.core.Tracer) and not 0 <= index < len(self):
            raise IndexError(f"There is no level {index}: use 0 to {len(self) - 1}.")
        return self._level(index)

    @compiled
    def reset(self, key: jax.Array, split: Split = "train") -> State:
        """Returns the first state of a level that is drawn uniformly from `split`."""
        indices = self.indices(split)
        if not len(indices):
            raise ValueError(
                f"{self._source} has too few different levels to hold out a {split} split. Add "
                "levels, or use the split `all`, which includes the training levels."
            )
        return self.level(jax.random.choice(threefry.unrolled(key), indices))

    @compiled
    def _level(self, index: jax.Array | int) -> State:
        """Returns the first state of level `index`, which is clipped."""
        boards = self.boards.reshape(len(self), -1)
        players = ((boards & ~TARGET) == PLAYER).argmax(1).astype(np.int32)
        loose = (boards == BOX).sum(1, dtype=np.int32)

        def look_up(table: np.ndarray) -> jax.Array:
            return jnp.asarray(table).at[index].get(mode="clip")

        # Two look-ups are faster than the two sums over the board that they replace.
        return self._begin(look_up(boards))._replace(player=look_up(players), loose=look_up(loose))

    def _defects(self) -> list[tuple[np.ndarray, str]]:
        """Returns each defect that makes a well-formed level unfit to play.

        A defect is a pair of bool[levels], which marks the levels that have it, and a description.
        """
        loose = self.boards == BOX
        wall = self.boards == WALL
        vertical = np.roll(wall, 1, axis=1) | np.roll(wall, -1, axis=1)
        horizontal = np.roll(wall, 1, axis=2) | np.roll(wall, -1, axis=2)
        defects = [
            (~loose.any((1, 2)), "is solved already"),
            ((loose & vertical & horizontal).any((1, 2)), "has a box in a corner, off target"),
        ]
        if self._space is not None:

            @jax.jit
            @jax.vmap
            def is_unsolvable(board: jax.Array) -> jax.Array:
                state = self._begin(board.ravel())
                return ~self._contains(state.solvable, state)

            lanes = min(self._space.lanes, len(self))
            num_batches = (len(self) + lanes - 1) // lanes
            # The last batch wraps around, so that all batches have one shape and compile once.
            batches = np.arange(num_batches * lanes).reshape(-1, lanes) % len(self)
            with jax.core.eval_context():
                results = [is_unsolvable(self.boards[batch]) for batch in batches]
                unsolvable = np.concatenate(results)
            defects.append((unsolvable[: len(self)], "has no solution"))
        return defects


def layout_code(is_target: bool, row: Any, col: Any) -> Any:
    """Returns what floor, or a target, on a cell adds to a layout's hash, in NumPy or JAX.

    Rows and columns count from the first that has floor, so a level is in the same split however
    it is shifted or padded.
    """
    first_row = files.MAX_SIDE if is_target else 0
    return splits.codes((first_row + row) * files.MAX_SIDE + col)


def _hash(board: np.ndarray) -> np.uint32:
    """Returns the hash of the floor and the targets of a board, int8[rows, cols]."""
    row, col = np.nonzero(board != WALL)
    floor, target = (layout_code(kind, row - row.min(), col - col.min()) for kind in (False, True))
    return (floor + target * ((board[row, col] & TARGET) != 0)).sum(dtype=np.uint32)


def _board(level: files.Level, shape: tuple[int, int]) -> np.ndarray:
    """Returns a level as int8[rows, cols]. Cells that the player can never enter become wall."""
    rows, cols = shape
    text = "".join(row.ljust(cols) for row in level.rows).ljust(rows * cols)
    board = np.frombuffer(text.encode().translate(_VALUES), np.int8).reshape(shape)
    stride = files.MAX_SIDE + 1
    packed = np.frombuffer(level.inside.to_bytes(rows * stride // 8 + 1, "little"), np.uint8)
    inside = np.unpackbits(packed, count=rows * stride, bitorder="little").reshape(rows, stride)
    inside = inside[:, :cols] == 1
    if np.isin(board[~inside], (BOX, TARGET, PLAYER)).any():
        raise ValueError(
            f"{level.origin}: the level has a box or a target that is walled off from the player. "
            "Fix or remove it."
        )
    return np.where(inside, board, np.int8(WALL))
