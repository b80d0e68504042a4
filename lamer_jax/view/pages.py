"""HTML. Every value is escaped, and a page loads nothing from elsewhere."""

import base64
import functools
import hashlib
from typing import Any

import jinja2

from envs_jax import tiles
from lamer_jax.errors import printable
from lamer_jax.view.boards import picture


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


@functools.lru_cache(4096)
def _board_url(board: str, env: str) -> str | None:
    pixels = picture(env, board)
    return None if pixels is None else data_url("png", tiles.png(pixels))


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("lamer_jax.view")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = loader.get_source(environment, "viewer.js")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.filters |= {"printable": printable, "board_url": _board_url}
    environment.globals |= {"script": script, "script_digest": digest}
    return environment
