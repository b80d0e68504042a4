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
    """Raises an error, which does not quote it, if plain data holds what looks like a secret."""
    for path in _secrets(value, where):
        raise LamerError(
            f"{path} looks like a secret, and would be stored with the results. Remove it, and "
            "pass it in an environment variable: Hugging Face reads HF_TOKEN, an endpoint "
            "OPENAI_API_KEY, and your own code can read any. If it is no secret, rename it."
        )


def removed(value: Any) -> Any:
    """Returns plain data without the entries that `refuse` would refuse."""
    if isinstance(value, dict):
        return {k: removed(v) for k, v in value.items() if not _is_secret(k, v)}
    if isinstance(value, list):
        return [removed(each) for each in value if not _is_secret("", each)]
    return value


def _secrets(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _secrets(each, f"{path}.{name}")
    elif isinstance(value, list):
        for each in value:
            yield from _secrets(each, path)
    elif _is_secret(path.rpartition(".")[2], value):
        yield path


def _is_secret(name: Any, value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    is_token = _TOKEN_NAME.search(name) and len(value) >= _SHORTEST_TOKEN and value[0] not in "<["
    return bool(is_token or _NAME.search(name) or _VALUE.search(value))
