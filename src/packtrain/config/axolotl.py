"""Translates a config that was written for axolotl into packtrain's keys."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from packtrain.config.axolotl_keys import (
    BEST_MODEL_CONSTRAINTS,
    NEUTRAL_VALUES,
    UNNEEDED_KEYS,
    UNSUPPORTED_KEYS,
    VALUE_CONSTRAINTS,
)
from packtrain.config.axolotl_translations import (
    ALPACA_CHAT_STYLES,
    DATASET_DEFAULTS,
    DATASET_TYPES,
    KEY_ALIASES,
    OPTIMIZER_ARGUMENTS,
    PREFERENCE_TYPES,
    SHAREGPT_TEMPLATES,
    VALUE_ALIASES,
    ConfigValues,
    KeyAlias,
    make_flag_alias,
    make_rename_alias,
    parse_optimizer_arguments,
)
from packtrain.config.schema.base import BaseConfig, InvalidKeyError, KeyPath, is_disabled
from packtrain.config.schema.data import DATASET_LIST_KEYS, DatasetConfig, FieldMapping
from packtrain.config.schema.root import Config


@dataclass
class TranslationResult:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, KeyPath] = field(default_factory=dict)
    """The path in the original config of each translated key, by its path after translation."""
    unneeded_keys: dict[str, Any] = field(default_factory=dict)
    """The keys that were removed because they have no effect, with their values."""
    errors: list[InvalidKeyError] = field(default_factory=list)
    """An error for each key that was removed because it is invalid or unsupported."""


def translate_config(raw_config: ConfigValues) -> TranslationResult:
    """Translate the aliases in `raw_config`, and remove its unneeded and unsupported keys."""
    result = TranslationResult()
    values = _filter_keys(raw_config, Config, "", (), result, _get_inapplicable_keys(raw_config))
    _parse_disabling_strings(values)
    for key in _get_unread_aliases(values):
        result.unneeded_keys[key] = values.pop(key)
    if "push_to_hub" in values and is_disabled(values["push_to_hub"]):
        values.pop("hub_model_id", None)
    elif "push_to_hub" in values:
        result.unneeded_keys["push_to_hub"] = values["push_to_hub"]
    translations = {key: KEY_ALIASES[key] for key in values if key in KEY_ALIASES} | _choose_value_translations(values)
    for key, translation in translations.items():
        _apply_translation(translation, values.pop(key), values, (key,), (), result)
    _normalize_values(values, Config)
    _translate_optimizer_arguments(values, result)
    _remove_empty_rope_scaling(values)
    if isinstance(bnb_kwargs := values.get("bnb_config_kwargs"), dict):
        values["bnb_config_kwargs"] = _filter_keys(
            bnb_kwargs, BaseConfig, "bnb_config_kwargs.", ("bnb_config_kwargs",), result
        )
    if values.get("device_map") == "auto" and any(values.get(key) for key in ("deepspeed", "fsdp", "fsdp_config")):
        result.unneeded_keys["device_map"] = values.pop("device_map")
    if values.get("optimizer") == "paged_adamw_32bit" and (values.get("fsdp") or values.get("fsdp_config")):
        # bitsandbytes cannot update FSDP's shards. torch's AdamW computes the same update, with fp32 state too.
        values["optimizer"] = "adamw_torch_fused"

    defaults = {key: values.pop(key) for key in DATASET_DEFAULTS if key in values}
    for key in DATASET_LIST_KEYS:
        if isinstance(datasets := values.get(key), list):
            values[key] = [
                _translate_dataset(dataset, (key, index), defaults, values, result)
                if isinstance(dataset, dict)
                else dataset
                for index, dataset in enumerate(datasets)
            ]
    result.values = values
    return result


def apply_overrides(values: ConfigValues, overrides: ConfigValues) -> dict[str, Any]:
    """Return `values` with `overrides` applied. A non-null override also replaces the aliases of its key."""
    overridden = {
        target for key, value in overrides.items() if value is not None for target in _get_target_keys(key, value)
    }
    retained = {key: value for key, value in values.items() if not _get_target_keys(key, value) <= overridden}
    return {**retained, **overrides}


def _get_target_keys(key: str, value: object) -> set[str]:
    """Return the top-level keys whose entire values the alias `key` sets, or `{key}` if there are none."""
    translated: ConfigValues = {}
    if key in KEY_ALIASES:
        with suppress(ValueError):
            translated = KEY_ALIASES[key].translate_value(value)
    return {name for name, target_value in translated.items() if not isinstance(target_value, dict)} or {key}


def _parse_disabling_strings(values: dict[str, Any]) -> None:
    """For optional keys that take no boolean, read `no` and `off` as false, as YAML 1.1 does, and `None` as null."""
    for key, value in list(values.items()):
        if isinstance(value, str) and is_disabled(value) and Config.is_unset_by_false(key):
            values[key] = None if value.lower() == "none" else False


def _get_unread_aliases(values: ConfigValues) -> list[str]:
    """Return the KEY_ALIASES that axolotl ignores in this config, and whose translation would change the run."""
    is_unread = {"cpo_alpha": values.get("rl") != "simpo", "data_seed": "seed" in values}
    return [key for key in is_unread if key in values and is_unread[key]]


def _remove_empty_rope_scaling(values: dict[str, Any]) -> None:
    """Remove a `rope_scaling` mapping whose values are all null, as in axolotl's config template."""
    overrides = values.get("overrides_of_model_config")
    if isinstance(overrides, dict) and isinstance(rope := overrides.get("rope_scaling"), dict) and is_disabled(rope):
        values["overrides_of_model_config"] = {key: value for key, value in overrides.items() if key != "rope_scaling"}


