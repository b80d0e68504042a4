"""Finds a user's own game and functions, and takes digests of their code."""

import contextlib
import hashlib
import inspect
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import jax

from envs_jax.entries import find
from envs_jax.host import TextEnv
from lamer_jax.config.hooks import HOOKS
from lamer_jax.errors import LamerError, blamed
from lamer_jax.tasks import sources

GAME_MEMBERS = ("num_actions", "marks", "reset", "step", "observe", "legal_actions")


def find_rules(entry: str) -> type:
    """Returns the class that `entry` names, which must be a game in JAX or a text environment."""
    with blamed(entry):
        rules = find(entry)
    if not isinstance(rules, type) or not (issubclass(rules, TextEnv) or hasattr(rules, "observe")):
        raise LamerError(
            f"{entry} is no environment class. Make it a subclass of envs_jax.host.TextEnv, or "
            f"give it the members of a JAX game: {', '.join(GAME_MEMBERS)}."
        )
    return rules


def hook_function(key: str, given: str | Callable[..., Any]) -> Callable[..., Any]:
    """Returns what the hook `key` is set to, as a function of all of the hook's parameters.

    What a user's function raises becomes one line that says where.
    """
    hook = HOOKS[key]
    entry = name_of(given)
    is_built_in = entry in hook.built_in and isinstance(given, str)
    with blamed(entry, key):
        function = find(hook.built_in.get(given, given)) if isinstance(given, str) else given
    counts = range(len(hook.parameters) - hook.optional, len(hook.parameters) + 1)
    possible = [count for count in counts if takes(function, count)]
    if not possible:
        raise LamerError(f"{key}: {entry} must be a function of ({', '.join(hook.parameters)}).")

    def call(*args: Any) -> Any:
        with contextlib.nullcontext() if is_built_in else blamed(entry, key):
            return function(*args[: possible[0]])

    return call


def name_of(given: str | Callable[..., Any]) -> str:
    """Returns what messages call a hook's value."""
    return given if isinstance(given, str) else getattr(given, "__name__", repr(given))


def takes(function: Any, arguments: int) -> bool:
    """Returns whether a function can be called with that many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    return True


def form(value: Any) -> str:
    """Returns an array's type and shape, or else a value's class, for a message."""
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else type(value).__name__


def environment_digests(entry: str) -> dict[str, str]:
    """Returns the digests of the code of a user's environment. See `storage/digests.py`."""
    rules = find_rules(entry)
    members = "" if issubclass(rules, TextEnv) else sources.members(rules)
    texts = {
        "environment": sources.reachable(rules),
        "env.entry": members,
        "env.entry values": sources.with_values(entry),
    }
    return _hashed(texts)


def function_digests(entries: Mapping[str, str | None]) -> dict[str, str]:
    """Returns digests of each of a user's functions: of its own code, and of all that it uses.

    `entries` maps config keys to their values. A value that names no user's function is skipped.
    """
    texts: dict[str, str] = {}
    for key, entry in entries.items():
        if entry and ":" in entry and not entry.startswith(("optax:", "optax.")):
            with blamed(entry, key):
                function = find(entry)
            texts[str(HOOKS[key].digest)] = sources.reachable(function)
            texts[key] = sources.members(function)
            texts[f"{key} values"] = sources.with_values(entry)
    return _hashed(texts)


def program_digest(function: Callable, *shapes: Any) -> str:
    """Returns a digest of what a function computes on those shapes, with all of its constants.

    If it calls back into Python, what it computes is unknown.
    """
    unplaced = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
    text = jax.jit(lambda *args: function(*args)).lower(*unplaced).as_text()
    if re.search(r"custom_call @\w*callback|stablehlo\.send", text):
        return unknown_digest()
    return hashlib.sha256(text.encode()).hexdigest()


def unknown_digest() -> str:
    """Returns a digest that equals no other, so that a program with it is never shared."""
    return uuid.uuid4().hex


def _hashed(texts: dict[str, str]) -> dict[str, str]:
    """Returns the SHA-256 of each text that is not empty."""
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items() if text}
