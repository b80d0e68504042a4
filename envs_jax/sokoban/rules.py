"""The rules of Sokoban, which generated levels and levels from files share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import tiles
from envs_jax.batching import batchwise, varying
from envs_jax.bits import DIRECTIONS, Bits
from envs_jax.game import Reward, check_reward, compiled
from envs_jax.sokoban import frozen
from envs_jax.sokoban.search import Space

# An observed cell is FLOOR or TARGET, plus BOX or PLAYER if one stands there; or it is WALL.
FLOOR, TARGET, BOX, PLAYER, WALL = 0, 1, 2, 4, 6
MOVES = ("up", "down", "left", "right")
XSB = " .$*@+#"  # by observed value

_LENGTH_BITS = 22  # a shortest solution visits no position twice, and there are at most 2^22


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Width:
    """A board's number of columns. It is static and not an array, so it costs a state nothing."""

    cols: int


class State(NamedTuple):
    """The state of one game of Sokoban."""

    board: jax.Array  # int8[rows * cols]: the observation
    player: jax.Array  # int[]: an index into the board
    loose: jax.Array  # int[]: how many boxes are not on a target
    moves: jax.Array  # int[]: how many have been made
    box_set: jax.Array  # int[]: the boxes' number in the search's `Space`
    solvable: Bits  # [box sets]: the player's cells that have a solution; no words unless `exact`
    done: jax.Array  # bool[]
    won: jax.Array  # bool[]
    timed_out: jax.Array  # bool[]: ended by `max_moves` alone
    width: _Width

    def _repr_png_(self) -> bytes | None:
        """Returns a picture of the state for Jupyter."""
        return tiles.preview(self, tiles.sokoban(), lambda s: s.board.reshape(-1, s.width.cols))


