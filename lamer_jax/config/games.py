"""The one table of games. A built-in game is its rules in `envs_jax`, its wording, and a row here.

Code is named and not imported, so that a config is checked without loading JAX.
"""

from collections.abc import Mapping
from typing import NamedTuple

HOST_KEYS = ("workers", "timeout", "max_failures")
PROBES = ("signpost", "lockers", "maze")
_PAYS_ONE = {"credit.invalid_penalty": "0.05"}  # as the paper's 0.5 is to its wins of 10


class Game(NamedTuple):
    rules: str | None  # a game in JAX or a `TextEnv`, as module:name; None is `env.entry`
    arguments: tuple[str, ...] = ()  # the keys of `env` that it is built with, beside `env.args`
    settings: tuple[str, ...] = ()  # the other keys of `env` that apply
    wording: str | None = None  # a JAX game's `TextGame`; None makes one from its `marks`
    environment: str | None = None  # a subclass of `Environment`, if the game needs its own
    board: str | None = None  # (game, text) -> the start that a user has written
    with_levels: tuple[str, ...] = ()  # the only keys that apply once `env.levels` is set
    players: tuple[str, ...] = ("RandomPlayer",)  # of `envs_jax.players`
    harder: str | None = None  # the key of `env` that makes it harder
    tiles: str | None = None  # what draws its cells
    first_row: int = 1  # the number that its prompts give it
    release: Mapping[str, str] = {}  # where the authors' scripts differ from their paper
    sampled: bool = False  # as a text environment it is tried at start-up, which sets its limits
    defaults: Mapping[str, str] = {}  # of other sections' keys, if all of a run's games have them

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.arguments, *self.settings)


GAMES = {
    "minesweeper": Game(
        "envs_jax:MineSweeper",
        arguments=("size", "mines", "reward"),
        wording="lamer_jax.text.minesweeper:MineSweeperText",
        board="lamer_jax.tasks.boards:minesweeper",
        players=("RandomPlayer", "MineAvoider", "PosteriorPlayer"),
        harder="mines",
        tiles="envs_jax.tiles:minesweeper",
        release={"env.reward": "shaped"},
    ),
    "sokoban": Game(
        "envs_jax:Sokoban",
        arguments=("size", "boxes", "reward", "max_moves", "min_solution", "max_solution"),
        settings=("moves_per_turn", "version"),
        environment="lamer_jax.tasks.sokoban:SokobanEnvironment",
        board="lamer_jax.tasks.boards:sokoban",
        with_levels=("levels", "size", "reward", "max_moves", "moves_per_turn", "version"),
        players=("RandomPlayer", "OptimalPlayer"),
        harder="boxes",
        tiles="envs_jax.tiles:sokoban",
        first_row=0,
        release={"env.reward": "shaped", "credit.gamma_traj": "0.9"},
    ),
    **{
        name: Game(
            f"envs_jax.probes:{name.title()}", environment="lamer_jax.tasks.probes:ProbeEnvironment"
        )
        for name in PROBES
    },
    "webshop": Game(
        "envs_jax.host.webshop:WebShop",
        arguments=("data", "nouns", "goals", "split_by", "reward"),
        settings=(*HOST_KEYS, "products"),
        environment="lamer_jax.tasks.webshop:WebShopEnvironment",
    ),
    "alfworld": Game("envs_jax.host.alfworld:ALFWorld", ("data", "train_on"), HOST_KEYS),
    **{
        name: Game(
            f"envs_jax.host.suites:{rules}",
            ("id", "version"),
            (*HOST_KEYS, "args"),
            sampled=True,
            defaults=_PAYS_ONE,
        )
        for name, rules in (("gem", "Gem"), ("textarena", "TextArena"))
    },
    "dataset": Game(
        "envs_jax.host:Dataset",
        arguments=("grader", "data", "id", "question", "group_by", "version"),
        settings=(*HOST_KEYS, "args"),
        environment="lamer_jax.tasks.dataset:DatasetEnvironment",
        sampled=True,
        defaults=_PAYS_ONE | {"trial.turns": "1"},
    ),
    "custom": Game(None, settings=(*HOST_KEYS, "entry", "args"), sampled=True, defaults=_PAYS_ONE),
}
