"""A mapping that a frozen config can hold."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import core_schema


class PlainMapping(Mapping[str, Any]):
    """An immutable, hashable mapping of values that JSON can hold. `str` gives that JSON."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._text = json.dumps(dict(values or {}), sort_keys=True)

    def copy(self) -> dict[str, Any]:
        """Returns the values as a new dictionary, which the caller may change."""
        return json.loads(self._text)

    def __getitem__(self, key: str) -> Any:
        return self.copy()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PlainMapping):
            return self._text == other._text  # Unlike Python, JSON tells 1 from 1.0 and true.
        return self.copy() == other

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """Tells pydantic to accept any mapping, and to dump this one as a dictionary."""

        def validate(given: Any) -> "PlainMapping":
            if not isinstance(given, Mapping):
                raise ValueError("should be a mapping")
            return cls(given)

        serializer = core_schema.plain_serializer_function_ser_schema(dict)
        return core_schema.no_info_plain_validator_function(validate, serialization=serializer)
