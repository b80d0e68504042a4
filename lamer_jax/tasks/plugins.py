"""A user's own game and functions: finds them, and takes digests of their code."""

import hashlib
from collections.abc import Mapping

from envs_jax.entries import find
from envs_jax.host import TextEnv
from lamer_jax.errors import LamerError, blamed
from lamer_jax.storage.digests import USED_BY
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


def environment_digests(entry: str) -> dict[str, str]:
    """See `storage/digests.py`."""
    rules = find_rules(entry)
    own = "" if issubclass(rules, TextEnv) else sources.members(rules)
    texts = {"environment": sources.reachable(rules), "env.entry": own}
    return _hashed(texts | {"env.entry values": sources.with_values(entry)})


def function_digests(entries: Mapping[str, str | None]) -> dict[str, str]:
    """For each key that names a user's function: of its own code, and of all that it uses."""
    texts: dict[str, str] = {}
    for key, entry in entries.items():
        if entry and ":" in entry and not entry.startswith(("optax:", "optax.")):
            with blamed(entry, key):
                function = find(entry)
            texts |= {USED_BY[key]: sources.reachable(function), key: sources.members(function)}
            texts[f"{key} values"] = sources.with_values(entry)
    return _hashed(texts)


def _hashed(texts: dict[str, str]) -> dict[str, str]:
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items() if text}
