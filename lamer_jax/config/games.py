"""The one table of games. A built-in game is its rules in `envs_jax`, its settings, and a row here.

Code is named and not imported, so that a config is checked without loading JAX.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lamer_jax.config import env
from lamer_jax.config.section import Section

PROBES = ("signpost", "lockers", "maze")
# The defaults for a game whose win pays 1. The paper's penalty of 0.5 is for wins of 10.
_PAYS_ONE = {"credit.invalid_penalty": "0.05"}


class Game(NamedTuple):
    """A row of the table of games, which names a game's code and describes its settings."""

    rules: str | None  # a game in JAX or a `TextEnv`, as module:name; None is `env.entry`
    settings: type[Section]  # its member of `EnvConfig`
    arguments: tuple[str, ...] = ()  # the keys of `env` that it is built with, beside `env.args`
    wording: str | None = None  # a JAX game's `TextGame`; None makes one from its `marks`
    environment: str | None = None  # a subclass of `Environment`, if the game needs its own
    board: str | None = None  # (game, text) -> the start that a user has written
    players: tuple[str, ...] = ("RandomPlayer",)  # its scripted players, in `envs_jax.players`
    harder: str | None = None  # the key of `env` that makes it harder
    tiles: str | None = None  # the code that draws its cells
    first_row: int = 1  # the number that its prompts give to the first row
    release: Mapping[str, str] = {}  # where the authors' scripts differ from their paper
    # Whether, as a text environment, it is sampled at start-up to set its token limits.
    sampled: bool = False
    # Its defaults for keys outside `env`, which `files.with_game_defaults` applies.
    defaults: Mapping[str, str] = {}

    def arguments_from(self, config: Section) -> dict[str, Any]:
        """Returns the keyword arguments for the class of the rules, from the section `env`."""
        return dict(config.get("args") or {}) | config.model_dump(include=set(self.arguments))


GAMES = {
    "minesweeper": Game(
        "envs_jax:MineSweeper",
        env.MineSweeperConfig,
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
        env.SokobanConfig,
        arguments=("size", "boxes", "reward", "max_moves", "min_solution", "max_solution"),
        environment="lamer_jax.tasks.sokoban:SokobanEnvironment",
        board="lamer_jax.tasks.boards:sokoban",
        players=("RandomPlayer", "OptimalPlayer"),
        harder="boxes",
        tiles="envs_jax.tiles:sokoban",
        first_row=0,
        release={"env.reward": "shaped", "credit.gamma_traj": "0.9"},
    ),
    "signpost": Game(
        "envs_jax.probes:Signpost",
        env.SignpostConfig,
        arguments=("doors", "sign_doors"),
        environment="lamer_jax.tasks.probes:ProbeEnvironment",
        harder="doors",
    ),
    **{
        name: Game(
            f"envs_jax.probes:{name.title()}",
            env.ProbeConfig,
            environment="lamer_jax.tasks.probes:ProbeEnvironment",
        )
        for name in PROBES
        if name != "signpost"
    },
    "webshop": Game(
        "envs_jax.host.webshop:WebShop",
        env.WebShopConfig,
        arguments=("data", "nouns", "goals", "split_by", "reward"),
        environment="lamer_jax.tasks.webshop:WebShopEnvironment",
    ),
    "alfworld": Game(
        "envs_jax.host.alfworld:ALFWorld", env.ALFWorldConfig, arguments=("data", "train_on")
    ),
    **{
        name: Game(
            f"envs_jax.host.suites:{rules}",
            env.SuiteConfig,
            arguments=("id", "version"),
            sampled=True,
            defaults=_PAYS_ONE,
        )
        for name, rules in (("gem", "Gem"), ("textarena", "TextArena"))
    },
    "dataset": Game(
        "envs_jax.host:Dataset",
        env.DatasetConfig,
        arguments=("grader", "data", "id", "question", "group_by", "version", "has_wins"),
        environment="lamer_jax.tasks.dataset:DatasetEnvironment",
        sampled=True,
        defaults=_PAYS_ONE | {"trial.turns": "1"},
    ),
    "custom": Game(None, env.CustomConfig, sampled=True, defaults=_PAYS_ONE),
}