def _get_inapplicable_keys(raw_config: ConfigValues) -> set[str]:
    """Return the keys of VALUE_CONSTRAINTS and UNSUPPORTED_KEYS that cannot affect this config at any value."""
    keys = set()
    if raw_config.get("base_model_config") == raw_config.get("base_model"):
        keys.add("base_model_config")
    if not raw_config.get("hub_model_id"):
        keys.add("hub_revision")
    if not raw_config.get("loraplus_lr_ratio"):
        keys.add("loraplus_lr_embedding")
    selects_best_model = raw_config.get("load_best_model_at_end") or raw_config.get("early_stopping_patience")
    if not selects_best_model and raw_config.get("save_strategy") != "best":
        keys.update(BEST_MODEL_CONSTRAINTS)
    return keys


def _filter_keys(
    mapping: ConfigValues,
    config_class: type[BaseConfig],
    prefix: str,
    path: KeyPath,
    result: TranslationResult,
    inapplicable_keys: set[str] | None = None,
) -> dict[str, Any]:
    """Return `mapping` without its unset, unneeded and unsupported keys, and record the last two kinds in `result`.

    `path` is the location of `mapping` in the config, and `prefix` is the prefix that its keys have in the key tables,
    such as `datasets[].`. The fields of `config_class` are always kept, and `inapplicable_keys` are never errors.
    """
    filtered = {}
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if value is None or (isinstance(value, str) and not value):
            continue
        if key in config_class.model_fields or (name not in UNSUPPORTED_KEYS and name not in UNNEEDED_KEYS):
            filtered[key] = value
        elif name not in (inapplicable_keys or ()) and (reason := _get_unsupported_reason(name, value)):
            message = f"{key} is not supported: {reason}. Ignoring it would change the training result."
            result.errors.append(InvalidKeyError((*path, key), message))
        elif name in UNNEEDED_KEYS:
            result.unneeded_keys[key] = value
    return filtered


def _get_unsupported_reason(name: str, value: object) -> str | None:
    """Return why the key `name` cannot have `value`, or None if it can be ignored."""
    if is_disabled(value) or value == NEUTRAL_VALUES.get(name):
        return None
    if name in VALUE_CONSTRAINTS and not VALUE_CONSTRAINTS[name].predicate(value):
        return VALUE_CONSTRAINTS[name].reason
    return UNSUPPORTED_KEYS.get(name)


