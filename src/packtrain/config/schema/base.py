"""The base class of every config mapping, the shared field types, and the errors that carry a key's path."""

import difflib
import os
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

# The mapping keys and list indices that lead to a value, such as ("datasets", 0, "path"). YAML keys can have any type.
KeyPath = tuple[Any, ...]
# The minimum similarity between an unknown key and a known one for the known key to be suggested.
_SUGGESTION_CUTOFF = 0.75
# The minimum similarity at which an unknown key is rejected as a misspelling even if its value is false or empty.
_MISSPELLING_CUTOFF = 0.88


class InvalidKeyError(ValueError):
    """A validation error that is attributed to one key, so that the message can give that key's line.

    `key` is a key of the mapping that is being validated, or a path of keys and indices from that mapping.
    """

    def __init__(self, key: str | KeyPath, message: str) -> None:
        super().__init__(message)
        self.path: KeyPath = key if isinstance(key, tuple) else (key,)


class UnknownKeyError(InvalidKeyError):
    """A key that is not in `known_keys`. The message suggests the closest known key."""

    def __init__(self, key: object, value: object, known_keys: list[str]) -> None:
        name = str(key).lower()
        self.value = value
        self.suggestion = next(iter(difflib.get_close_matches(name, known_keys, 1, _SUGGESTION_CUTOFF)), None)
        self.is_misspelling = bool(difflib.get_close_matches(name, known_keys, 1, _MISSPELLING_CUTOFF))
        hint = f'Did you mean "{self.suggestion}"?' if self.suggestion else "docs/config-keys.md lists the keys."
        super().__init__((key,), f'unknown key "{key}". {hint}')


def is_disabled(value: object, max_depth: int = 2) -> bool:
    """Return whether `value` is null, false, 0 or empty, or a mapping of such values up to `max_depth` levels deep."""
    if isinstance(value, str):
        # YAML 1.2 reads `no` and `off` as strings. axolotl's YAML 1.1 reads them as false.
        return value.lower() in ("", "false", "no", "none", "off")
    if isinstance(value, dict) and max_depth:
        return all(is_disabled(child, max_depth - 1) for child in value.values())
    return not value


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_reject_bool)]
Number = Annotated[float, BeforeValidator(_reject_bool), Field(allow_inf_nan=False)]
PositiveInt = Annotated[Integer, Field(gt=0)]
PositiveFloat = Annotated[Number, Field(gt=0)]
NonNegativeFloat = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
NonEmptyStr = Annotated[str, Field(min_length=1)]


class BaseConfig(BaseModel):
    """A frozen config mapping in which null means unset and unknown keys are rejected."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, use_attribute_docstrings=True)

    @classmethod
    def is_unset_by_false(cls, key: str) -> bool:
        """Return whether `key: false` means unset: `key` takes no boolean, and its feature is disabled by default."""
        field = cls.model_fields.get(key)
        if field is None or bool in (field.annotation, *get_args(field.annotation)):
            return False
        default = field.get_default(call_default_factory=True)
        return isinstance(default, BaseConfig) or not default

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, mapping: object) -> object:
        if not isinstance(mapping, dict):
            return mapping
        values = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in mapping.items()
            if value is not None
        }
        for key in values:
            if key not in cls.model_fields:
                raise UnknownKeyError(key, values[key], list(cls.model_fields))
        return values
