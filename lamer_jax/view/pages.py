"""Renders HTML. Every value is escaped, and a page loads nothing from elsewhere."""

import base64
import functools
import gzip
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import jinja2

from envs_jax import tiles
from envs_jax.entries import find
from lamer_jax.config.games import GAMES
from lamer_jax.errors import printable
from lamer_jax.view import boards

# These are joined into one script. The first line of each says what it does.
_SCRIPTS = (
    "state.js",
    "dom.js",
    "series.js",
    "drawing.js",
    "saving.js",
    "pointer.js",
    "charts.js",
    "curves.js",
    "trials.js",
    "report.js",
)
_LIBRARY = ("bokeh.min.js", "bokeh-api.min.js")


def render(template: str, **values: Any) -> str:
    """Returns the named template of this package, filled in with `values`."""
    return _environment().get_template(template).render(values)


def data_url(kind: str, content: bytes) -> str:
    """Returns a URL that embeds an image of the given kind, such as `png` or `svg+xml`."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def packed(value: Any) -> str:
    """Returns `value` as gzipped JSON in base64, which `unpack` in `dom.js` reads."""
    return _compress(json.dumps(value, separators=(",", ":")).encode())


@functools.cache
def scripts() -> dict[str, str]:
    """Returns the JavaScript that a report embeds.

    `own` is the report's code, and `library` is Bokeh's, compressed. `allowed` lists their hashes,
    by which the page allows these two scripts and no other.
    """
    loader = _environment().loader
    assert loader is not None
    own = "\n".join(loader.get_source(_environment(), name)[0] for name in _SCRIPTS)
    # Importing Bokeh would take a second, so only its files are located.
    bokeh = importlib.metadata.distribution("bokeh").locate_file("bokeh/server/static/js")
    library = b";\n".join(Path(str(bokeh), name).read_bytes() for name in _LIBRARY)
    hashes = (hashlib.sha256(script).digest() for script in (own.encode(), library))
    allowed = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in hashes)
    return {"own": own, "library": _compress(library), "allowed": allowed}


def _compress(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 4, mtime=0)).decode()


@functools.cache
def _tiles(env: str) -> list[str]:
    """Returns a data URL for each of a game's tiles. The list is empty if the game has none."""
    table = GAMES[env].tiles if env in GAMES else None
    return [data_url("png", tiles.png(tile)) for tile in find(table)()] if table else []


@functools.lru_cache(4096)
def _board(text: str, env: str, played: tuple[int, int] | None = None) -> str:
    """Returns a board as HTML with the `played` cell marked, or "" if it has no picture."""
    cells = boards.cells(env, text)
    if cells is None:
        return ""
    marks = [row.split(" ") for row in text.split("\n")]
    first = GAMES[env].first_row
    return render(
        "board.html", env=env, cells=cells.tolist(), marks=marks, first=first, played=played
    )


@functools.cache
def _environment() -> jinja2.Environment:
    """Returns the Jinja environment, with the filters and functions that the templates use."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lamer_jax.view"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "setting": _setting}
    environment.globals |= {
        "drawn": _board,
        "tiles": _tiles,
        "played_cell": boards.played_cell,
        "data_url": data_url,
    }
    return environment


def _setting(value: Any) -> str:
    """Returns a setting's value as YAML spells it."""
    return printable(value if isinstance(value, str) else json.dumps(value))