def _choose_value_translations(values: ConfigValues) -> dict[str, KeyAlias]:
    """Return translations for the packtrain keys in `values` whose value has a form that only axolotl accepts."""
    translations = {}
    if isinstance(steps := values.get("warmup_steps"), float) and 0 < steps < 1:
        translations["warmup_steps"] = make_rename_alias("warmup_ratio")
    for key in ("lora_modules_to_save", "lora_target_parameters", "peft_layers_pattern", "unfrozen_parameters"):
        if isinstance(name := values.get(key), str):
            translations[key] = make_flag_alias("", {key: [name]})
    if isinstance(values.get("tokens"), dict):
        translations["tokens"] = make_rename_alias("special_tokens")
    if isinstance(values.get("optim_args"), str):
        translations["optim_args"] = KeyAlias("", lambda text: {"optim_args": parse_optimizer_arguments(text)})
    if "rope_scaling" in values and is_disabled(values["rope_scaling"]):
        translations["rope_scaling"] = make_flag_alias("", {})
    return translations


def _apply_translation(
    translation: KeyAlias,
    value: object,
    values: dict[str, Any],
    origin: KeyPath,
    parent: KeyPath,
    result: TranslationResult,
) -> None:
    """Merge the translation of `value`, from the key at `origin`, into `values`, which is the mapping at `parent`."""
    try:
        keys = translation.translate_value(value)
    except ValueError as error:
        if not is_disabled(value):
            result.errors.append(InvalidKeyError(origin, f"{origin[-1]} {error}."))
        return
    for key, translated in keys.items():
        current = _get_equivalent_value(key, values.get(key, translated))
        if isinstance(current, dict) and isinstance(translated, dict):
            current = {name: entry for name, entry in current.items() if entry is not None or name not in translated}
            # Merge in both orders. The two results are equal unless an entry has conflicting values.
            current, translated = translated | current, current | translated
        if current not in (_get_equivalent_value(key, translated), *translation.overridden_values):
            result.errors.append(InvalidKeyError(origin, f"{origin[-1]} and {key} have conflicting values. Keep one."))
            continue
        if key not in values or current != translated:
            result.origins[(*parent, key)] = origin
        values[key] = translated


def _get_equivalent_value(key: str, value: object) -> object:
    """Return the equivalent of `value` in VALUE_ALIASES, or `value` itself. Types must match, because `False == 0`."""
    for aliases, equivalent in VALUE_ALIASES.get(key, ()):
        if any(type(value) is type(alias) and value == alias for alias in aliases):
            return equivalent
    return value


def _normalize_values(values: dict[str, Any], config_class: type[BaseConfig]) -> None:
    """Apply VALUE_ALIASES in place, and unset each key that is false, takes no boolean and is disabled by default."""
    for key in list(values):
        values[key] = _get_equivalent_value(key, values[key])
        if values[key] is None or (values[key] is False and config_class.is_unset_by_false(key)):
            del values[key]


def _translate_optimizer_arguments(values: dict[str, Any], result: TranslationResult) -> None:
    """Move the entries of `optim_args` that have a top-level key, such as `lr`, to that key."""
    if not isinstance(values.get("optim_args"), dict):
        return
    arguments = _filter_keys(values.pop("optim_args"), BaseConfig, "optim_args.", ("optim_args",), result)
    optimizer = str(values.get("optimizer", Config.model_fields["optimizer"].default))
    for name, (translation, families) in OPTIMIZER_ARGUMENTS.items():
        if name in arguments and any(family in optimizer for family in families):
            _apply_translation(translation, arguments.pop(name), values, ("optim_args", name), (), result)
    if arguments:
        values["optim_args"] = arguments


