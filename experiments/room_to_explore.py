"""Prints how many points of pass@k an agent could gain by exploring in MineSweeper and WebShop."""

import dataclasses
import itertools
import re
import tempfile
from typing import Any

import jax
import jax.numpy as jnp

from envs_jax import MineSweeper, minesweeper_solver, players
from envs_jax.host.webshop import WebShop, write_catalogue
from envs_jax.minesweeper import MINE

# A board's size, its mines, and the turns of an attempt.
_SOLVED = [
    *itertools.product([3], [2, 3, 4], [2, 3, 4, 7]),
    *itertools.product([4], [2], [2, 3]),
]
_BOUNDED = list(itertools.product([5, 6], [3], [2, 4, 7, 10]))
_TRIALS = 2048
_SHOP_TURNS = 6  # as in webshop_tiny


@dataclasses.dataclass(frozen=True)
class Oracle(players.MineAvoider):
    """Sees the mines, and wins in the fewest clicks: empty cells first, as those open others."""

    def act(self, memory: jax.Array, state: Any, key: jax.Array) -> jax.Array:
        """Returns the closed cell with the lowest number."""
        return jnp.where(self.game.legal_actions(state), state.cells, MINE).argmin()


def exact_gaps() -> None:
    """Prints the best and the myopic optimum of small boards."""
    print("board  mines  turns  attempts   best  myopic    gap")
    for (size, mines, turns), attempts in itertools.product(_SOLVED, [2, 3]):
        game = MineSweeper(size, mines)
        best = 100 * minesweeper_solver.best(game, turns, attempts)[-1]
        myopic = 100 * minesweeper_solver.myopic(game, turns, attempts)[-1]
        figures = f"{best:7.1f}{myopic:8.1f}{best - myopic:7.1f}"
        print(f"{size}x{size}{mines:9}{turns:7}{attempts:10}{figures}", flush=True)


def upper_bounds() -> None:
    """Prints by how much a player that sees the mines beats `PosteriorPlayer` on larger boards."""
    print("\nboard  mines  turns  winnable  gap after 2 and after 3 attempts")
    for size, mines, turns in _BOUNDED:
        game = MineSweeper(size, mines)
        oracle, posterior = (
            100
            * players.pass_at_k(player, jax.random.key(0), steps=turns, trials=_TRIALS, split="all")
            for player in (Oracle(game), players.PosteriorPlayer(game))
        )
        _, second, third = oracle - posterior
        print(
            f"{size}x{size}{mines:9}{turns:7}{oracle[0]:10.1f}{second:7.1f}{third:7.1f}", flush=True
        )


def first_attempt_in_the_shop(shop: WebShop, task: int) -> bool:
    """Returns whether a shopper that only reads the pages wins in one attempt.

    It searches for the task's text. It opens each listed product whose title and price fit, until
    one has the options, and buys that.
    """
    text = shop.reset(task).text.splitlines()[0].removeprefix("Task: Find me ")
    wanted = set(re.findall(r"\w+", re.split(" with |, and price", text)[0]))
    options = re.findall(r"(?:color|size): (\w+)", text)
    (cap,) = map(float, re.findall(r"lower than ([\d.]+)", text))  # All synthetic goals have one.
    shop.step(f"search[{text}]")
    listed = re.findall(r"(S\d+) \[SEP\] (.*?) \[SEP\] \$([\d.]+)", shop.page.text)
    turns = 1
    for name, title, price in listed:
        if wanted != set(title.split()) or float(price) > cap:
            continue
        shop.step(f"click[{name}]")
        if set(options) <= set(shop.page.clickables):
            for option in options:
                shop.step(f"click[{option}]")
            return shop.step("click[buy now]").won and turns + len(options) + 2 <= _SHOP_TURNS
        shop.step("click[< prev]")
        turns += 2
    return False


def shop_scores() -> None:
    """Prints that shopper's pass@1 in synthetic shops."""
    print("\nproducts  goals  pass@1 of a shopper that reads")
    for products in (30, 100, 300):
        with tempfile.TemporaryDirectory() as folder:
            write_catalogue(f"{folder}/shop", products)
            shop = WebShop(f"{folder}/shop", nouns="rule", cache=f"{folder}/index")
            won = [first_attempt_in_the_shop(shop, task) for task in shop.tasks()]
        print(f"{products:8}{len(won):7}{100 * sum(won) / len(won):8.1f}")


if __name__ == "__main__":
    exact_gaps()
    upper_bounds()
    shop_scores()
