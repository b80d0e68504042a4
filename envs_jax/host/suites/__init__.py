"""The games of GEM and of TextArena, on their own packages."""

from envs_jax.host.suites.gem import Gem
from envs_jax.host.suites.textarena import TextArena

__all__ = ["Gem", "TextArena"]