class Rules:
    """The base class of `Sokoban` and `SokobanLevels`. An action is an index into `MOVES`.

    A game ends with a win, at a dead end, or at `max_moves`; a blocked move counts. Any other
    integer changes nothing and uses no move. `sparse` pays 10 for a win. `shaped` also pays -0.1
    for every action, 1 for a box pushed onto a target and -1 for one pushed off.
    """

    num_actions = len(MOVES)
    marks = "_OX√PS#"

    shape: tuple[int, int]  # the outer wall included
    reward: Reward
    max_moves: int
    _space: Space | None

    @property
    def exact(self) -> bool:
        """Whether every dead end is detected as soon as it is reached.

        If not, only cornered and frozen boxes are detected.
        """
        return self._space is not None

    @compiled
    def step(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        """Makes one move, and returns the next state and the reward."""
        counted = (action >= 0) & (action < len(MOVES)) & ~state.done
        after, pushed = self.move(state, jnp.where(counted, action, -1))
        if self._space is None:
            stuck = pushed & self._frozen(state, action)
        else:
            stuck = ~self._contains(state.solvable, after)
        moves = state.moves + counted
        won = after.loose == 0
        timed_out = state.timed_out | (counted & (moves >= self.max_moves) & ~won & ~stuck)
        done = state.done | won | stuck | timed_out
        reward = jnp.where(won, jnp.float32(10), 0)
        if self.reward == "shaped":
            reward += state.loose - after.loose - jnp.float32(0.1)
        after = after._replace(moves=moves, done=done, won=won, timed_out=timed_out)
        return after, jnp.where(state.done, 0, reward)

    def observe(self, state: State) -> jax.Array:
        """Returns the board as int8[rows, cols].

        A cell is WALL, or else the sum of those of TARGET, BOX and PLAYER that are on it.
        """
        return state.board.reshape(self.shape)

    @compiled
    def legal_actions(self, state: State) -> jax.Array:
        """Returns bool[4]: the moves that are not blocked. They may lead to a dead end."""
        ahead, beyond = self._cells_ahead(state, self._offset(jnp.arange(len(MOVES))))
        return ~_blocks(ahead) | (_is_box(ahead) & ~_blocks(beyond))

    @compiled
    def solve(self, state: State) -> tuple[jax.Array, jax.Array]:
        """Returns a shortest solution and its length, which is -1 if there is no solution.

        The search ignores how many moves the attempt has left. The solution is int[max_moves]. It
        holds the first moves, and -1 after the last move.
        """
        if self._space is None:
            raise ValueError("These levels are too large to solve. Use fewer cells or boxes.")
        # The search returns sets of positions, so ask for one set for each bit of the length.
        tests = [functools.partial(_has_bit, place) for place in range(_LENGTH_BITS)]
        solvable, planes = self._search(state.board, tests)
        digits = jax.tree.map(lambda *words: jnp.stack(words, -1), *planes)

        def length(state: State) -> jax.Array:
            value = (self._contains(digits, state) << np.arange(_LENGTH_BITS)).sum()
            return jnp.where(self._contains(solvable, state), value, -1)

        def follow(state: State, _: None) -> tuple[State, jax.Array]:
            remaining = length(state)
            lengths = jax.vmap(lambda move: length(self.move(state, move)[0]))(np.arange(4))
            move = jnp.where(remaining > 0, jnp.argmax(lengths == remaining - 1), -1)
            return self.move(state, move)[0], move

        _, solution = jax.lax.scan(follow, state, length=self.max_moves)
        return solution, length(state)

    def render_text(self, state: State) -> str:
        """Returns the board as numbered rows of text.

        The marks are `#` for a wall, `_` for floor, `O` for a target, `X` for a box, `√` for a box
        on a target, `P` for the player, and `S` for the player on a target.
        """
        rows = np.array(list(self.marks))[np.asarray(self.observe(state))]
        return "\n".join(f"{i}: {' '.join(row)}" for i, row in enumerate(rows))

    def render_image(self, state: State) -> jax.Array:
        """Returns the board as an RGB image, uint8[24 * rows, 24 * cols, 3]."""
        return tiles.draw(tiles.sokoban(), self.observe(state))

    def to_level(self, state: State) -> list[str]:
        """Returns the position as XSB rows. It cannot run under `jit`."""
        return ["".join(row) for row in np.array(list(XSB))[np.asarray(self.observe(state))]]

    def move(self, state: State, direction: jax.Array) -> tuple[State, jax.Array]:
        """Moves the player and any box in the way, and returns the state and whether a box moved.

        Unlike `step`, it neither counts the move nor checks whether the game has ended.
        """
        offset = self._offset(direction)
        ahead, beyond = self._cells_ahead(state, offset)
        pushed = _is_box(ahead) & ~_blocks(beyond)
        player = state.player + jnp.where(pushed | ~_blocks(ahead), offset, 0)

        cell_ahead = state.player + offset
        board = _shift(state.board, PLAYER, state.player, player)
        board = _shift(board, BOX, cell_ahead, cell_ahead + jnp.where(pushed, offset, 0))
        loose = state.loose + jnp.where(pushed, (ahead & TARGET) - (beyond & TARGET), 0)
        box_set = state.box_set
        if self._space is not None:
            box_set = jnp.where(
                pushed, self._space.push(box_set, self._in_room(player), direction), box_set
            )
        return state._replace(board=board, player=player, loose=loose, box_set=box_set), pushed

    def _check(self) -> None:
        """Raises a `ValueError` if `reward` or `max_moves` is invalid."""
        check_reward(self.reward)
        if self.max_moves < 1:
            raise ValueError(f"max_moves is {self.max_moves}: use at least 1.")

    def _begin(self, board: jax.Array, solvable: Bits | None = None) -> State:
        """Returns the first state on a board, int8[rows * cols], that has a wall all round.

        If the rules are `exact` and `solvable` is not given, a search computes it.
        """
        box_set = zero = jnp.int32(0)
        if self._space is not None:
            box_set = self._space.number(self._pack(_is_box(board)))
            if solvable is None:
                solvable, _ = self._search(board)
        is_player = (board & ~TARGET) == PLAYER
        player = jnp.where(is_player, np.arange(len(board)), 0).sum(dtype=jnp.int32)
        loose = (board == BOX).sum(dtype=jnp.int32)
        false = jnp.array(False)
        if solvable is None:
            solvable = Bits(())
        state = State(
            board=board,
            player=player,
            loose=loose,
            moves=zero,
            box_set=box_set,
            solvable=solvable,
            done=false,
            won=false,
            timed_out=false,
            width=_Width(self.shape[1]),
        )
        return varying(state, like=board)

    def _search(
        self, board: jax.Array, tests: Sequence[Callable[[jax.Array], Any]] = ()
    ) -> tuple[Bits, list[Bits]]:
        """Runs `Space.search` on one board, int8[rows * cols]. Each result is [box sets]."""

        def search(floor: Bits, targets: Bits) -> tuple[Bits, list[Bits]]:
            assert self._space is not None
            return jax.tree.map(jnp.transpose, self._space.search(floor, targets, tests))

        return batchwise(search)(self._pack(board != WALL), self._pack((board & TARGET) != 0))

    def _frozen(self, state: State, direction: jax.Array) -> jax.Array:
        """Returns whether a push from `state` freezes a box off target, never to move again."""
        forward = self._offset(direction)
        sideways = self.shape[1] + 1 - jnp.abs(forward)
        box = state.player + 2 * forward

        def content(cell: frozen.Cell) -> jax.Array:
            ahead, aside = cell
            value = _read(state.board, box + ahead * forward + aside * sideways).astype(jnp.int32)
            if_box = frozen.LOOSE_BOX + (value & TARGET)
            otherwise = jnp.where(value == WALL, frozen.WALL, frozen.FREE)
            return jnp.where(_is_box(value), if_box, otherwise)

        return frozen.is_dead_end(content, on_target=_read(state.board, box) == TARGET)

    def _offset(self, direction: jax.Array) -> jax.Array:
        """Returns how far a move shifts an index into the board, or 0 for an invalid direction."""
        offsets = [down * self.shape[1] + right for down, right in DIRECTIONS]
        return jnp.int32(sum(jnp.where(direction == d, k, 0) for d, k in enumerate(offsets)))

    def _cells_ahead(self, state: State, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the values of the cells one and two steps of `offset` from the player."""
        ahead, beyond = (_read(state.board, state.player + k * offset) for k in (1, 2))
        return ahead, beyond

    def _in_room(self, cell: jax.Array) -> jax.Array:
        """Converts an index into the board to one into the room, which lacks the outer wall."""
        cols = self.shape[1]
        return cell - cols + 1 - 2 * jax.lax.div(cell, jnp.int32(cols))

    def _contains(self, positions: Bits, state: State) -> jax.Array:
        """Returns whether `positions`, the player's cells for each box set, include `state`."""
        assert self._space is not None
        return self._space.room.has(positions.take(state.box_set), self._in_room(state.player))

    def _pack(self, mask: jax.Array) -> Bits:
        """Returns the set of the room's cells that are true in `mask`, bool[rows * cols]."""
        assert self._space is not None
        return self._space.room.pack(mask.reshape(self.shape)[1:-1, 1:-1].ravel())


def _read(board: jax.Array, index: jax.Array) -> jax.Array:
    """Returns the value of a cell. An index off the board gives a corner, which is a wall."""
    return board.at[index].get(mode="clip", wrap_negative_indices=False)


def _shift(board: jax.Array, piece: int, source: jax.Array, destination: jax.Array) -> jax.Array:
    """Returns the board with `piece` moved between two cells, or unchanged if they are the same."""
    # Narrow integers and no scatter, so that one vector operation covers many cells. The cells
    # count from 1, because on a CPU XLA would compare a range from 0 in 64 bits.
    numbers = np.arange(1, len(board) + 1, dtype=np.min_scalar_type(len(board)))
    board = jnp.where(numbers == (source + 1).astype(numbers.dtype), board - piece, board)
    return jnp.where(numbers == (destination + 1).astype(numbers.dtype), board + piece, board)


def _blocks(cell: jax.Array) -> jax.Array:
    """Returns whether a cell holds a box or a wall."""
    return (cell & BOX) != 0  # WALL has that bit too


def _is_box(cell: jax.Array) -> jax.Array:
    return (cell & ~TARGET) == BOX


def _has_bit(place: int, number: jax.Array) -> jax.Array:
    return ((number >> place) & 1) == 1
