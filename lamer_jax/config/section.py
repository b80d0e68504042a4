"""What the sections of a config are made of."""

from typing import Annotated, Any

import pydantic
from pydantic import Field

Count = Annotated[int, Field(ge=1, le=2**24)]
CountOrZero = Annotated[int, Field(ge=0, le=2**24)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Temperature = Annotated[float, Field(ge=1e-3)]
Mass = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(pydantic.BaseModel):
    """Frozen and strict: `true` is no number, and an unknown key is an error."""

    model_config = pydantic.ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False
    )


def setting(default: Any, meaning: str, adjustable: bool = False) -> Any:
    """An `adjustable` key decides how long or how fast, so a resumed run may change it."""
    return Field(default, description=meaning, json_schema_extra={"adjustable": adjustable})
