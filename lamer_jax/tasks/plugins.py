"""A user's own game and advantage function: finds them, and takes digests of their code."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from envs_jax.entries import find
from envs_jax.host import TextEnv
from lamer_jax.config import CreditConfig
from lamer_jax.errors import LamerError, blamed
from lamer_jax.learn.advantages import advantages
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks import sources

GAME_MEMBERS = ("num_actions", "marks", "reset", "step", "observe", "legal_actions")


def find_rules(entry: str) -> type:
    """The class of a game in JAX, or of a text environment."""
    with blamed(entry):
        found = find(entry)
    if not isinstance(found, type) or not (issubclass(found, TextEnv) or hasattr(found, "observe")):
        raise LamerError(
            f"{entry} is no environment. Derive it from envs_jax.host.TextEnv, or give it the "
            f"members of a game: {', '.join(GAME_MEMBERS)}."
        )
    return found


def advantage_function(config: CreditConfig) -> Callable[[Trials], jax.Array]:
    """The config's estimator, or the function that it names."""
    if (entry := config.advantage_function) is None:
        return functools.partial(advantages, config=config)
    with blamed(entry, "credit.advantage_function"):
        function = find(entry)

    def checked(trials: Trials) -> jax.Array:
        with blamed(entry, "credit.advantage_function"):
            advantage = function(trials, config)
        return as_advantage(advantage, trials, entry)

    return checked


def as_advantage(advantage: Any, trials: Trials, source: str) -> jax.Array:
    """Refuses what would broadcast, and gives unused steps 0."""
    if (shape := getattr(advantage, "shape", type(advantage).__name__)) != trials.reward.shape:
        raise LamerError(
            f"{source} must be an array of shape {trials.reward.shape}, [tasks, trials, steps], "
            f"and not {shape}. Give each step its advantage."
        )
    return jnp.where(trials.live, advantage, 0).astype(jnp.float32)


def environment_digests(entry: str) -> dict[str, str]:
    """See `storage/digests.py`."""
    rules = find_rules(entry)
    own = "" if issubclass(rules, TextEnv) else sources.members(rules)
    return _hashed({"environment": sources.reachable(rules), "env.entry": own})


def advantage_digests(config: CreditConfig) -> dict[str, str]:
    if config.advantage_function is None:
        return {}
    function = find(config.advantage_function)
    reachable, own = sources.reachable(function), sources.members(function)
    return _hashed({"advantage": reachable, "credit.advantage_function": own})


def _hashed(texts: dict[str, str]) -> dict[str, str]:
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items() if text}
