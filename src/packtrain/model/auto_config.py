"""Resolves the config and the model class with which a checkpoint is loaded."""

import copy
from contextlib import suppress
from typing import Any, cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.configuration_auto import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from packtrain.config.schema.root import Config
from packtrain.errors import UserError


def resolve_model(
    model_name: str, config: Config, apply_overrides: bool
) -> tuple[PreTrainedConfig, type[PreTrainedModel]]:
    """Return the config and the model class of the checkpoint `model_name`.

    Remote code runs only if `config.trust_remote_code` is set and transformers has no implementation of the model.
    `apply_overrides` applies `config.overrides_of_model_config`, which a run's own checkpoints already include.
    """
    revision = config.revision_of_model
    try:
        model_config = AutoConfig.from_pretrained(model_name, trust_remote_code=False, revision=revision)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        if not config.trust_remote_code:
            raise UserError(
                f"{model_name} requires remote code. To run that code, set trust_remote_code: true.", "base_model"
            ) from None
        model_config = AutoConfig.from_pretrained(model_name, trust_remote_code=True, revision=revision)
    _apply_overrides(model_config, config.overrides_of_model_config if apply_overrides else {})

    text_config = model_config.get_text_config()
    if type(model_config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        model_class = cast(type[PreTrainedModel], MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)])
    elif config.trust_remote_code and (
        class_reference := getattr(model_config, "auto_map", {}).get("AutoModelForCausalLM")
    ):
        remote_class = get_class_from_dynamic_module(class_reference, model_name, revision=revision)
        model_class = cast(type[PreTrainedModel], remote_class)
        # This makes `save_pretrained` copy the remote code.
        model_class.register_for_auto_class("AutoModelForCausalLM")
    elif type(model_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not model_config.is_encoder_decoder:
        model_class = cast(type[PreTrainedModel], MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(model_config)])
    else:
        raise UserError(
            f"{model_name} is a {model_config.model_type} model, not a causal language model.", "base_model"
        )

    if text_config is not model_config and model_class.config_class is type(text_config):
        # The class is the checkpoint's text decoder alone.
        if quantization_config := getattr(model_config, "quantization_config", None):
            text_config.quantization_config = quantization_config
        model_config = text_config
    return model_config, model_class


def build_shallow_config(model_class: type[PreTrainedModel], model_config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of `model_config` with the fewest leading layers that include every module class and layer type."""

    def collect_layer_types(model_config: PreTrainedConfig) -> set[type | str]:
        with torch.device("meta"):
            modules = model_class(copy.deepcopy(model_config)).modules()
        return {*map(type, modules), *(getattr(model_config.get_text_config(), "layer_types", None) or ())}

    full_layer_count = model_config.get_text_config().num_hidden_layers
    required_types = collect_layer_types(model_config)
    for layer_count in range(2, full_layer_count):
        candidate = copy.deepcopy(model_config)
        text_config = candidate.get_text_config()
        per_layer_values = {
            key: value[:layer_count]
            for key, value in vars(text_config).items()
            if isinstance(value, list) and len(value) == full_layer_count
        }
        with suppress(AttributeError, ValueError, IndexError):
            text_config.update({**per_layer_values, "num_hidden_layers": layer_count})
            if collect_layer_types(candidate) == required_types:
                return candidate
    return model_config


def _merge_rope_parameters(current: dict[str, Any], overrides: object) -> dict[str, Any]:
    """Return the `rope_parameters` in `current`, updated with `overrides`.

    Some models have parameters for each layer type and ignore top-level keys, so such keys are rejected for them.
    """
    layer_types = [layer_type for layer_type, parameters in current.items() if isinstance(parameters, dict)]
    if not current or not isinstance(overrides, dict):
        raise UserError("rope_parameters must be a mapping, and the model must use rotary embeddings.", "model_config")
    if layer_types:
        if set(overrides) - set(layer_types):
            raise UserError(f"set this model's rope_parameters under {' or '.join(layer_types)}.", "model_config")
        return current | {
            layer_type: _merge_rope_parameters(current[layer_type], parameters)
            for layer_type, parameters in overrides.items()
        }
    merged = current | overrides
    if "type" in overrides:
        merged["rope_type"] = overrides["type"]
    if merged.get("rope_type") not in (rope_types := ["default", *ROPE_INIT_FUNCTIONS]):
        raise UserError(f"rope_type must be one of {', '.join(rope_types)}.", "model_config")
    return merged


def _apply_overrides(model_config: PreTrainedConfig, overrides: dict[str, Any]) -> None:
    """Set `overrides` on `model_config` or its text config. A mapping is merged into the existing mapping."""
    for key, value in overrides.items():
        if key in ("rope_theta", "rope_scaling", "rope_parameters"):
            text_config = model_config.get_text_config()
            current_value = getattr(text_config, "rope_parameters", None) or {}
            text_config.rope_parameters = _merge_rope_parameters(
                current_value, {key: value} if key == "rope_theta" else value
            )
            continue
        target_config = model_config if hasattr(model_config, key) else model_config.get_text_config()
        if not hasattr(target_config, key):
            raise UserError(f'a {model_config.model_type} config has no "{key}".', "model_config")
        current_value = getattr(target_config, key)
        if isinstance(value, dict) and hasattr(current_value, "model_type"):
            _apply_overrides(current_value, value)
            continue
        if isinstance(value, dict) and isinstance(current_value, dict):
            value = current_value | value
        try:
            setattr(target_config, key, value)
        except Exception as error:
            # Configs validate their fields, and raise the exception types of huggingface_hub.
            raise UserError(" ".join(str(error).split())[:200], "model_config") from None
