"""Generates the starter config of `packtrain init` for a model and a dataset."""

import json
import os
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from tempfile import TemporaryDirectory
from typing import Any

from packtrain.config.loading import load_config, parse_options, update_config
from packtrain.config.schema.data import DatasetConfig, FieldMapping
from packtrain.config.schema.root import Config
from packtrain.data.chat.errors import UnsupportedTemplateError
from packtrain.data.detection.starter_format import StarterKeys, choose_format_keys
from packtrain.data.lengths import read_context_length
from packtrain.data.prepare import prepare_data
from packtrain.data.prepared import PreparedData
from packtrain.data.readers.text import infer_sample_by
from packtrain.data.sources.files import get_reader_suffix
from packtrain.data.sources.partitioning import build_read_options, find_partitions, locate_files
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError

_RAW_TEXT_LENGTH = 2048
# A step has up to _STEP_TOKENS tokens, and fewer if an epoch would otherwise have under _MIN_STEPS steps.
_STEP_TOKENS = 16384
_MIN_STEPS = 25
_FALLBACK_TEMPLATE = "chatml"
_ALL_KEYS = sorted({*Config.model_fields, *DatasetConfig.model_fields, *FieldMapping.model_fields})
# A default is left out if the user sets any of these keys.
_CONFLICTING_KEYS = {
    "val_set_size": ("test_datasets",),
    "lora_target_linear": ("lora_target_modules",),
    "gradient_accumulation_steps": ("batch_size",),
    "batch_size": ("gradient_accumulation_steps", "micro_batch_size"),
    "num_epochs": ("max_steps", "max_tokens"),
}


def build_starter_config(
    model_keys: Mapping[str, Any], path: str, output_dir: str, overrides: Mapping[str, Any]
) -> str:
    """Return the YAML of a config, after verifying that it prepares all the data at `path`.

    `model_keys` has the keys that name the model and any adapter to continue. `overrides` has keys of the config, of
    its dataset or of a field mapping.
    """
    keys = _partition_overrides(overrides, path)
    base_keys = {**model_keys, **_get_adapter_keys(model_keys, keys.config)}
    # Overrides such as eval_steps are valid only with evaluation data, whose size is not known yet.
    provisional_keys = _omit_conflicts({"val_set_size": 1}, keys.config) | {"datasets": [_build_dataset(keys)]}
    config = load_config(base_keys | provisional_keys, keys.config)
    generated_keys = base_keys.keys() | provisional_keys.keys()
    explicit_keys = (config.model_fields_set - generated_keys) | keys.config.keys()
    tokenizer = ModelTokenizer(config)
    dataset = config.datasets[0]
    options = build_read_options(config, dataset, dataset.split or "train")
    files = locate_files(dataset, options)
    partitions = find_partitions(dataset, files, dataset.split or "train", options, None)
    has_configured_template = bool(config.chat_template or config.chat_template_jinja)
    has_template = has_configured_template or bool(tokenizer.hf_tokenizer.chat_template)
    keys = choose_format_keys(partitions, keys, has_template)
    if not dataset.sample_by and {get_reader_suffix(file, dataset) for file in files} == {".txt"}:
        sample_by = infer_sample_by(partitions)
        if sample_by != "line":
            keys.dataset["sample_by"] = sample_by

    defaults: dict[str, Any] = {}
    comments = {"adapter": "qlora takes less memory; with no adapter, every weight trains"}
    context_length = read_context_length(config, tokenizer)
    if keys.dataset.get("type") in ("completion", "pretrain"):
        defaults["sequence_len"] = min(_RAW_TEXT_LENGTH, context_length)
    config = update_config(config, {"datasets": [_build_dataset(keys)], "rl": config.rl or keys.config.get("rl")})
    if "val_set_size" not in explicit_keys:
        config = config.model_copy(update={"val_set_size": 0})
    try:
        prepared = _prepare_in_temporary_cache(config, _omit_conflicts(defaults, explicit_keys))
    except UnsupportedTemplateError:
        if has_configured_template:
            raise
        defaults["chat_template"] = _FALLBACK_TEMPLATE
        comments["chat_template"] = "the model has no template of its own that can render these rows"
        prepared = _prepare_in_temporary_cache(config, _omit_conflicts(defaults, explicit_keys))

    training_keys = _choose_training_keys(prepared, config.rl, output_dir)
    if prepared.sequence_len == context_length:
        # The trial run truncated examples that exceed the context. An explicit sequence_len would drop them.
        del training_keys["sequence_len"]
    defaults = _omit_conflicts(defaults | training_keys, explicit_keys)
    # This call only validates the final keys.
    update_config(config, defaults)
    values = {**model_keys, "datasets": [_build_dataset(keys)]} | base_keys | defaults | keys.config
    return "".join(_format_entry(key, value, comments.get(key)) for key, value in values.items())


