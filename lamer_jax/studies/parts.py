"""Joins the parts of a study that is run a few methods, seeds or values at a time."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from lamer_jax.distributed.hosts import on_leader
from lamer_jax.errors import LamerError
from lamer_jax.storage import results
from lamer_jax.storage.workdir import essentials, new_earlier_folder
from lamer_jax.studies.arms import Arm
from lamer_jax.studies.plan import Cell
from lamer_jax.studies.request import Request
from lamer_jax.studies.tables import as_cell

Plan = Callable[[Request], tuple[list[Arm], list[Cell]]]


def joined(request: Request, cells: Sequence[Cell], plan: Plan) -> list[Cell]:
    """Returns `cells` with the finished ones of the parts that were run into the same folder.

    A part with another config or other overrides is a different experiment, and is not joined.
    """
    found = {_identity(cell): cell for cell in cells}
    order: list[tuple[str, str, int]] = []
    for part in _earlier_parts(request):
        design = request.design.model_copy(
            update={k: part[k] for k in ("methods", "seeds", "vary")}
        )
        try:
            _, earlier = plan(request._replace(design=design, tuned=part["tuned"]))
            finished = [
                cell for cell in earlier if _identity(cell) in found or cell.source.scores()
            ]
        except LamerError:  # Its code or its data has changed.
            continue
        order += map(_identity, finished)
        found = {_identity(cell): cell for cell in finished} | found
    return [found[key] for key in dict.fromkeys([*order, *found])]


def record(request: Request) -> dict[str, bytes]:
    """Returns the file that lists the parts so far, by its name."""
    parts = [part for part in _earlier_parts(request) if part != _part(request)]
    return {_file_name(request): json.dumps([*parts, _part(request)], indent=1).encode()}


@on_leader
def set_aside(request: Request, lines: Sequence[dict[str, Any]]) -> str | None:
    """Copies the study's files to a new folder if its table has lines that the new one lacks.

    Returns that folder.
    """
    out = epath.Path(request.out)
    table = out / f"{request.name}.csv"
    if not table.exists():
        return None
    keys = ("agent", "condition", "seed")
    new = {tuple(str(as_cell(line[key])) for key in keys) for line in lines}
    old = csv.DictReader(io.StringIO(table.read_bytes().decode(errors="replace")))
    if all(tuple(line.get(key) for key in keys) in new for line in old):
        return None
    folder = new_earlier_folder(out)
    for file in (
        *(out / f"{request.name}.{kind}" for kind in ("csv", "md", "png")),
        out / "tuned.yaml",
    ):
        if file.exists():
            (folder / file.name).write_bytes(file.read_bytes())
    return str(folder)


def _identity(cell: Cell) -> tuple[str, str, int]:
    return cell.arm.agent, cell.arm.condition, cell.seed


def _file_name(request: Request) -> str:
    return f"{request.name}.parts.json"


def _part(request: Request) -> dict[str, Any]:
    """Returns what a request asks for, as JSON has it. A function stands there by its name."""

    def by_name(value: Any) -> str:
        return f"{value.__module__}:{value.__qualname__}" if callable(value) else str(value)

    design = request.design
    part: dict[str, Any] = {"methods": design.methods, "seeds": design.seeds, "vary": design.vary}
    experiment = essentials(request.config), request.config.train.steps
    part |= {"tuned": request.tuned, "experiment": experiment}
    return json.loads(json.dumps(part, default=by_name))


def _earlier_parts(request: Request) -> list[dict[str, Any]]:
    parts = results.read(epath.Path(request.out, _file_name(request))) or []
    return [part for part in parts if part["experiment"] == _part(request)["experiment"]]
