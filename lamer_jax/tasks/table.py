"""Opens the environment that a row of `config/games.py` describes."""

from envs_jax.entries import find
from envs_jax.host import TextEnv
from lamer_jax.config import EnvConfig
from lamer_jax.config.games import GAMES
from lamer_jax.tasks import plugins
from lamer_jax.tasks.environment import Environment, Style
from lamer_jax.tasks.host import HostEnvironment
from lamer_jax.tasks.jax_game import JaxEnvironment
from lamer_jax.text.game import reworded


def environment_class(config: EnvConfig) -> type[Environment]:
    row = GAMES[config.name]
    if row.environment:
        return find(row.environment)
    rules = plugins.find_rules(row.rules or str(config.entry))
    return HostEnvironment if issubclass(rules, TextEnv) else JaxEnvironment


def open_environment(config: EnvConfig, style: Style, wording: dict[str, str]) -> Environment:
    """`wording` has the texts that replace the game's own."""
    environment = environment_class(config)(config, style)
    if wording:
        environment.text.wording = reworded(environment.text.wording, wording)
    return environment
