"""MineSweeper in words: English for pretrained models, symbols for those trained from scratch."""

import dataclasses

import jax
import jax.numpy as jnp

from envs_jax.minesweeper import MINE, MineSweeper, State
from lamer_jax.text.game import INVALID
from lamer_jax.text.wording import Phrasing, counted

_MARKS = MineSweeper.marks


@dataclasses.dataclass(frozen=True)
class CellSyntax:
    """The `Syntax` of `(row,col)` with any two integers.

    A cell off the board is the action `size * size`. A state begins with its phase. Then come the
    row, which is None until it is complete, and the number being read. The last state holds the
    action instead.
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
                if row < off and 0 < col < off:
                    return "end", (row - 1) * self.size + col - 1
                return "end", self.size**2
        return None

    def action(self, state: tuple) -> int | None:
        return state[1] if state[0] == "end" else None


class MineSweeperText:
    """The `TextGame` of MineSweeper.

    In symbols, an open cell is one word that names both its place and its value.
    """

    def __init__(self, game: MineSweeper, turns: int, phrasing: Phrasing) -> None:
        size = game.size
        cells = [(row, col) for row in range(1, size + 1) for col in range(1, size + 1)]
        self.game = game
        self.syntax = CellSyntax(size)
        self.spellings = [f"({row}, {col})" for row, col in cells] + ["(0, 0)"]
        self.wording = phrasing.wording(
            ["minesweeper"],
            size=size,
            mines=counted(game.mines, "mine"),
            turns=counted(turns, "turn"),
        )
        if phrasing.symbolic:
            words = [[f" {row},{col}={mark}" for mark in _MARKS] for row, col in cells]
            # The last mark is that of a closed cell, which the observation leaves out.
            self.observation_slots = [[*open_words, ""] for *open_words, _ in words]
            clicks = [word for cell in words for word in cell]
            self.action_slots = [[*clicks, " off", " invalid"]]
        else:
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
        # The clicks are followed by two choices: off the board, and invalid.
        other = cells * len(_MARKS) + (action == INVALID)
        return jnp.where((action >= 0) & (action < cells), click, other)[None]

    def legal(self, state: State) -> jax.Array:
        return jnp.append(self.game.legal_actions(state), False)

    def layout(self, start: State) -> jax.Array:
        """Returns uint32[cells]: a code for each mine, whichever cells are open at the start."""
        codes = (self.game.size << 16) | jnp.arange(self.game.num_actions, dtype=jnp.uint32)
        return codes * (start.cells == MINE)

    def mistake(self, state: State) -> jax.Array:
        """Returns bool[cells]: the mine that has been opened, if any."""
        return self.observe(state) == MINE

    def act(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        # To the game an invalid reply is a click off the board: no change, and the same reward.
        return self.game.step(state, action)


def _english_cell(row: int, col: int, mark: str, size: int) -> str:
    """Returns a cell's text, with the row's label before the first and a newline after the last."""
    label = f"Row {row}:" if col == 1 else ""
    line_end = "\n" if col == size else ""
    return f"{label} {mark}{line_end}"
