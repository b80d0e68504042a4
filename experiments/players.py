"""Prints the scripted players' held-out pass@1, 2 and 3 on the presets' games."""

import jax

from envs_jax import MineSweeper, Sokoban, players

_TRIALS = 16_384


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
        scores = players.pass_at_k(player, jax.random.key(0), steps=steps, trials=_TRIALS)
        print(f"{name:<34}", *(f"{score:.3f}" for score in scores), flush=True)


if __name__ == "__main__":
    main()
