"""A study's file: what it compares. The built-in ones are in `files`."""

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
    return value if isinstance(value, list) or value is None else [value]


Listed = pydantic.BeforeValidator(_listed)


class _Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class Arms(_Part):
    """An arm for each method, and each combination of values."""

    name: str | None = None
    methods: Annotated[list[Method] | None, Listed] = None  # of the study's, only these
    train: Annotated[list[Settings], Listed, Field(min_length=1)] = [{}]
    test: Settings = {}
    untrained: bool = False
    first_seeds: Count | None = None


class Design(_Part):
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
    path = _FILES / f"{source}.yaml" if source in BUILT_IN else Path(source).expanduser()
    if not path.is_file():
        raise LamerError(
            f"Name a study first: {source} is no file, and none of {', '.join(BUILT_IN)}."
            f"{suggest(str(source), BUILT_IN)}"
        )
    check_distinct(root := read_mapping(path), path)
    try:
        given = {key: value for key, value in plain(root).items() if value is not None}
        design = Design.model_validate(given)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(
            str(part + 1 if isinstance(part, int) else part) for part in problem["loc"]
        )
        if problem["type"] == "extra_forbidden":
            known = list((Arms if len(problem["loc"]) > 1 else Design).model_fields)
            hint = suggest(str(problem["loc"][-1]), known) or f" A study has {', '.join(known)}."
            raise LamerError(f"Unknown key {where} in {path}.{hint}") from None
        raise LamerError(f"In {path}, {where}: {problem['msg']}. See docs/studies.md.") from None
    if design.config and design.config not in presets():
        beside = path.parent / Path(design.config).expanduser()
        return design.model_copy(update={"config": str(beside)}) if beside.exists() else design
    return design
