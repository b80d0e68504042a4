"""Reads a study's file, which says what it compares. The built-in studies are in `files`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from lamer_jax.config.files import presets
from lamer_jax.config.keys import suggest
from lamer_jax.config.root import Method
from lamer_jax.config.section import Count, Seed
from lamer_jax.config.yaml_text import check_distinct, plain, read_mapping
from lamer_jax.errors import LamerError

_FILES = Path(__file__).parent / "files"
BUILT_IN = sorted(path.stem for path in _FILES.glob("*.yaml"))

Settings = dict[str, Any]  # A list stands for each of its values.


def _listed(value: Any) -> Any:
    """Wraps a single value in a list, and leaves a list or None unchanged."""
    return value if isinstance(value, list) or value is None else [value]


Listed = pydantic.BeforeValidator(_listed)


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Arms(_Part):
    """One entry of a study's `arms`: an arm for each method and each combination of values."""

    name: str | None = None
    methods: Annotated[list[Method] | None, Listed] = None  # a subset of the study's methods
    train: Annotated[list[Settings], Listed, Field(min_length=1)] = [{}]
    test: Settings = {}
    untrained: bool = False
    first_seeds: Count | None = None


class Design(_Part):
    """The contents of a study's file. docs/studies.md describes each key."""

    title: str | None = None
    config: str | None = None
    methods: Annotated[list[Method] | None, Listed, Field(min_length=1)] = None
    players: bool = False
    seeds: Annotated[list[Seed], Listed, Field(min_length=1)] = [0, 1, 2]
    set: Settings = {}
    vary: Settings = {}
    arms: Annotated[list[Arms], Field(min_length=1)] = [Arms()]
    columns: Annotated[list[str], Listed] = []
    figure: Literal["curves", "bars", "columns", "conditions", "optima"] = "curves"
    tunes: bool = False
    needs: dict[str, bool] = {}


def read_design(source: str | os.PathLike) -> Design:
    """Returns the design of a built-in study, or of the file at `source`.

    A `config` that is not a preset is first looked for beside that file.
    """
    path = _FILES / f"{source}.yaml" if source in BUILT_IN else Path(source).expanduser()
    if not path.is_file():
        raise LamerError(
            f"The study {source} is neither a file nor a built-in study. Name a study file, or "
            f"one of {', '.join(BUILT_IN)}."
            f"{suggest(str(source), BUILT_IN)}"
        )
    root = read_mapping(path)
    check_distinct(root, path)
    try:
        given = {key: value for key, value in plain(root).items() if value is not None}
        design = Design.model_validate(given)
    except pydantic.ValidationError as error:
        raise LamerError(_describe_error(error, path)) from None
    if design.config and design.config not in presets():
        config_file = path.parent / Path(design.config).expanduser()
        if config_file.exists():
            return design.model_copy(update={"config": str(config_file)})
    return design


def _describe_error(error: pydantic.ValidationError, path: Path) -> str:
    """Returns a message about the first problem in a study's file. Its list items count from 1."""
    problem = error.errors()[0]
    location = problem["loc"]
    where = ".".join(str(part + 1 if isinstance(part, int) else part) for part in location)
    if problem["type"] == "extra_forbidden":
        section = Arms if len(location) > 1 else Design
        known = list(section.model_fields)
        hint = suggest(str(location[-1]), known) or f" The valid keys are {', '.join(known)}."
        return f"Unknown key {where} in {path}.{hint}"
    return f"In {path}, {where}: {problem['msg']}. See docs/studies.md."
