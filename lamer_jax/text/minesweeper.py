"""MineSweeper in words: English for pretrained models, symbols for those trained from scratch."""

import dataclasses

import jax
import jax.numpy as jnp

from envs_jax.minesweeper import MINE, MineSweeper, State
from lamer_jax.text.game import INVALID, SYMBOLS, Wording, counted, english

_MARKS = MineSweeper.marks

_RULES = """\
You are playing MineSweeper on a board of {size} rows and {size} columns that hides {mines}. \
Open every safe cell to win. Opening a mine ends the attempt.

How to read the board:
? is a closed cell.
. is an open cell with no mine among its 8 neighbours.
A digit is an open cell with that many mines among its 8 neighbours.
* is a mine that you opened.

Each turn you open one closed cell, written (row, column). The top left cell is (1, 1) and the \
bottom right is ({size}, {size}). A cell with no mine next to it opens its neighbours too. \
An attempt has at most {turns}. If it fails, you may get another on the same board, with the \
mines in the same places.

The board at the start:
"""


@dataclasses.dataclass(frozen=True)
class CellSyntax:
    """`(row,col)` with any two integers. A cell off the board is the action `size * size`.

    A state is the row, once it is complete, and the number being read; or, at the end, the action.
    """

    size: int
    alphabet: str = "(),-0123456789"
    start: tuple = ("start",)

    def feed(self, state: tuple, char: str) -> tuple | None:
        off = self.size + 1  # stands for every number that is too large or negative
        match state, char:
            case ("start",), "(":
                return "sign", None
            case ("sign", row), "-":
                return "minus", row
            case ("sign", row), _ if char.isdigit():
                return "number", row, min(int(char), off)
            case ("minus", row), _ if char.isdigit():
                return "number", row, off
            case ("number", row, number), _ if char.isdigit():
                return "number", row, min(10 * number + int(char), off)
            case ("number", None, number), ",":
                return "sign", number or off
            case ("number", int(row), col), ")":
                on_board = row < off and 0 < col < off
                return "end", (row - 1) * self.size + col - 1 if on_board else self.size**2
        return None

    def action(self, state: tuple) -> int | None:
        return state[1] if state[0] == "end" else None


class MineSweeperText:
    """A `TextGame`. In symbols an open cell is one word that names both its place and its value."""

    def __init__(self, game: MineSweeper, turns: int, reasoning: bool, symbolic: bool) -> None:
        size = game.size
        cells = [(row, col) for row in range(1, size + 1) for col in range(1, size + 1)]
        self.game = game
        self.syntax = CellSyntax(size)
        self.spellings = [f"({row}, {col})" for row, col in cells] + ["(0, 0)"]
        if symbolic:
            self.wording = SYMBOLS
            words = [[f" {row},{col}={mark}" for mark in _MARKS] for row, col in cells]
            self.observation_slots = [[*cell[:-1], ""] for cell in words]
            clicks = [word for cell in words for word in cell]
            self.action_slots = [[*clicks, " off", " invalid"]]
        else:
            self.wording = _english(game, turns, reasoning)
            self.observation_slots = [
                [_english_cell(row, col, mark, size) for mark in _MARKS] for row, col in cells
            ]
            clicks = [
                f" ({row}, {col}){', a mine' if value == MINE else ''}\n"
                for row, col in cells
                for value in range(len(_MARKS))
            ]
            self.action_slots = [[*clicks, " a cell off the board\n", " no valid action\n"]]

    def observe(self, state: State) -> jax.Array:
        return self.game.observe(state).ravel().astype(jnp.int32)

    def describe(self, action: jax.Array, state: State) -> jax.Array:
        cells = self.game.num_actions
        click = action * len(_MARKS) + self.observe(state).at[action].get(mode="clip")
        other = cells * len(_MARKS) + (action == INVALID)
        return jnp.where((action >= 0) & (action < cells), click, other)[None]

    def legal(self, state: State) -> jax.Array:
        return jnp.append(self.game.legal_actions(state), False)

    def layout(self, start: State) -> jax.Array:
        """The mines, whatever the opening."""
        codes = self.game.size << 16 | jnp.arange(self.game.num_actions, dtype=jnp.uint32)
        return codes * (start.cells == MINE)

    def mistake(self, state: State) -> jax.Array:
        """The mine that is open."""
        return self.observe(state) == MINE

    def act(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        # To the game an invalid reply is a click off the board: no change, and the same reward.
        return self.game.step(state, action)


def _english_cell(row: int, col: int, mark: str, size: int) -> str:
    return (f"Row {row}:" if col == 1 else "") + f" {mark}" + ("\n" if col == size else "")


def _english(game: MineSweeper, turns: int, reasoning: bool) -> Wording:
    rules = _RULES.format(
        size=game.size, mines=counted(game.mines, "mine"), turns=counted(turns, "turn")
    )
    return english(rules, "the cell to open, as <action>(row, column)</action>", reasoning)
