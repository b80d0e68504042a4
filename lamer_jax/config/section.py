"""The base class and the field types from which the sections of a config are built."""

import re
from typing import Annotated, Any, Literal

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


def one_of(*names: str, code: str = "function") -> pydantic.AfterValidator:
    """Returns a validator that accepts one of the built-in `names`, or code as `module:name`."""

    def check(value: str) -> str:
        if value not in names and not re.fullmatch(r"[\w.]+:\w+", value):
            built_in = f"{', '.join(names)} or " if names else ""
            raise ValueError(f"should be {built_in}a {code}, written as module:{code}")
        return value

    return pydantic.AfterValidator(check)


Code = Annotated[str, one_of()]


def _one_message(expected: str) -> pydantic.WrapValidator:
    """Returns a validator that reports one error for a union, and not one for each member."""

    def check(value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except pydantic.ValidationError:
            raise ValueError(f"should be {expected}") from None

    return pydantic.WrapValidator(check)


CountOrAuto = Annotated[
    Count | Literal["auto"], _one_message(f"auto or a whole number from 1 to {2**24:,}")
]
BoolOrAuto = Annotated[bool | Literal["auto"], _one_message("auto, true or false")]


class Section(pydantic.BaseModel):
    """The base class of a config and its sections.

    It is frozen and strict: `true` is not accepted as a number, and an unknown key is an error.
    """

    model_config = pydantic.ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False
    )

    def get(self, key: str) -> Any:
        """Returns the value of a dotted key, such as "train.steps".

        The result is None for a key of another environment, such as `env.mines` in Sokoban.
        """
        value: Any = self
        for name in key.split("."):
            value = getattr(value, name, None)
        return value


def setting(default: Any, meaning: str, adjustable: bool = False) -> Any:
    """Returns the field of a setting, with its default and the description for `lamer keys`.

    The first sentence of `meaning` says what the key is, and goes into a table. Any further
    sentences become a paragraph below that table.

    An `adjustable` key decides how long or how fast a run is, so a resumed run may change it.
    """
    return Field(default, description=meaning, json_schema_extra={"adjustable": adjustable})