def _translate_dataset(
    raw_dataset: ConfigValues, path: KeyPath, defaults: ConfigValues, config: ConfigValues, result: TranslationResult
) -> ConfigValues:
    """Translate the dataset at `path`. `config` holds the top-level keys, and `defaults` those of DATASET_DEFAULTS."""
    dataset = _filter_keys(raw_dataset, DatasetConfig, "datasets[].", path, result)
    for key in [key for key in defaults if key not in dataset]:
        dataset[key] = defaults[key]
        result.origins[(*path, key)] = (key,)
    ignores_weight = path[0] != "datasets" or config.get("streaming")
    if ignores_weight and dataset.pop("shards", 1) not in (0, 1):
        message = "shards applies only to training data that is not streamed. Use a slice, as in split: train[:10%]."
        result.errors.append(InvalidKeyError((*path, "shards"), message))
    for key in [key for key in dataset if f"datasets[].{key}" in KEY_ALIASES]:
        _apply_translation(KEY_ALIASES[f"datasets[].{key}"], dataset.pop(key), dataset, (*path, key), path, result)
    _normalize_values(dataset, DatasetConfig)

    if isinstance(type_name := dataset.get("type"), str):
        family = type_name.partition(".")[0]
        if config.get("rl") and family in PREFERENCE_TYPES:
            dataset |= PREFERENCE_TYPES[family]
        elif type_name == "alpaca_chat" and (style := raw_dataset.get("conversation")):
            dataset["type"] = ALPACA_CHAT_STYLES.get(str(style), "alpaca:chat")
            result.unneeded_keys.pop("conversation", None)
            if str(style) not in ALPACA_CHAT_STYLES:
                message = f"conversation should be {' or '.join(ALPACA_CHAT_STYLES)} with type: alpaca_chat."
                hint = "For a chat template, set chat_template and type: {as_chat: true}."
                result.errors.append(InvalidKeyError((*path, "conversation"), f"{message} {hint}"))
        elif type_name in DATASET_TYPES:
            del dataset["type"]
            dataset = {**DATASET_TYPES[type_name], **dataset}
        elif type_name in ("sharegpt", "sharegpt:chat"):
            dataset |= _translate_sharegpt(raw_dataset, config)
            result.unneeded_keys = {
                key: value
                for key, value in result.unneeded_keys.items()
                if key not in ("conversation", "field_human", "field_model")
            }
    reads_prompt_field = config.get("rl") and dataset.get("type") in (None, "chat_template", "prompt_completion")
    if reads_prompt_field and dataset.get("field_prompt", "prompt") != "prompt":
        prompt_field = dataset.pop("field_prompt")
        _apply_translation(
            make_rename_alias("field_messages"), prompt_field, dataset, (*path, "field_prompt"), path, result
        )
    _remove_misplaced_keys(dataset, path, config, result)
    if "data_files" in dataset:
        # If `path` is the name of a file format, as in `load_dataset("json")`, `data_files` holds complete paths.
        dataset.setdefault("path", dataset.get("ds_type", "json"))
    return dataset


def _remove_misplaced_keys(
    dataset: dict[str, Any], path: KeyPath, config: ConfigValues, result: TranslationResult
) -> None:
    """Remove the keys of `dataset` that belong at the top level or in a field mapping.

    Such a key is an error, unless its value equals the one that is in effect anyway.
    """
    for key in [key for key in dataset if key not in DatasetConfig.model_fields]:
        if key in ("sample_packing", "sequence_len", "train_on_inputs"):
            effective_value = config.get(key, False)
            location = "at the top level, where it applies to every dataset"
        elif key in FieldMapping.model_fields and key.startswith("field_"):
            effective_value = key.removeprefix("field_")
            location = "in a field mapping under type"
        else:
            continue
        if (value := dataset.pop(key)) == effective_value:
            result.unneeded_keys[key] = value
        else:
            result.errors.append(InvalidKeyError((*path, key), f"{key} belongs {location}."))


def _translate_sharegpt(dataset: ConfigValues, config: ConfigValues) -> ConfigValues:
    """Return the keys that turn the ShareGPT `dataset` into `type: chat_template`.

    The result is empty if neither `conversation` nor `chat_template` names a supported template.
    """
    keys: dict[str, Any] = {"type": "chat_template"}
    if conversation := dataset.get("conversation"):
        if str(conversation) not in SHAREGPT_TEMPLATES:
            return {}
        keys["chat_template"] = SHAREGPT_TEMPLATES[conversation]
    elif not (dataset.get("chat_template") or config.get("chat_template")):
        return {}
    renamed_roles = {"user": dataset.get("field_human"), "assistant": dataset.get("field_model")}
    roles = {role: [name] for role, name in renamed_roles.items() if name}
    if isinstance(raw_roles := dataset.get("roles") or {}, dict):
        # ShareGPT's `roles` lists the untrained roles under `input` and the trained ones under `output`.
        standard_names = {"input": "user", "output": "assistant"}
        for role, names in raw_roles.items():
            if role in standard_names and isinstance(names, list):
                roles[standard_names[role]] = [name for name in names if name not in ("system", "tool")]
            else:
                roles[role] = names
        keys["roles"] = roles or None
    return keys
