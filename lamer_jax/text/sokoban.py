"""Sokoban in words: English for pretrained models, symbols for those trained from scratch."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.sokoban import BOX, MOVES, PLAYER, TARGET, WALL, Sokoban, SokobanLevels, State
from lamer_jax.text.game import INVALID
from lamer_jax.text.wording import Phrasing, Wording, counted

# Symbols name cells at least this far from the player: all of a 10x10 level. Boards up to that
# size then share a vocabulary, so that a model trained on one can be evaluated on another.
_REACH = 7


class MoveSyntax:
    """The `Syntax` of moves with commas between them.

    Words past the first `limit` must be moves too, but are ignored. A state is the complete moves
    and the word being read.
    """

    alphabet = "".join(sorted({",", *"".join(MOVES)}))
    start: tuple = ((), "")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # The moves of each action. Shorter turns come first.
        self.turns: list[tuple[str, ...]] = []
        for length in range(1, limit + 1):
            self.turns.extend(itertools.product(MOVES, repeat=length))
        self._actions = {turn: action for action, turn in enumerate(self.turns)}

    def feed(self, state: tuple, char: str) -> tuple | None:
        moves, word = state
        if char == ",":
            return ((*moves, word)[: self.limit], "") if word in MOVES else None
        word += char
        return (moves, word) if any(move.startswith(word) for move in MOVES) else None

    def action(self, state: tuple) -> int | None:
        moves, word = state
        return self._actions[(*moves, word)[: self.limit]] if word in MOVES else None


class SokobanText:
    """The `TextGame` of Sokoban, whose action is a turn of one to `moves_per_turn` moves.

    In symbols, each cell other than a wall is one word, which names what is on it and its place
    relative to the player. A move then has the same effect wherever on the board it is made.
    """

    def __init__(
        self,
        game: Sokoban | SokobanLevels,
        moves_per_turn: int,
        turns: int,
        phrasing: Phrasing,
    ) -> None:
        self.game = game
        self.syntax = MoveSyntax(moves_per_turn)
        self.spellings = [", ".join(turn) for turn in self.syntax.turns]
        # int[actions + 1, moves_per_turn], where -1 is no move. The last row is INVALID's.
        self._moves = np.full((len(self.syntax.turns) + 1, moves_per_turn), -1, np.int32)
        for action, turn in enumerate(self.syntax.turns):
            self._moves[action, : len(turn)] = [MOVES.index(move) for move in turn]
        rows, cols = game.shape
        self._reach = max(_REACH, rows - 3, cols - 3) if phrasing.symbolic else None
        self.wording = _wording(game, moves_per_turn, turns, phrasing)
        if self._reach is not None:
            places = itertools.product(range(-self._reach, self._reach + 1), repeat=2)
            marks = game.marks[:PLAYER]  # The player is always at +0,+0, and needs no mark.
            words = [f" {row:+},{col:+}={mark}" for row, col in places for mark in marks]
            # The border has no slots, and a wall inside it takes the empty last choice.
            self.observation_slots = [[*words, ""]] * ((rows - 2) * (cols - 2))
            shown = [" " + "".join(move[0] for move in turn) for turn in self.syntax.turns]
            self.action_slots = [[*shown, " invalid"], ["", " stuck"]]
        else:
            self.observation_slots = [
                [_english_cell(row, col, mark, cols) for mark in game.marks]
                for row, col in np.ndindex(rows, cols)
            ]
            shown = [f" {spelling}" for spelling in self.spellings]
            self.action_slots = [[*shown, " no valid action"], ["\n", self.wording.dead_end]]

    def observe(self, state: State) -> jax.Array:
        board = self.game.observe(state).astype(jnp.int32)
        if self._reach is None:
            return board.ravel()
        side = 2 * self._reach + 1
        row, col = jnp.divmod(state.player, self.game.shape[1])
        rows, cols = np.indices(self.game.shape) + self._reach
        word = ((rows - row) * side + cols - col) * PLAYER + board % PLAYER
        no_word = side * side * PLAYER
        choices = jnp.where(board == WALL, no_word, word)
        return choices[1:-1, 1:-1].ravel()  # without the border

    def describe(self, action: jax.Array, state: State) -> jax.Array:
        shown = jnp.where(action == INVALID, len(self.spellings), action)
        return jnp.stack([shown, _stuck(state)])

    def layout(self, start: State) -> jax.Array:
        """Returns uint32[cells]: codes of the floor and targets that ignore shifts and padding."""
        board = self.game.observe(start)
        floor = board != WALL
        row, col = jnp.indices(board.shape)
        # Rows and columns count from the first that has any floor.
        row_bits = (row - floor.any(1).argmax()) << 16
        col_bits = (col - floor.any(0).argmax()) << 2
        codes = (row_bits | col_bits) + 1 + ((board & TARGET) != 0)
        return jnp.where(floor, codes, 0).astype(jnp.uint32).ravel()

    def mistake(self, state: State) -> jax.Array:
        """Returns a mask of the board: where the boxes stand at a dead end, else all false."""
        return _stuck(state) & (state.board >= BOX) & (state.board < PLAYER)

    def legal(self, state: State) -> jax.Array:
        """Returns bool[actions]: the turns in which no move is blocked, or all if there is none.

        The mask gives no hint of dead ends.
        """

        def extend(state: State, free: jax.Array, move: jax.Array) -> tuple[State, jax.Array]:
            after, _ = self.game.move(state, move)
            return after, free & (after.player != state.player)

        # Each pass extends every turn so far by every move, which keeps the order of the actions.
        extend_all = jax.vmap(jax.vmap(extend, (None, None, 0)), (0, 0, None))
        states, free = jax.tree.map(lambda x: x[None], (state, jnp.array(True)))
        by_length = []
        for _ in range(self.syntax.limit):
            extended = extend_all(states, free, jnp.arange(len(MOVES)))
            states, free = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), extended)
            by_length.append(free)
        legal = jnp.concatenate(by_length)
        return legal | ~legal.any()

    def act(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        """Plays the moves until the attempt ends, and returns the state and their total reward."""
        moves = jnp.asarray(self._moves)[action]
        state, rewards = jax.lax.scan(self.game.step, state, moves)
        # To the game -1 is an invalid action, which an invalid reply pays for once.
        return state, jnp.where(moves >= 0, rewards, 0).at[0].set(rewards[0]).sum()


def _stuck(state: State) -> jax.Array:
    """Returns whether the attempt has ended in a dead end."""
    return state.done & ~state.won & ~state.timed_out


def _english_cell(row: int, col: int, mark: str, cols: int) -> str:
    """Returns a cell's text, with the row's label before the first and a newline after the last."""
    label = f"{row}:" if col == 0 else ""
    line_end = "\n" if col == cols - 1 else ""
    return f"{label} {mark}{line_end}"


def _wording(
    game: Sokoban | SokobanLevels, per_turn: int, turns: int, phrasing: Phrasing
) -> Wording:
    """Returns the wording, with the rules filled in for this game."""
    sections = ["sokoban"]
    if per_turn == 1:
        sections.append("sokoban with one move")
    if game.exact:
        sections.append("sokoban with the exact test")
    return phrasing.wording(
        sections,
        count=per_turn,
        turns=counted(turns, "turn"),
        moves=counted(min(game.max_moves, turns * per_turn), "move"),
        example=", ".join(["move"] * per_turn),
    )
