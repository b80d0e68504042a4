"""Prints the scripted players' held-out pass@1, 2 and 3 on the presets' games."""

from collections.abc import Iterable

import jax

from envs_jax import MineSweeper, Sokoban, players
from lamer_jax import load_config
from lamer_jax.evaluation.scripted import Query
from lamer_jax.tools.outside import script_scores

_TRIALS = 16_384


def random_shopper(query: Query) -> list[float]:
    """Returns each pass@k of WebShop's random player, whose searches come from `query`."""
    config = load_config("webshop_tiny", {"eval.tasks": _TRIALS})
    row, _ = script_scores(config, "RandomPlayer", progress=False, query=query)
    return [row[f"eval/pass@{k + 1}"] for k in range(config.trial.attempts)]


def main() -> None:
    """Prints a line of scores for each game and player."""
    rows: list[tuple[str, players.Player, int]] = []  # a name, a player, the steps of an attempt
    for size in (5, 6):
        for kind in (players.RandomPlayer, players.MineAvoider, players.PosteriorPlayer):
            rows.append((f"MineSweeper {size}x{size}, {kind.__name__}", kind(MineSweeper(size)), 7))
    rows += [
        ("Sokoban, RandomPlayer, any move", players.RandomPlayer(Sokoban(), legal_only=False), 21),
        ("Sokoban, RandomPlayer", players.RandomPlayer(Sokoban()), 21),
        ("Sokoban, OptimalPlayer", players.OptimalPlayer(Sokoban()), 21),
    ]
    for name, player, steps in rows:
        show(name, players.pass_at_k(player, jax.random.key(0), steps=steps, trials=_TRIALS))
    show("WebShop, a word of the task", random_shopper(lambda task, rng: rng.choice(task.split())))
    show("WebShop, the whole task", random_shopper(lambda task, rng: task))


def show(name: str, scores: Iterable[float]) -> None:
    """Prints one player's line."""
    print(f"{name:<34}", *(f"{score:.3f}" for score in scores), flush=True)


if __name__ == "__main__":
    main()
