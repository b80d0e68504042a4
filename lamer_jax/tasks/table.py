"""Opens the environment that a row of `config/games.py` describes."""

from envs_jax.entries import find
from envs_jax.host import TextEnv
from lamer_jax.config import EnvConfig
from lamer_jax.config.games import GAMES
from lamer_jax.tasks import plugins
from lamer_jax.tasks.environment import Environment
from lamer_jax.tasks.host import HostEnvironment
from lamer_jax.tasks.jax_game import JaxEnvironment


def environment_class(config: EnvConfig) -> type[Environment]:
    """Returns the subclass of `Environment` that runs the game of `config`."""
    row = GAMES[config.name]
    if row.environment:
        return find(row.environment)
    rules = plugins.find_rules(row.rules or str(config.get("entry")))
    return HostEnvironment if issubclass(rules, TextEnv) else JaxEnvironment
