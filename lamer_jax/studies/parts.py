"""Joins the parts of a study that is run a few methods, seeds or values at a time."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from lamer_jax.config.comparing import essentials
from lamer_jax.distributed.hosts import on_leader
from lamer_jax.errors import LamerError
from lamer_jax.storage import results
from lamer_jax.storage.workdir import new_earlier_folder
from lamer_jax.studies.arms import Arm
from lamer_jax.studies.plan import Cell
from lamer_jax.studies.request import Request
from lamer_jax.studies.tables import as_cell

Plan = Callable[[Request], tuple[list[Arm], list[Cell]]]


def joined(request: Request, cells: Sequence[Cell], plan: Plan) -> list[Cell]:
    """Returns `cells` with the finished ones of the parts that were run into the same folder.

    A part with another config or other overrides is a different experiment, and is not joined.
    """
    by_identity = {_identity(cell): cell for cell in cells}
    order: list[tuple[str, str, int]] = []
    for part in _earlier_parts(request, _part(request)):
        choices = {key: part[key] for key in ("methods", "seeds", "vary")}
        design = request.design.model_copy(update=choices)
        try:
            _, earlier = plan(request._replace(design=design, tuned=part["tuned"]))
            finished = [
                cell for cell in earlier if _identity(cell) in by_identity or cell.source.scores()
            ]
        except LamerError:  # The part's code or data has changed.
            continue
        order += [_identity(cell) for cell in finished]
        by_identity = {_identity(cell): cell for cell in finished} | by_identity
    return [by_identity[key] for key in dict.fromkeys([*order, *by_identity])]


def record(request: Request) -> dict[str, bytes]:
    """Returns the name and the content of the file that lists the parts so far."""
    current = _part(request)
    others = [part for part in _earlier_parts(request, current) if part != current]
    return {_file_name(request): json.dumps([*others, current], indent=1).encode()}


@on_leader
def set_aside(request: Request, lines: Sequence[dict[str, Any]]) -> str | None:
    """Copies the study's files to a new folder if the stored table has lines that `lines` lacks.

    Returns that folder, or None if nothing was copied.
    """
    out = epath.Path(request.out)
    table = out / f"{request.name}.csv"
    if not table.exists():
        return None
    keys = ("agent", "condition", "seed")
    new_identities = {tuple(str(as_cell(line[key])) for key in keys) for line in lines}
    old_lines = csv.DictReader(io.StringIO(table.read_bytes().decode(errors="replace")))
    if all(tuple(line.get(key) for key in keys) in new_identities for line in old_lines):
        return None
    folder = new_earlier_folder(out)
    files = [out / f"{request.name}.{suffix}" for suffix in ("csv", "md", "png", "pdf", "svg")]
    for file in [*files, out / "tuned.yaml"]:
        if file.exists():
            (folder / file.name).write_bytes(file.read_bytes())
    return str(folder)


def _identity(cell: Cell) -> tuple[str, str, int]:
    return cell.arm.agent, cell.arm.condition, cell.seed


def _file_name(request: Request) -> str:
    return f"{request.name}.parts.json"


def _part(request: Request) -> dict[str, Any]:
    """Returns what a request asks for, as it reads back from JSON. Functions become their names."""

    def by_name(value: Any) -> str:
        return f"{value.__module__}:{value.__qualname__}" if callable(value) else str(value)

    design = request.design
    part = {
        "methods": design.methods,
        "seeds": design.seeds,
        "vary": design.vary,
        "tuned": request.tuned,
        "experiment": (essentials(request.config), request.config.train.steps),
    }
    return json.loads(json.dumps(part, default=by_name))


def _earlier_parts(request: Request, current: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the stored parts that belong to the same experiment as the `current` part."""
    parts = results.read(epath.Path(request.out, _file_name(request))) or []
    return [part for part in parts if part["experiment"] == current["experiment"]]
