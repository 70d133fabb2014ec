"""Selects the trainable weights: a LoRA adapter with its extra modules, or a subset of the model's own weights."""

import re
import warnings
from collections.abc import Sequence
from functools import partial

import torch
from peft import LoraConfig, PeftConfig, PeftModel, PeftType, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from packtrain.config.schema.model import compile_parameter_pattern
from packtrain.config.schema.root import Config
from packtrain.errors import UserError
from packtrain.model.introspection import get_weight, has_tied_head, is_multimodal
from packtrain.model.patches.modules import FastLinear, FusedLora

# Their kernels read the weight of `out_proj` without calling the module, which would bypass an adapter.
_MAMBA_MODEL_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def freeze_unmatched_parameters(model: PreTrainedModel, patterns: Sequence[str]) -> None:
    """Freeze every weight that matches none of `patterns`, the value of `unfrozen_parameters`."""
    model.requires_grad_(False)
    for weight in _match_weights(model, patterns).values():
        weight.requires_grad_()


def _match_weights(model: PreTrainedModel, patterns: Sequence[str]) -> dict[str, nn.Parameter]:
    """Return the weights, by name, that match one of `patterns`, the value of `unfrozen_parameters`."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    matched: dict[str, nn.Parameter] = {}
    for pattern in patterns:
        # Under an adapter, axolotl matches peft's names, which have this prefix.
        unprefixed_pattern = re.sub(r"^\^?base_model\\?\.model\\?\.", "", pattern)
        compiled_pattern = compile_parameter_pattern(_normalize_module_pattern(unprefixed_pattern, model))
        names = [name for name in weights if compiled_pattern.match(name)]
        if not names:
            example_name = list(weights)[len(weights) // 2]
            raise UserError(
                f'no weight\'s name starts with "{pattern}". An example of a name is {example_name}.',
                "unfrozen_parameters",
            )
        matched |= {name: weights[name] for name in names}
    return matched


def _find_unfrozen_modules(model: PreTrainedModel, patterns: Sequence[str]) -> list[str]:
    """Return the names of the modules that own the weights matching `patterns`. peft trains only whole modules."""
    matched = _match_weights(model, patterns)
    module_names: list[str] = []
    for module_name in sorted({name.rpartition(".")[0] for name in matched}):
        for name, weight in model.get_submodule(module_name).named_parameters(module_name):
            if name not in matched:
                message = f"an adapter saves whole modules, so with {module_name} the patterns must match {name} too."
                raise UserError(message, "unfrozen_parameters")
            if type(weight) is not nn.Parameter or not weight.is_floating_point():
                hint = "Add its layer to bnb_config_kwargs.llm_int8_skip_modules."
                raise UserError(f"{name} is quantized, so it cannot be trained. {hint}", "unfrozen_parameters")
        if not any(module_name.startswith(f"{parent}.") for parent in module_names):
            module_names.append(module_name)
    return module_names


def freeze_non_text_modules(model: PreTrainedModel) -> None:
    """Freeze everything in a multimodal `model` except its text decoder and LM head."""
    if is_multimodal(model):
        model.requires_grad_(False)
        for module in (model.get_decoder(), model.get_output_embeddings()):
            module.requires_grad_()


def _normalize_module_pattern(pattern: str, model: PreTrainedModel) -> str:
    """Remove `language_model` from `pattern` if `model` is a text decoder that was loaded without its parent."""
    if is_multimodal(model):
        return pattern
    return re.sub(r"language_model\\?\.(?![*+])|\\?\.language_model", "", pattern)


def add_lora(
    model: PreTrainedModel, config: Config, new_token_ids: Sequence[int], resume_checkpoint: str | None
) -> PeftModel:
    """Wrap `model` in a LoRA adapter that also trains the embedding rows of `new_token_ids`.

    With `resume_checkpoint`, the adapter's config is read from that checkpoint, and Trainer later loads its weights.
    """
    embedding_dtype = get_weight(model.get_input_embeddings()).dtype
    try:
        adapter_path = resume_checkpoint or config.lora_model_dir
        if adapter_path:
            lora_config = PeftConfig.from_pretrained(adapter_path)
        else:
            lora_config = _build_lora_config(model, config, new_token_ids)
        if not isinstance(lora_config, LoraConfig):
            raise ValueError(f"{adapter_path} holds a {PeftType(lora_config.peft_type).value} adapter, not a LoRA.")
        lora_config.inference_mode = False
        lora_config.base_model_name_or_path = model.name_or_path
        if not (lora_config.use_dora or lora_config.lora_bias or lora_config.alora_invocation_tokens):
            # This is peft's documented extension point for custom layers.
            lora_config._register_custom_module({FastLinear: FusedLora})
        peft_model: PeftModel
        if resume_checkpoint or not adapter_path:
            peft_model = get_peft_model(model, lora_config, revision=config.revision_of_model)
        else:
            _check_trainable_tokens(model, lora_config, new_token_ids)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Found missing adapter keys")
                peft_model = PeftModel.from_pretrained(
                    model, adapter_path, config=lora_config, is_trainable=True, torch_device="cpu"
                )
    except (ValueError, RuntimeError, OSError, UserWarning, re.error) as error:
        config_key = "lora_model_dir" if config.lora_model_dir else "lora_target_modules"
        raise UserError(" ".join(str(error).split())[:300], config_key) from None

    # Trainer calls this on a resume, and peft's default device is GPU 0 on every rank.
    vars(peft_model)["load_adapter"] = partial(peft_model.load_adapter, torch_device="cpu")
    # peft leaves `modules_to_save` in 16 bits, where small updates are lost to rounding.
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    # Embeddings that are now fp32 must not change the dtype of the hidden states.
    if lora_config.modules_to_save and embedding_dtype != torch.float32:
        model.get_input_embeddings().register_forward_hook(lambda module, args, output: output.to(embedding_dtype))
    return peft_model


def _build_lora_config(model: PreTrainedModel, config: Config, new_token_ids: Sequence[int]) -> LoraConfig:
    module_names = {module: name for name, module in model.named_modules()}
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    embedding_names = [module_names[module] for module in (embedding, head) if module is not None]
    is_tied = has_tied_head(model)

    modules_to_save = list(config.lora_modules_to_save)
    _require_names(
        modules_to_save,
        list(module_names.values()),
        "lora_modules_to_save",
        f"Its embeddings and head are {', '.join(embedding_names)}.",
    )
    modules_to_save += _find_unfrozen_modules(model, config.unfrozen_parameters)
    weight_names = [name for name, _ in model.named_parameters()]
    _require_names(
        config.lora_target_parameters, weight_names, "lora_target_parameters", "An example is experts.down_proj."
    )
    frozen_embedding_names = [
        embedding_name
        for embedding_name in embedding_names
        if not any(_has_name_suffix(embedding_name, suffix) for suffix in modules_to_save)
    ]
    # A tied head that is trained separately from the embeddings would be overwritten when the adapter is merged.
    should_keep_tied = is_tied and frozen_embedding_names != embedding_names
    if should_keep_tied:
        modules_to_save += frozen_embedding_names
        frozen_embedding_names = []
    # peft applies the trainable rows of tied embeddings to the head too.
    token_module_names = frozen_embedding_names[:1] if is_tied else frozen_embedding_names
    trainable_token_indices = {name: list(new_token_ids) for name in token_module_names if new_token_ids}
    alpha = int(config.lora_alpha) if config.lora_alpha.is_integer() else config.lora_alpha
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_r,
        lora_alpha=alpha,  # type: ignore[arg-type]  # peft accepts a float too.
        lora_dropout=config.lora_dropout,
        use_dora=config.peft_use_dora,
        use_rslora=config.peft_use_rslora,
        target_modules=_resolve_target_modules(model, config),
        layers_to_transform=list(config.peft_layers_to_transform) or None,
        layers_pattern=list(config.peft_layers_pattern) or None,
        init_lora_weights=config.peft_init_lora_weights,
        target_parameters=list(config.lora_target_parameters) or None,
        modules_to_save=modules_to_save or None,
        trainable_token_indices=trainable_token_indices or None,
        ensure_weight_tying=should_keep_tied,
    )


def _resolve_target_modules(model: PreTrainedModel, config: Config) -> list[str] | str | None:
    """Return peft's `target_modules`: name suffixes, a regular expression, or None for peft's defaults."""
    head = model.get_output_embeddings()
    modules = dict(model.named_modules())
    decoder_name = next(name for name, module in modules.items() if module is model.get_decoder())
    has_non_text_modules = is_multimodal(model)
    text_modules = {
        name: module
        for name, module in modules.items()
        if name.startswith(decoder_name) or module is head or not has_non_text_modules
    }
    layer_names = [
        name for name, module in text_modules.items() if isinstance(module, nn.Linear | Conv1D) and module is not head
    ]
    linear_names = sorted({_get_target_name(name, model) for name in layer_names} - {""})
    requested_targets: Sequence[str] = config.lora_target_modules or ()
    # A vision encoder's layers have the same names, and text gives them no gradient.
    prefix_pattern = rf"({re.escape(decoder_name)}\.(.*\.)?)?" if has_non_text_modules else r"(.*\.)?"

    def build_pattern(layer_names: Sequence[str]) -> str:
        return f"{prefix_pattern}({'|'.join(map(re.escape, layer_names))})"

    if isinstance(requested_targets, str) and requested_targets != "all-linear":
        pattern = _normalize_module_pattern(requested_targets, model)
        return f"{pattern}|{build_pattern(linear_names)}" if config.lora_target_linear else pattern
    requested_targets = linear_names if requested_targets == "all-linear" else requested_targets
    _require_names(
        requested_targets,
        list(text_modules),
        "lora_target_modules",
        f"Its linear layers are {', '.join(linear_names)}.",
    )
    targets = sorted({*requested_targets, *(linear_names if config.lora_target_linear else ())})
    if has_non_text_modules and targets:
        return build_pattern(targets)
    if not (targets or config.lora_target_parameters or model.config.model_type in DEFAULT_TARGETS):
        raise UserError(
            "peft has no default targets for this model. Set lora_target_linear: true, or choose lora_target_modules "
            f"from {', '.join(linear_names)}.",
            "adapter",
        )
    return targets if targets or config.lora_target_parameters else None


def _get_target_name(name: str, model: PreTrainedModel) -> str:
    """Return the suffix by which peft targets the layer `name`, or an empty string if it cannot be adapted."""
    parts = name.split(".")
    if parts[-1] == "out_proj" and model.config.model_type in _MAMBA_MODEL_TYPES:
        return ""
    # In a mixture of experts, peft applies a bare name such as `down_proj` to the routed experts too.
    has_experts = hasattr(model.config.get_text_config(), "num_experts_per_tok")
    if has_experts and parts[-1] in ("gate_proj", "up_proj", "down_proj"):
        return ".".join(parts[-2:])
    return parts[-1]


def _require_names(suffixes: Sequence[str], names: Sequence[str], config_key: str, hint: str) -> None:
    """Raise UserError if one of `suffixes` matches none of `names`. peft ignores it as long as another matches."""
    for suffix in suffixes:
        if not any(_has_name_suffix(name, suffix) for name in names):
            raise UserError(f'the model has no layer "{suffix}". {hint}', config_key)


def _has_name_suffix(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")


def _check_trainable_tokens(model: PreTrainedModel, lora_config: LoraConfig, new_token_ids: Sequence[int]) -> None:
    """Raise ValueError if the adapter of `lora_config` does not train the embedding rows of `new_token_ids`."""
    token_indices = lora_config.trainable_token_indices or []
    trained_token_ids = set(next(iter(token_indices.values())) if isinstance(token_indices, dict) else token_indices)
    embedding_name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    trains_all_rows = any(_has_name_suffix(embedding_name, suffix) for suffix in lora_config.modules_to_save or ())
    if not trains_all_rows and set(new_token_ids) - trained_token_ids:
        raise ValueError("this adapter has no rows for the new tokens. Train a new adapter, or remove the tokens.")
