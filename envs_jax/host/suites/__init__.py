"""The games of the packages GEM and TextArena, as text environments."""

from envs_jax.host.suites.gem import Gem
from envs_jax.host.suites.textarena import TextArena

__all__ = ["Gem", "TextArena"]
