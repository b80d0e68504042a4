"""Keeps passwords and tokens out of configs, which are stored, reported and shared."""

import re
from collections.abc import Iterator
from typing import Any

from lamer_jax.errors import LamerError

_NAME = re.compile(
    r"(^|[_-])(secret|password|passwd|passphrase|credentials?|authorization|auth|cookie|"
    r"(api|access|account|secret|private|auth)[_-]?(key|token))$"
)
_TOKEN_NAME = re.compile(r"(^|[_-])token$")
_SHORTEST_TOKEN = 8  # A shorter one, or one like <|im_end|>, is a game's or a tokenizer's.
_VALUE = re.compile(
    r"^(hf_|sk-|ghp_|github_pat_|Bearer )[\w.-]{12,}$"
    r"|://[^/\s@:]*:[^/\s@]+@"
    r"|://\S+[?&]([\w-]*(token|signature|api_?key)|sig|key)=",
    re.IGNORECASE,
)


def refuse(value: Any, where: str) -> None:
    """Raises an error if plain data holds what looks like a secret.

    The message gives the secret's dotted path, which begins with `where`, and never its value.
    """
    paths = list(_secret_paths(value, where))
    if paths:
        raise LamerError(
            f"{paths[0]} looks like a secret, and would be stored with the results. Remove it from "
            "the config, and pass it in an environment variable. Hugging Face reads HF_TOKEN, a "
            "served model's client reads OPENAI_API_KEY, and your own code can read any variable. "
            "If the value is not a secret, rename the argument."
        )


def removed(value: Any, name: str = "") -> Any:
    """Returns plain data, which stands under `name`, without what `refuse` would refuse."""
    if isinstance(value, dict):
        return {key: removed(item, key) for key, item in value.items() if not _is_secret(key, item)}
    if isinstance(value, list):
        return [removed(item, name) for item in value if not _is_secret(name, item)]
    return value


def _secret_paths(value: Any, path: str) -> Iterator[str]:
    """Yields the dotted path of each secret in `value`, which is itself at `path`."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _secret_paths(item, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value:
            yield from _secret_paths(item, path)
    else:
        _, _, name = path.rpartition(".")
        if _is_secret(name, value):
            yield path


def _is_secret(name: Any, value: Any) -> bool:
    """Returns whether a value looks like a secret, by its name or by its text."""
    if not isinstance(value, str) or not value:
        return False
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()  # camelCase to snake_case
    is_token = _TOKEN_NAME.search(name) and len(value) >= _SHORTEST_TOKEN and value[0] not in "<["
    return bool(is_token or _NAME.search(name) or _VALUE.search(value))
