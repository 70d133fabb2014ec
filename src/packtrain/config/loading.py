"""Loads a config and its overrides into a `Config`, and reports every error with its key and line."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAMLError
from ruamel.yaml.nodes import Node

from packtrain.config.axolotl import TranslationResult, apply_overrides, translate_config
from packtrain.config.axolotl_keys import WARNED_KEYS
from packtrain.config.axolotl_translations import FOREIGN_ALIASES
from packtrain.config.deepspeed import read_deepspeed_config, reconcile_deepspeed_config
from packtrain.config.inactive_keys import describe_inactive_keys
from packtrain.config.schema.base import BaseConfig, InvalidKeyError, KeyPath, NonEmptyStr, is_disabled
from packtrain.config.schema.data import DATASET_LIST_KEYS, IN_MEMORY_PATH, DatasetConfig, FieldMapping
from packtrain.config.schema.fsdp import find_unneeded_fsdp_keys
from packtrain.config.schema.root import Config
from packtrain.config.validation import (
    ValidationResult,
    convert_validation_error,
    get_key_name,
    mentions_key,
    validate_config,
)
from packtrain.config.yaml_parser import create_yaml_parser, find_duplicate_keys, find_line, read_yaml
from packtrain.errors import UserError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

# The keys that a DeepSpeed config is compared with. If one of them is invalid, the comparison is skipped.
_DEEPSPEED_KEYS = {
    *("micro_batch_size", "gradient_accumulation_steps", "batch_size", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "learning_rate"),
}

log = logging.getLogger(__name__)


def load_config(
    source: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    in_memory: bool = False,
    data_optional: bool = False,
    evaluation_splits: Sequence[str] = (),
) -> Config:
    """Return the validated config, or raise one UserError that lists all of its errors.

    Args:
        source: The path of a YAML file, a mapping or a `Config`.
        overrides: Values that replace top-level keys of `source`.
        in_memory: The training data is a Python object, so its dataset entry keeps its settings but needs no `path`.
        data_optional: Treat a config that names no training data as if `in_memory` were set.
        evaluation_splits: The names of in-memory evaluation splits. If the training data is in memory, each is added to
            `test_datasets` with the training dataset's settings.
    """
    overrides = overrides or {}
    if isinstance(source, Config):
        source = source.model_dump(mode="json", exclude_unset=True)
    if isinstance(source, Mapping):
        source_name = "config"
        values = source
        root = None
    else:
        source_name = str(source)
        values, root = read_yaml(Path(source))
    values = apply_overrides(values, overrides)
    if in_memory or (data_optional and not _has_data_source(values)):
        values.update(_build_in_memory_datasets(values, evaluation_splits, source_name))

    translation = translate_config(values)
    validation = validate_config(translation.values, translation.errors)
    config = _load_deepspeed(validation)
    messages = _format_errors(validation.errors, translation.origins, root, source_name, overrides)
    if len(messages) == 1:
        raise UserError(messages[0])
    if messages or not config:
        raise UserError("\n  ".join([f"{source_name} has {len(messages)} errors:", *messages]))
    _log_notices(config, values, translation, validation.ignored_keys)
    return config


def _build_in_memory_datasets(
    values: Mapping[str, Any], evaluation_splits: Sequence[str], source_name: str
) -> dict[str, Any]:
    """Return the `datasets` and `test_datasets` values that refer to in-memory data instead of files."""
    datasets = values.get("datasets") or [{}]
    if not isinstance(datasets, list) or len(datasets) > 1 or not isinstance(datasets[0], Mapping):
        raise UserError("the data argument replaces one dataset, so datasets should list at most one.", source_name)
    train_dataset = {**datasets[0], "path": IN_MEMORY_PATH}
    test_datasets = values.get("test_datasets") or []
    if not evaluation_splits or not isinstance(test_datasets, list | tuple):
        return {"datasets": [train_dataset]}
    shared_keys = {key: value for key, value in train_dataset.items() if key not in ("split", "weight")}
    split_datasets = [shared_keys | {"name": split_name} for split_name in evaluation_splits]
    return {"datasets": [train_dataset], "test_datasets": [*test_datasets, *split_datasets]}


def _format_errors(
    errors: Sequence[InvalidKeyError],
    origins: Mapping[KeyPath, KeyPath],
    root: Node | None,
    source_name: str,
    override_keys: Collection[str],
) -> list[str]:
    """Return `location: message` for each of `errors` and each duplicate key under `root`, in line order."""
    located_errors = [(line, f"{source_name}:{line}", message) for line, message in find_duplicate_keys(root, set())]
    # One key of the file can be translated into several keys. Only its first error is reported.
    errors_by_path = {_get_original_path(error.path, origins): error for error in reversed(errors)}
    for path, error in errors_by_path.items():
        line = find_line(root, path)
        if path[0] in override_keys:
            location = f"--{path[0]}"
        elif line:
            location = f"{source_name}:{line}"
        else:
            location = source_name
        key = get_key_name(path)
        message = str(error) if mentions_key(str(error), key) else f"{error} (key: {key})"
        located_errors.append((line, location, message))
    return [f"{location}: {message}" for _, location, message in sorted(located_errors)]


def _load_deepspeed(validation: ValidationResult) -> Config | None:
    """Return the validated config with its DeepSpeed config read, or add that file's error to `validation`."""
    config = validation.config
    try:
        if config and not any(path[0] in _DEEPSPEED_KEYS for path in validation.invalid_keys):
            return _resolve_deepspeed_config(config)
    except UserError as error:
        validation.errors.append(InvalidKeyError("deepspeed", str(error)))
    return None


