"""Maps dataclasses to JSON objects through explicit keys, so that renaming a field changes no stored format."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from packtrain.errors import UserError


def json_key(key: str) -> object:
    """Return the annotation that stores a field under `key`, as in `row_count: Annotated[int, json_key("rows")]`."""
    return Field(alias=key)


class JsonRecord:
    """Base of every dataclass that is written to a file or printed as JSON. Each field needs a `json_key`."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by JSON key."""
        return self._get_adapter().dump_python(self, by_alias=True)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], location: str) -> Self:
        """Parse `content`, which was read from `location`. Raise UserError if it does not match the schema."""
        try:
            return cls._get_adapter().validate_python(content)
        except ValidationError as error:
            details = error.errors()[0]
            key_path = ".".join(map(str, details["loc"]))
            raise UserError(
                f'the stored key "{key_path}" is invalid: {details["msg"]}. '
                "Restore the file, or move its directory elsewhere.",
                location,
            ) from None

    @classmethod
    @cache
    def _get_adapter(cls) -> TypeAdapter[Any]:
        """Build the validator on first use, which keeps it out of the import time."""
        return TypeAdapter(cls)
