"""The exact optima of small MineSweeper boards, which show how much exploring can pay there.

It is dynamic programming over the layouts that are still possible. The tasks are those of the
split `all`, with the chances that `MineSweeper.reset` gives them. A 3x3 board takes seconds. The
time grows exponentially with the cells and the turns, so on 4x4 allow only a few turns.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.minesweeper import MINE, MineSweeper

_MAX_LAYOUTS = 2000
_DIGITS = 12  # Chances that agree in this many digits are tied.

# A set of cells is an integer with a bit for each. `_Chances` has a chance for each attempt.
_Chances = tuple[float, ...]
_Merit = Callable[[_Chances], tuple]


def best(game: MineSweeper, turns: int, attempts: int = 3) -> np.ndarray:
    """Returns pass@1, pass@2, … of the policy that wins most trials, as float[attempts]."""
    return _solve(game, turns, attempts, lambda wins: (round(sum(wins), _DIGITS), *wins))


def myopic(game: MineSweeper, turns: int, attempts: int = 3) -> np.ndarray:
    """Returns pass@1, pass@2, … of the best policy that makes each attempt most likely to win.

    It remembers all that it has seen, and breaks ties in favour of later attempts' wins. So it
    explores whenever that costs nothing.
    """
    return _solve(game, turns, attempts, lambda wins: (round(wins[0], _DIGITS), sum(wins)))


@functools.cache
def _boards(game: MineSweeper) -> "_Boards":
    return _Boards(game)


class _Boards:
    """Every layout of a game, with what each click opens in it."""

    def __init__(self, game: MineSweeper) -> None:
        self.cells = range(game.num_actions)
        count = math.comb(game.num_actions, game.mines)
        if count > _MAX_LAYOUTS:
            raise ValueError(
                f"A {game.size}x{game.size} board with {game.mines} mines has {count:,} layouts, "
                f"and the limit is {_MAX_LAYOUTS:,}. Use a smaller board or fewer mines."
            )
        placements = itertools.combinations(self.cells, game.mines)
        layouts = np.array([np.isin(self.cells, mines) for mines in placements])

        def clicks(layout: jax.Array) -> tuple[jax.Array, jax.Array]:
            closed = game.from_layout(layout)
            after, _ = jax.vmap(game.step, (None, 0))(closed, jnp.array(self.cells))
            return closed.cells, ~jax.vmap(game.legal_actions)(after)

        values, opened = jax.device_get(jax.jit(jax.vmap(clicks))(layouts))
        self.values: list[list[int]] = values.tolist()
        self.opens = [[_as_set(mask) for mask in row] for row in opened]  # by layout and click
        self.safe = [_as_set(~layout) for layout in layouts]

    def view(self, layout: int, opened: int) -> tuple:
        """Returns what the cells of `opened` show. It is equal for layouts that look alike."""
        return opened, *(self.values[layout][cell] for cell in self.cells if opened >> cell & 1)

    def starts(self) -> dict[tuple, dict[int, float]]:
        """Returns, for each first view, the chance of that view together with each layout."""
        starts: dict[tuple, dict[int, float]] = collections.defaultdict(dict)
        for layout, values in enumerate(self.values):
            safe = [cell for cell in self.cells if values[cell] != MINE]
            numbered = [cell for cell in safe if values[cell] > 0]
            for cell in safe:
                # An opening click that would win is replaced by one on a numbered cell.
                clicks = numbered if self.opens[layout][cell] == self.safe[layout] else [cell]
                for click in clicks:
                    chances = starts[self.view(layout, self.opens[layout][click])]
                    chance = 1 / (len(self.values) * len(safe) * len(clicks))
                    chances[layout] = chances.get(layout, 0) + chance
        return starts


def _solve(game: MineSweeper, turns: int, attempts: int, merit: _Merit) -> np.ndarray:
    """Returns pass@1, pass@2, … of the policy whose every click has the highest `merit`."""
    if turns < 1 or attempts < 1:
        raise ValueError(f"turns is {turns} and attempts is {attempts}: use at least 1 of each.")
    boards = _boards(game)
    wins = [
        _from_start(boards, view[0], chances, turns, attempts, merit)
        for view, chances in boards.starts().items()
    ]
    return np.sum(wins, axis=0).cumsum()


def _from_start(
    boards: _Boards, start: int, chances: dict[int, float], turns: int, attempts: int, merit: _Merit
) -> _Chances:
    """Returns, for each attempt, the joint chance of one first view and of a win in that attempt.

    That view has the open cells `start`, and `chances` for its layouts.
    """

    @functools.cache
    def outcomes(possible: tuple[int, ...], cell: int) -> list[tuple[int, ...]]:
        """Returns the groups of layouts that still look alike after a click."""
        groups = collections.defaultdict(list)
        for layout in possible:
            groups[boards.view(layout, boards.opens[layout][cell])].append(layout)
        return [tuple(group) for group in groups.values()]

    @functools.cache
    def wins(possible: tuple[int, ...], opened: int, turns_left: int, later: int) -> _Chances:
        """Returns the chances of a win in this attempt, and in each of the `later` ones."""
        safe = boards.safe[possible[0]]
        if opened == safe:
            return sum(chances[layout] for layout in possible), *[0.0] * later
        if turns_left == 0 or opened & ~safe:
            return (0.0, *wins(possible, start, turns, later - 1)) if later else (0.0,)

        def after_click(cell: int) -> _Chances:
            parts = [
                wins(group, opened | boards.opens[group[0]][cell], turns_left - 1, later)
                for group in outcomes(possible, cell)
            ]
            return tuple(map(sum, zip(*parts, strict=True)))

        closed = [cell for cell in boards.cells if not opened >> cell & 1]
        if len(possible) == 1:  # Nothing is left to learn, so take the click that opens most.
            opens = boards.opens[possible[0]]
            closed = [cell for cell in closed if safe >> cell & 1]
            return after_click(max(closed, key=lambda cell: opens[cell].bit_count()))
        return max(map(after_click, closed), key=merit)

    return wins(tuple(chances), start, turns, attempts - 1)


def _as_set(mask: np.ndarray) -> int:
    return sum(1 << cell for cell in np.flatnonzero(mask).tolist())
