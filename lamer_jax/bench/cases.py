"""The games that `lamer bench env` measures, and the peers that it compares them with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from envs_jax import AutoReset, Game, MineSweeper, Sokoban, SokobanLevels
from lamer_jax.bench import peers
from lamer_jax.bench.harness import Subject

OURS = "envs_jax"
# "auto-reset" is steps, with a new task for each game that ends.
WORKS = ("resets", "steps", "auto-reset")
_BOXOBAN_MOVES = 120  # the limit that is usual for Boxoban, and Jumanji's default


class Case(NamedTuple):
    """One game of one library, to be measured."""

    game: str  # as the command names it
    library: str
    # Returns a `Subject`, or for a generator on the host a function that makes one level.
    build: Callable[[], Subject | Callable[[], Any]]


# Our game, the work, and the peer's game and library. Jumanji has no 6x6 Sokoban.
COMPARISONS = (
    ("levels", "steps", "levels", "jumanji"),
    ("levels", "auto-reset", "levels", "jumanji"),
    ("levels", "resets", "levels", "jumanji"),
    ("sokoban", "steps", "levels", "jumanji"),
    ("sokoban", "resets", "sokoban", "gym-sokoban"),
    ("minesweeper", "steps", "minesweeper", "jumanji"),
    ("minesweeper", "auto-reset", "minesweeper", "jumanji"),
    ("minesweeper", "resets", "minesweeper", "jumanji"),
)


def cases(games: list[str], levels: SokobanLevels, with_peers: bool) -> list[Case]:
    """Returns the cases for our games of those names and, if `with_peers`, for their peers."""
    mines = MineSweeper(reward="shaped")
    all_cases = [
        Case("sokoban", OURS, lambda: subject(Sokoban(reward="shaped"))),
        Case("sokoban", "gym-sokoban", lambda: peers.gym_sokoban_generator(Sokoban())),
        Case("levels", OURS, lambda: subject(levels, split="all")),
        Case("levels", "jumanji", lambda: peers.jumanji_sokoban(levels)),
        Case("minesweeper", OURS, lambda: subject(mines, with_mask=True)),
        Case("minesweeper", "jumanji", lambda: peers.jumanji_minesweeper(mines)),
    ]
    wanted = {(game, OURS) for game in games}
    if with_peers:
        wanted |= {(peer_game, peer) for game, _, peer_game, peer in COMPARISONS if game in games}
    return [case for case in all_cases if (case.game, case.library) in wanted]


def subject(game: Game, split: Any = "train", with_mask: bool = False) -> Subject:
    """Adapts one of our games to the harness.

    With `with_mask`, each step also computes the legal actions, and only those are played. That is
    for a game whose peer shows the legal actions and takes no others.
    """
    env = AutoReset(game, split)

    def seen(state: Any, reward: jax.Array) -> tuple:
        mask = game.legal_actions(state) if with_mask else None
        return game.observe(state), mask, reward

    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array, Any]:
        state, reward = game.step(state, action)
        return state, state.done, seen(state, reward)

    def step_and_reset(state: Any, action: jax.Array) -> tuple[Any, None, Any]:
        state, reward = env.step(state, action)
        return state, None, (*seen(state.game, reward), state.done)

    auto_reset = Subject(env.reset, step_and_reset, game.num_actions, flat_sums=True)
    plain = Subject(lambda key: game.reset(key, split), step, game.num_actions)
    if with_mask:
        auto_reset = auto_reset._replace(legal=env.legal_actions)
        plain = plain._replace(legal=game.legal_actions)
    return plain._replace(auto_reset=auto_reset)


def load_levels(path: str | None) -> SokobanLevels:
    """Returns Sokoban on the levels in the file `path`, or on made-up levels if it is None."""
    return SokobanLevels(_made_up_levels() if path is None else path, "shaped", _BOXOBAN_MOVES)


def _made_up_levels(count: int = 256) -> list[list[str]]:
    """Returns random levels of Boxoban's size and number of boxes, in a room with pillars.

    They may have no solution.
    """
    room = np.pad(np.full((8, 8), " "), 1, constant_values="#")
    room[3::3, 3::3] = "#"
    middle = np.argwhere(room[2:-2, 2:-2] == " ") + 2
    rng = np.random.default_rng(0)
    levels = []
    for _ in range(count):
        board = room.copy()
        rows, columns = rng.choice(middle, 9, replace=False).T
        board[rows, columns] = list("@$$$$....")  # the player, four boxes and four targets
        levels.append(["".join(row) for row in board])
    return levels
