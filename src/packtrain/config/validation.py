"""Validates a config's values, and collects every error with the path of its key."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from packtrain.config.schema.base import InvalidKeyError, KeyPath, UnknownKeyError, is_disabled
from packtrain.config.schema.data import DATASET_LIST_KEYS
from packtrain.config.schema.root import Config
from packtrain.errors import redact_secrets

# Each error costs one more validation pass.
MAX_ERRORS = 100
_PLACEHOLDER = "placeholder"


@dataclass
class ValidationResult:
    config: Config | None
    """The config, without its invalid keys if there are errors. It is None if that does not validate either."""
    errors: list[InvalidKeyError]
    ignored_keys: list[str]
    """The unknown keys that were ignored because their values are false or empty."""
    invalid_keys: set[KeyPath]
    """The paths of the keys whose intended values are unknown, because of an error."""


def validate_config(values: Mapping[str, Any], earlier_errors: Sequence[InvalidKeyError]) -> ValidationResult:
    """Validate `values`, and return all of its errors after `earlier_errors`.

    A pydantic validator stops at its first error, so validation is repeated with the key of each error removed. A
    violated rule between keys is not reported if it names a removed key, because the removal may be the cause.
    """
    result = ValidationResult(None, list(earlier_errors), [], {error.path for error in earlier_errors})
    for _ in range(MAX_ERRORS):
        try:
            result.config = Config.model_validate(values)
            break
        except ValidationError as validation_error:
            error = convert_validation_error(validation_error, values)
        if isinstance(error, UnknownKeyError) and not error.is_misspelling and is_disabled(error.value):
            result.ignored_keys.append(str(error.path[-1]))
        else:
            if not any(_is_caused_by_removal(error, path) for path in result.invalid_keys):
                result.errors.append(error)
            result.invalid_keys.add(error.path)
            if isinstance(error, UnknownKeyError) and error.suggestion:
                result.invalid_keys.add((*error.path[:-1], error.suggestion))
        values = _remove_key(values, error.path)
    else:
        result.errors = result.errors or [error]
    return result


def _is_caused_by_removal(error: InvalidKeyError, removed_path: KeyPath) -> bool:
    """Return whether `error` is a rule between keys that names the removed key, from the same or a nested mapping."""
    name = get_key_name(removed_path)
    if type(error) is not InvalidKeyError or not mentions_key(str(error), name):
        return False
    parent = removed_path[:-2] if isinstance(removed_path[-1], int) else removed_path[:-1]
    if parent == error.path[:-1]:
        return True
    # A key of a nested mapping is independent of the enclosing mapping's key of the same name.
    return parent == error.path[: len(parent)] and name != error.path[-1]


def get_key_name(path: KeyPath) -> str:
    """Return the last part of `path` that is not a list index."""
    return str(next((part for part in reversed(path) if not isinstance(part, int)), path[-1]))


def mentions_key(message: str, key: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(key)}(?!\w)", message))


def _remove_key(container: Any, path: KeyPath) -> Any:  # noqa: ANN401 (raw YAML)
    """Return a copy of `container` without the key at `path`. A required key or a dataset becomes a placeholder."""
    key = path[0]
    rest = path[1:]
    if isinstance(container, list):
        replacement = _remove_key(container[key], rest) if rest else {"path": _PLACEHOLDER}
        return [*container[:key], replacement, *container[key + 1 :]]
    child = container.get(key)
    if rest and (isinstance(child, Mapping) or (isinstance(child, list) and key in DATASET_LIST_KEYS)):
        return {**container, key: _remove_key(child, rest)}
    remaining = {name: value for name, value in container.items() if name != key}
    if key in ("base_model", "path") and child != _PLACEHOLDER:
        return remaining | {key: _PLACEHOLDER}
    if key == "datasets" and not container.get("pretraining_dataset") and child != [{"path": _PLACEHOLDER}]:
        return remaining | {key: [{"path": _PLACEHOLDER}]}
    return remaining


class InvalidValueError(InvalidKeyError):
    """A value that has the wrong type or is out of range, regardless of the other keys."""


def convert_validation_error(error: ValidationError, values: Mapping[str, Any]) -> InvalidKeyError:
    """Return the first problem in `error`, with its full path in `values`."""
    details = error.errors(include_url=False)
    # If a key accepts a literal or a mapping, an error inside the mapping is more specific than the literal's error.
    candidates = [detail for detail in details if detail["loc"][:3] == details[0]["loc"][:3]]
    primary = max(
        candidates, key=lambda detail: (bool(_get_key_error(detail)), len(_resolve_path(values, detail["loc"])))
    )
    path = _resolve_path(values, primary["loc"])
    if cause := _get_key_error(primary):
        resolved = _resolve_path(values, (*path, *cause.path))
        cause.path = resolved if len(resolved) == len(path) + len(cause.path) else (*path, *cause.path)
        return cause
    if primary["type"] == "missing":
        return InvalidKeyError((*path, primary["loc"][-1]), f'"{primary["loc"][-1]}" is required.')
    # A key that takes several types has one error for each.
    expected = dict.fromkeys(
        _describe_expected(detail) for detail in details if _resolve_path(values, detail["loc"]) == path
    )
    value = redact_secrets(primary["input"]) if isinstance(primary["input"], str) else primary["input"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    return InvalidValueError(path, f"{key} is {reprlib.Repr().repr1(value, 1)}, but {', or '.join(expected)}.")


def _get_key_error(details: Mapping[str, Any]) -> InvalidKeyError | None:
    cause = details.get("ctx", {}).get("error")
    return cause if isinstance(cause, InvalidKeyError) else None


def _describe_expected(details: Mapping[str, Any]) -> str:
    messages_by_type = {
        "tuple_type": "should be a list",
        "model_type": 'should be a mapping of "key: value" lines',
        "too_short": "should not be empty",
        "string_too_short": "should not be empty",
    }
    message = details["msg"].removeprefix("Input ").removeprefix("Value error, ").partition(", unable")[0]
    return messages_by_type.get(details["type"], message)


def _resolve_path(values: object, location: KeyPath) -> KeyPath:
    """Return the parts of pydantic's `location` that are keys or indices of `values`. The others name union members."""
    path: list[Any] = []
    for part in location:
        # The keys of fsdp_config lose their fsdp_ prefix before they are validated.
        if path == ["fsdp_config"] and isinstance(values, Mapping) and part not in values:
            part = f"fsdp_{part}"
        if not isinstance(values, Mapping | list):
            break
        keys = values if isinstance(values, Mapping) else range(len(values))
        if part in keys:
            path.append(part)
            values = values[part]
    return tuple(path)