def _partition_overrides(overrides: Mapping[str, Any], path: str) -> StarterKeys:
    """Assign each key to the outermost level that has it, and validate those of the dataset and its mapping."""
    keys = StarterKeys({}, {"path": path}, {})
    for key, value in overrides.items():
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        closest_key = key if key in _ALL_KEYS else next(iter(get_close_matches(key, _ALL_KEYS, 1, 0.8)), None)
        if key in ("path", "data", "datasets", "pretraining_dataset", "base_model"):
            raise UserError("init takes the model and the data as its two arguments.", f"--{key}")
        if key == "type" and isinstance(value, Mapping):
            keys.mapping.update(value)
        elif closest_key is None or closest_key in Config.model_fields:
            # The config's loader translates aliases and rejects unknown keys.
            keys.config[key] = value
        elif closest_key != key:
            raise UserError(f'unknown key "{key}". Did you mean "{closest_key}"?', f"--{key}")
        elif value is not None:
            section = keys.dataset if key in DatasetConfig.model_fields else keys.mapping
            section[key] = value
    parse_options(DatasetConfig, keys.dataset)
    parse_options(FieldMapping, keys.mapping)
    if keys.mapping and (conflicting_keys := keys.dataset.keys() & {"type", "field", "text_column", "field_messages"}):
        raise UserError(
            f"this flag selects a field mapping, which conflicts with --{min(conflicting_keys)}.",
            f"--{next(iter(keys.mapping))}",
        )
    return keys


def _build_dataset(keys: StarterKeys) -> dict[str, Any]:
    return {"path": keys.dataset["path"]} | keys.dataset | ({"type": keys.mapping} if keys.mapping else {})


def _prepare_in_temporary_cache(config: Config, keys: Mapping[str, Any]) -> PreparedData:
    with TemporaryDirectory() as cache_directory:
        return prepare_data(config.model_copy(update={**keys, "dataset_prepared_path": cache_directory}))


def _get_adapter_keys(model_keys: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a new adapter, unless `model_keys` has one or `overrides` ask for a full fine-tune."""
    if "adapter" in model_keys or not overrides.get("adapter", True):
        return {}
    adapter = "qlora" if overrides.get("load_in_4bit") else "lora"
    return _omit_conflicts({"adapter": adapter, "lora_r": 16, "lora_alpha": 32, "lora_target_linear": True}, overrides)


def _choose_training_keys(prepared: PreparedData, objective: str | None, output_dir: str) -> dict[str, Any]:
    """Return the validation size, batch size and schedule that suit the size of `prepared`."""
    example_count = len(prepared.train)
    sequence_len = prepared.sequence_len
    keys: dict[str, Any] = {}
    if example_count >= 40:
        keys["val_set_size"] = min(max(example_count // 20, 4), 200)
    keys |= {"output_dir": output_dir, "sequence_len": sequence_len}
    if objective:
        return keys | {"batch_size": 8, "num_epochs": 1, "learning_rate": 5e-5}
    row_count = int(prepared.train.sizes.sum()) // sequence_len
    rows_per_step = max(min(row_count // _MIN_STEPS, _STEP_TOKENS // sequence_len), 1)
    keys |= {"sample_packing": True, "gradient_accumulation_steps": rows_per_step}
    return keys | {"num_epochs": 2, "learning_rate": 2e-4}


def _omit_conflicts(defaults: Mapping[str, Any], explicit_keys: Collection[str]) -> dict[str, Any]:
    """Return the `defaults` that are neither in `explicit_keys` nor in conflict with one of them."""
    return {
        key: value
        for key, value in defaults.items()
        if not any(conflicting_key in explicit_keys for conflicting_key in (key, *_CONFLICTING_KEYS.get(key, ())))
    }


def _format_entry(key: str, value: object, comment: str | None = None, indent: str = "") -> str:
    """Return one key as YAML. Values are written as JSON, which is valid YAML."""
    if key == "datasets" and isinstance(value, list):
        entries = "".join(_format_entry(name, item, indent="    ") for name, item in value[0].items())
        return f"datasets:\n  - {entries.lstrip()}"
    if key == "type" and isinstance(value, dict):
        entries = "".join(_format_entry(name, item, indent=indent + "  ") for name, item in value.items())
        return f"{indent}type:\n{entries}"
    text = json.dumps(value, ensure_ascii=False, default=str)
    if key in ("type", "adapter", "rl") and isinstance(value, str):
        text = value
    return f"{indent}{key}: {text}" + (f"  # {comment}\n" if comment else "\n")
