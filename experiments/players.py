"""Prints the scripted players' held-out pass@1, 2 and 3 on the presets' games."""

from collections.abc import Iterable
from typing import cast

import jax
import numpy as np

from envs_jax import MineSweeper, Sokoban, players
from lamer_jax import load_config
from lamer_jax.experiment.environments import list_tasks, open_environment
from lamer_jax.tasks.host import HostEnvironment
from lamer_jax.tasks.random_player import Query

_TRIALS = 16_384


def random_shopper(query: Query) -> np.ndarray:
    config = load_config("webshop_tiny", {"eval.tasks": _TRIALS})
    shop = cast(HostEnvironment, open_environment(config))
    keys = list_tasks(config, shop).eval_keys(np.arange(_TRIALS))
    played = shop.play("RandomPlayer", keys, config.seed, config.train.trials, query)
    return np.logical_or.accumulate(played.won[played.path[:, 0] != 0], -1).mean(0)


def main() -> None:
    rows: list[tuple[str, players.Player, int]] = [
        (f"MineSweeper {size}x{size}, {kind.__name__}", kind(MineSweeper(size)), 7)
        for size in (5, 6)
        for kind in (players.RandomPlayer, players.MineAvoider, players.PosteriorPlayer)
    ]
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
    print(f"{name:<34}", *(f"{score:.3f}" for score in scores), flush=True)


if __name__ == "__main__":
    main()