def _get_original_path(path: KeyPath, origins: Mapping[KeyPath, KeyPath]) -> KeyPath:
    """Return the path in the file of the key that has `path` after translation."""
    for length in range(len(path), 0, -1):
        if origin := origins.get(path[:length]):
            return origin if origin != path[:length] else path
    return path


def _log_notices(
    config: Config, raw_config: Mapping[str, Any], translation: TranslationResult, ignored_keys: list[str]
) -> None:
    """Log the keys of `raw_config` that were renamed, were ignored or have no effect."""
    if aliases := [
        f"{key} as {alias.description}" for key, alias in FOREIGN_ALIASES.items() if raw_config.get(key) is not None
    ]:
        log.info("Aliases read as packtrain keys: %s.", "; ".join(aliases).replace("`", ""))
    if unneeded_names := sorted(translation.unneeded_keys) + find_unneeded_fsdp_keys(raw_config.get("fsdp_config")):
        log.info("Not needed by packtrain: %s.", ", ".join(unneeded_names))
    if ignored_keys:
        log.info("Ignoring unknown keys that are false or empty: %s.", ", ".join(ignored_keys))
    enabled_keys = [
        key for key, value in translation.unneeded_keys.items() if key in WARNED_KEYS and not is_disabled(value)
    ]
    for reason in dict.fromkeys(WARNED_KEYS[key] for key in enabled_keys):
        log.warning("Ignoring %s: %s.", ", ".join(key for key in enabled_keys if WARNED_KEYS[key] == reason), reason)
    for notice in describe_inactive_keys(config):
        log.info(notice)


def update_config(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return a validated copy of `config` with `overrides` applied. No alias is translated and no notice is logged."""
    try:
        return _resolve_deepspeed_config(Config.model_validate(config.model_dump(exclude_unset=True) | dict(overrides)))
    except ValidationError as error:
        raise UserError(str(convert_validation_error(error, overrides))) from None


def remove_defaults(values: Mapping[str, Any], config_class: type[BaseConfig] = Config) -> dict[str, Any]:
    """Return the recorded config `values` without the keys that are null or have their default in `config_class`."""
    defaults = {
        key: to_jsonable_python(field.get_default(call_default_factory=True), fallback=str)
        for key, field in config_class.model_fields.items()
    }
    explicit = {key: value for key, value in values.items() if value not in (defaults.get(key), None)}
    for key in explicit.keys() & DATASET_LIST_KEYS:
        explicit[key] = [remove_defaults(dataset, DatasetConfig) for dataset in explicit[key]]
    if isinstance(explicit.get("type"), dict):
        explicit["type"] = remove_defaults(explicit["type"], FieldMapping)
    return explicit


def _resolve_deepspeed_config(config: Config) -> Config:
    """Return `config` with a `deepspeed` path replaced by the file's contents, which are checked against `config`."""
    if isinstance(config.deepspeed, str):
        config = config.model_copy(update={"deepspeed": read_deepspeed_config(config.deepspeed)})
    if config.deepspeed:
        reconcile_deepspeed_config(config)
    return config


def parse_options[S: BaseConfig](config_class: type[S], values: Mapping[str, Any]) -> S:
    """Validate a command's options `values` as `config_class`. An error names the option as a flag."""
    try:
        return config_class.model_validate(values)
    except ValidationError as error:
        raise UserError(f"--{convert_validation_error(error, values)}") from None


def _has_data_source(values: Mapping[str, Any]) -> bool:
    datasets = values.get("datasets") or [{}]
    first_dataset = datasets[0] if isinstance(datasets, list) else None
    is_missing_path = isinstance(first_dataset, Mapping) and not (
        first_dataset.get("path") or first_dataset.get("data_files")
    )
    return bool(values.get("pretraining_dataset")) or not is_missing_path


def parse_override(key: str, text: str) -> object:
    """Return the value of the override `--key text`.

    `text` is parsed as YAML, unless `key` takes a string, so that `--output_dir 007` keeps its leading zeros.
    """
    field = Config.model_fields.get(key)
    if field and field.annotation is str and text not in ("null", "True"):
        return text
    is_optional_text = field is not None and get_args(field.annotation) == (NonEmptyStr, type(None))
    if is_optional_text and text.lower() not in ("null", "~", "true", "false") and not text.startswith(("'", '"')):
        return text
    try:
        return create_yaml_parser().load(text)
    except (YAMLError, ValueError, KeyError):
        return text
