"""Begins again with larger token limits when a text has outgrown one that nobody has set."""

from collections.abc import Callable
from typing import TypeVar

from lamer_jax.algorithm.limits import Outgrown
from lamer_jax.config import Config, mix
from lamer_jax.config.overrides import with_chosen
from lamer_jax.distributed import hosts

T = TypeVar("T")


def grown(config: Config, error: Outgrown) -> Config:
    """Returns the config to go on with, and says so."""
    for name, limits in error.settings.items():
        sizes = ", ".join(f"{key} {tokens}" for key, tokens in limits.items())
        hosts.say(
            f"{mix.named('A text', name)} did not fit its token limit. The run continues with "
            f"larger limits: {sizes}."
        )
    return with_chosen(config, error.settings)


def growing(config: Config, call: Callable[[Config], T]) -> T:
    """Returns `call(config)`, which is begun again with larger limits whenever it outgrows them."""
    while True:
        try:
            return call(config)
        except Outgrown as error:
            config = grown(config, error)
