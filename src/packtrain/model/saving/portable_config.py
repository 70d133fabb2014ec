"""Rewrites a saved config.json in its base model's format, so that it loads wherever the base model does.

transformers 5 renames keys when it saves, and transformers 4 replaces keys that it does not find with defaults.
"""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import PreTrainedConfig

from packtrain.config.schema.root import Config
from packtrain.model.fingerprint import read_model_config

ConfigDict = dict[str, Any]

_NON_SCALING_KEYS = ("rope_theta", "partial_rotary_factor")
# transformers 4's names in the GPT-NeoX family.
_NEOX_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def rewrite_model_config(directory: Path, config_class: type[PreTrainedConfig], config: Config) -> None:
    """Rewrite config.json in `directory` as that of `config.base_model` with the run's changes.

    The file stays as it is unless `config_class` reads the same values from the new version.
    """
    path = directory / "config.json"
    saved_config = json.loads(path.read_bytes())
    base_config = read_model_config(config.base_model, config.revision_of_model)
    if base_config.get("model_type") != saved_config.get("model_type"):
        # Only the text decoder of a multimodal checkpoint was loaded.
        base_config = saved_config
    for keep_rope_parameters in (False, True):
        # A config class rejects values with any type of error, and the candidate is then not used.
        with suppress(Exception):
            expected = _normalize_config(config_class, saved_config)
            candidate = _apply_changes(
                base_config, _normalize_config(config_class, base_config), expected, keep_rope_parameters
            )
            if _has_expected_values(_normalize_config(config_class, candidate), expected):
                break
    else:
        return
    path.write_text(json.dumps(candidate, indent=2, sort_keys=True) + "\n")


def _normalize_config(config_class: type[PreTrainedConfig], stored_config: ConfigDict) -> ConfigDict:
    """Return every value that `config_class` reads from `stored_config`, under transformers 5's names."""
    # Only reading a file decodes the infinite values that transformers writes.
    with TemporaryDirectory() as directory:
        path = Path(directory, "config.json")
        path.write_text(json.dumps(stored_config))
        return json.loads(config_class.from_json_file(path).to_json_string(use_diff=False))


def _has_expected_values(actual: object, expected: object) -> bool:
    if isinstance(actual, dict) and isinstance(expected, dict):
        return all(key in actual and _has_expected_values(actual[key], value) for key, value in expected.items())
    return actual == expected


def _apply_changes(
    stored_config: ConfigDict, before: ConfigDict, after: ConfigDict, keep_rope_parameters: bool
) -> ConfigDict:
    """Return `stored_config`, whose normalized values are `before`, changed so that they are `after`."""
    result = {key: value for key, value in stored_config.items() if key in after or key not in before}
    for key, value in after.items():
        if isinstance(value, dict) and "model_type" in value and isinstance(stored_config.get(key), dict):
            result[key] = _apply_changes(stored_config[key], before[key], value, keep_rope_parameters)
        elif value != before.get(key) and key not in ("rope_parameters", "_name_or_path"):
            result[key] = value
    if "torch_dtype" in stored_config:
        result["torch_dtype"] = after.get("dtype")
    if after.get("rope_parameters"):
        base_keys = {} if "rope_parameters" in stored_config else _build_legacy_rope_keys(before)
        for key, value in _build_legacy_rope_keys(after).items():
            if key not in base_keys or value != base_keys[key]:
                result[key] = value
        if keep_rope_parameters or "rope_parameters" in stored_config:
            result["rope_parameters"] = after["rope_parameters"]
    return result


def _build_legacy_rope_keys(model_config: ConfigDict) -> ConfigDict:
    """Return the `rope_parameters` of `model_config` under transformers 4's names."""
    parameters = model_config.get("rope_parameters") or {}
    model_type = model_config.get("model_type", "")
    keys = {}
    # Of the families with parameters for each layer type, transformers 4 has these.
    if model_type in ("gemma3_text", "gemma3n_text"):
        keys["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    if model_type in ("gemma3_text", "gemma3n_text", "olmo3"):
        parameters = parameters["full_attention"]
    if "rope_theta" not in parameters:
        return {}
    names = _NEOX_KEYS if model_type.startswith("gpt_neox") else {}
    keys |= {names.get(key, key): parameters[key] for key in _NON_SCALING_KEYS if key in parameters}
    scaling = {key: value for key, value in parameters.items() if key not in _NON_SCALING_KEYS}
    if model_type == "phi3" and scaling["rope_type"] == "longrope":
        # transformers 4 accepts exactly these three keys.
        scaling = {"type": "longrope", "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
    return keys | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}
