"""Sokoban in words: English for pretrained models, symbols for those trained from scratch."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.sokoban import BOX, MOVES, PLAYER, TARGET, WALL, Sokoban, SokobanLevels, State
from lamer_jax.text.game import INVALID, SYMBOLS, Wording, counted, english

_RULES = """\
You are playing Sokoban. Push every box onto a target to win.

How to read the board:
# is a wall.
_ is floor.
O is a target.
X is a box.
√ is a box on a target.
P is you.
S is you on a target.

A move is up, down, left or right. Walking into a box pushes it one cell, unless a wall or \
another box is behind it. You cannot pull. Each turn you make {per_turn}. An attempt has at most \
{turns} and {moves}, and ends at once if {dead_end}. If it fails, you may get another from the \
same start.

The board at the start:
"""

# Symbols name cells at least this far from the player: all of a 10x10 level. Boards up to that
# size then share a vocabulary, so that a model trained on one can be evaluated on another.
_REACH = 7


class MoveSyntax:
    """Moves with commas between them. Those past `limit` must be moves too, but are ignored.

    A state is the complete moves and the word being read.
    """

    alphabet = "".join(sorted({",", *"".join(MOVES)}))
    start: tuple = ((), "")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # By action: the shorter first.
        self.turns = [t for n in range(limit) for t in itertools.product(MOVES, repeat=n + 1)]
        self._actions = {turn: action for action, turn in enumerate(self.turns)}

    def feed(self, state: tuple, char: str) -> tuple | None:
        moves, word = state
        if char == ",":
            return ((*moves, word)[: self.limit], "") if word in MOVES else None
        return (moves, word + char) if any(m.startswith(word + char) for m in MOVES) else None

    def action(self, state: tuple) -> int | None:
        moves, word = state
        return self._actions[(*moves, word)[: self.limit]] if word in MOVES else None


class SokobanText:
    """A `TextGame` whose action is a turn of one to `moves_per_turn` moves.

    In symbols a cell that is no wall is one word, which names what is on it and its place
    relative to the player. What a move does is then the same wherever on the board it is made.
    """

    def __init__(
        self,
        game: Sokoban | SokobanLevels,
        moves_per_turn: int,
        turns: int,
        reasoning: bool,
        symbolic: bool,
    ) -> None:
        self.game = game
        self.syntax = MoveSyntax(moves_per_turn)
        self.spellings = [", ".join(turn) for turn in self.syntax.turns]
        # int[actions + 1, moves_per_turn], where -1 is no move. The last row is INVALID's.
        self._moves = np.full((len(self.syntax.turns) + 1, moves_per_turn), -1, np.int32)
        for action, turn in enumerate(self.syntax.turns):
            self._moves[action, : len(turn)] = [MOVES.index(move) for move in turn]
        rows, cols = game.shape
        self._reach = max(_REACH, rows - 3, cols - 3) if symbolic else None
        if self._reach is not None:
            self.wording = SYMBOLS
            places = itertools.product(range(-self._reach, self._reach + 1), repeat=2)
            words = [f" {r:+},{c:+}={mark}" for r, c in places for mark in game.marks[:PLAYER]]
            self.observation_slots = [[*words, ""]] * ((rows - 2) * (cols - 2))
            shown = [" " + "".join(move[0] for move in turn) for turn in self.syntax.turns]
            self.action_slots = [[*shown, " invalid"], ["", " stuck"]]
        else:
            self.wording = _english(game, moves_per_turn, turns, reasoning)
            self.observation_slots = [
                [f"{row}:" * (col == 0) + f" {m}" + "\n" * (col == cols - 1) for m in game.marks]
                for row, col in np.ndindex(rows, cols)
            ]
            shown = [f" {spelling}" for spelling in self.spellings]
            self.action_slots = [[*shown, " no valid action"], ["\n", ", a dead end\n"]]

    def observe(self, state: State) -> jax.Array:
        board = self.game.observe(state).astype(jnp.int32)
        if self._reach is None:
            return board.ravel()
        side = 2 * self._reach + 1
        row, col = jnp.divmod(state.player, self.game.shape[1])
        rows, cols = np.indices(self.game.shape) + self._reach
        word = ((rows - row) * side + cols - col) * PLAYER + board % PLAYER
        return jnp.where(board == WALL, side * side * PLAYER, word)[1:-1, 1:-1].ravel()

    def describe(self, action: jax.Array, state: State) -> jax.Array:
        shown = jnp.where(action == INVALID, len(self.spellings), action)
        return jnp.stack([shown, _stuck(state)])

    def layout(self, start: State) -> jax.Array:
        """The floor and the targets, however the level is shifted or padded."""
        board = self.game.observe(start)
        floor, (row, col) = board != WALL, jnp.indices(board.shape)
        place = row - floor.any(1).argmax() << 16 | col - floor.any(0).argmax() << 2
        return jnp.where(floor, place + 1 + (board & TARGET != 0), 0).astype(jnp.uint32).ravel()

    def mistake(self, state: State) -> jax.Array:
        """Where the boxes stand at a dead end."""
        return _stuck(state) & (state.board >= BOX) & (state.board < PLAYER)

    def legal(self, state: State) -> jax.Array:
        """The turns in which no move is blocked. The mask gives no hint of dead ends."""

        def extend(state: State, free: jax.Array, move: jax.Array) -> tuple[State, jax.Array]:
            after, _ = self.game.move(state, move)
            return after, free & (after.player != state.player)

        each = jax.vmap(jax.vmap(extend, (None, None, 0)), (0, 0, None))
        level, by_length = jax.tree.map(lambda x: x[None], (state, jnp.array(True))), []
        for _ in range(self.syntax.limit):
            level = jax.tree.map(
                lambda x: jax.lax.collapse(x, 0, 2), each(level[0], level[1], jnp.arange(4))
            )
            by_length.append(level[1])
        legal = jnp.concatenate(by_length)
        return legal | ~legal.any()

    def act(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        """Plays the moves until the attempt ends, and pays their sum."""
        moves = jnp.asarray(self._moves)[action]
        state, rewards = jax.lax.scan(self.game.step, state, moves)
        # To the game -1 is an invalid action, which an invalid reply pays for once.
        return state, jnp.where(moves >= 0, rewards, 0).at[0].set(rewards[0]).sum()


def _stuck(state: State) -> jax.Array:
    return state.done & ~state.won & ~state.timed_out


def _english(game: Sokoban | SokobanLevels, per_turn: int, turns: int, reasoning: bool) -> Wording:
    rules = _RULES.format(
        per_turn=f"1 to {per_turn} moves, with commas between them" if per_turn > 1 else "1 move",
        turns=counted(turns, "turn"),
        moves=counted(min(game.max_moves, turns * per_turn), "move"),
        dead_end="it can never be won" if game.exact else "a box is stuck off a target",
    )
    example = ", ".join(["move"] * per_turn)
    what = "your moves" if per_turn > 1 else "your move"
    return english(rules, f"{what}, as <action>{example}</action>", reasoning)
