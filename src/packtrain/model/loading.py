"""Loads the model that a run trains, with the optimizations that pass the probe."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from accelerate import init_empty_weights
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, set_seed
from transformers.initialization import meta_device_safe_creation_ops
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

from packtrain.config.normalize import RunSpec
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError, get_first_line
from packtrain.model.auto_config import build_shallow_config, resolve_model
from packtrain.model.embeddings import resize_vocabulary
from packtrain.model.introspection import get_unsharded_shape, get_weight
from packtrain.model.lora import add_lora, freeze_non_text_modules, freeze_unmatched_parameters
from packtrain.model.packed.causal_lm import ForwardConfig, PackedBatch, PackedCausalLM, build_packed_model_class
from packtrain.model.packed.moe import check_router_aux_loss
from packtrain.model.packed.optimizations import OptimizationStatus, describe_optimizations, select_optimizations
from packtrain.model.packed.sequence_hooks import SequenceLengthHooks, get_rope_scaling_threshold
from packtrain.model.patches.base import PatchSet
from packtrain.model.patches.registry import apply_base_patches, apply_fused_patches
from packtrain.model.quantization import (
    build_quantization_kwargs,
    estimate_quantized_element_bytes,
    find_quantized_weights,
)
from packtrain.packing.trie import build_pack
from packtrain.runtime.device import DTYPES, disable_bitsandbytes_downloads
from packtrain.utils.environment import restore_on_exit
from packtrain.utils.hub import translate_download_errors

# The config that passed the probe, and the reason for each optimization that it disables.
ProbeResult = tuple[ForwardConfig, dict[str, str]]


@dataclass(frozen=True)
class LoadedModel:
    model: PackedCausalLM | PeftModel
    """`model(pack=...)` returns the log-probabilities of a pack's targets."""
    base_model: PackedCausalLM
    """The transformers model. It is `model` itself if there is no adapter."""
    optimizations: dict[str, OptimizationStatus]


class DataRequirements(Protocol):
    """The properties of the data that a model must support."""

    @property
    def tokenizer(self) -> ModelTokenizer: ...
    @property
    def max_branch_length(self) -> int: ...
    @property
    def max_token_id(self) -> int: ...
    @property
    def chat_template(self) -> str | None: ...


def create_autocast_context(spec: RunSpec) -> AbstractContextManager[object]:
    """Return the run's autocast context, for forward passes outside Trainer."""
    return torch.autocast(spec.topology.device_type, DTYPES[spec.precision], enabled=spec.precision != "fp32")


@contextmanager
def translate_load_errors(model_name: str) -> Iterator[None]:
    """Convert errors from loading `model_name` to UserError. Progress bars are shown only on the terminal of rank 0."""
    disable_bitsandbytes_downloads()
    if is_progress_bar_enabled() and (not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0"):
        restore_on_exit(enable_progress_bar)
        disable_progress_bar()
    with translate_download_errors(model_name, "base_model"):
        try:
            yield
        except (OSError, ValueError, ImportError, KeyError) as error:
            raise UserError(f"cannot load {model_name}: {get_first_line(error)}", "base_model") from None


def probe_first_layers(spec: RunSpec, data: DataRequirements, resume_checkpoint: str | None) -> ProbeResult:
    """Run the probe on a copy of the first layers of a model that does not fit on one device."""
    base_model = _load_weights(spec, resume_checkpoint, first_layers_only=True)
    _, patches = _prepare_model(base_model, spec, data, resume_checkpoint, first_layers_only=True)
    _register_sequence_hooks(base_model, spec, data)
    return _run_probe(base_model, patches, spec, data.max_branch_length)


def load_model(
    spec: RunSpec, data: DataRequirements, resume_checkpoint: str | None, probe_result: ProbeResult | None = None
) -> LoadedModel:
    """Load, patch and probe the model of `spec`, from `resume_checkpoint` if the run resumes.

    `probe_result`, the result of `probe_first_layers`, replaces the probe of the full model.
    """
    base_model = _load_weights(spec, resume_checkpoint)
    peft_model, patches = _prepare_model(base_model, spec, data, resume_checkpoint)
    _register_sequence_hooks(base_model, spec, data)
    forward_config, reasons = probe_result or _run_probe(base_model, patches, spec, data.max_branch_length)
    if "fast_modules" in reasons:
        patches.revert()
    base_model.set_forward_config(forward_config)
    return LoadedModel(peft_model or base_model, base_model, describe_optimizations(base_model, spec, reasons))


def has_unused_parameters(spec: RunSpec, loaded_model: LoadedModel) -> bool:
    """Return whether a trainable parameter can get no gradient, as in a vision encoder, an indexer or an expert.

    The check uses the one-token filler pack, which reaches the fewest parameters.
    """
    filler_batch = PackedBatch.from_pack(build_pack([], loaded_model.base_model.forward_config.layout), spec.device)
    trainable_parameters = [parameter for parameter in loaded_model.model.parameters() if parameter.requires_grad]
    with create_autocast_context(spec):
        loss = loaded_model.model(pack=filler_batch).sum()
    return not loss.requires_grad or any(
        gradient is None for gradient in torch.autograd.grad(loss, trainable_parameters, allow_unused=True)
    )


def build_meta_model(
    spec: RunSpec, data: DataRequirements
) -> tuple[PreTrainedModel | PeftModel, PreTrainedModel, Collection[Tensor], float]:
    """Build the run's model on the meta device, without loading weights.

    Return the model, the transformers model inside it, the weights that loading would quantize, and the bytes per
    element of those weights after quantization.
    """
    config = spec.config
    # An earlier run in this process may have left ZeRO-3 initialization enabled.
    unset_hf_deepspeed_config()
    with translate_load_errors(config.base_model):
        model_config, model_class = resolve_model(config.base_model, config, apply_overrides=True)
    # This call raises UserError for unsupported combinations of settings.
    build_quantization_kwargs(spec, model_config, DTYPES[spec.precision])
    with torch.device("meta"), meta_device_safe_creation_ops():
        base_model = _cast_parameters(model_class(model_config), DTYPES[spec.weight_precision])
        base_model.tie_weights()
        element_bytes = estimate_quantized_element_bytes(spec, model_config)
        weights_to_quantize = find_quantized_weights(base_model, spec) if element_bytes else {}
        peft_model, _ = _prepare_model(base_model, spec, data, config.lora_model_dir)
    return peft_model or base_model, base_model, weights_to_quantize, element_bytes


def _prepare_model(
    base_model: PreTrainedModel,
    spec: RunSpec,
    data: DataRequirements,
    resume_checkpoint: str | None,
    first_layers_only: bool = False,
) -> tuple[PeftModel | None, PatchSet]:
    """Resize, patch and freeze `base_model`. Return its adapter's wrapper, if any, and the revertible patches."""
    config = spec.config
    set_seed(config.seed)
    new_token_ids = resize_vocabulary(base_model, spec, data.tokenizer, data.chat_template)
    _check_data(base_model, data.max_branch_length, data.max_token_id)
    check_router_aux_loss(base_model, is_supervised=not config.rl)
    if config.rl:
        _disable_dropout(base_model)
    apply_base_patches(base_model)
    set_seed(config.seed)
    peft_model = None
    # The config may name layers that only the full model has.
    with suppress(UserError) if first_layers_only else nullcontext():
        if config.adapter:
            peft_model = add_lora(base_model, config, new_token_ids, resume_checkpoint)
        elif config.unfrozen_parameters:
            freeze_unmatched_parameters(base_model, config.unfrozen_parameters)
        elif spec.strategy == "fsdp":
            # Text gives a vision encoder no gradient, and FSDP would keep fp32 copies and optimizer state for it.
            freeze_non_text_modules(base_model)
    if spec.has_sharded_weights and hasattr(base_model.get_input_embeddings(), "token_adapter"):
        # peft's layer for trainable tokens reads the full embedding weight outside any module call.
        raise UserError(
            "with sharded weights, new tokens need the embeddings and the LM head in lora_modules_to_save.", "tokens"
        )
    return peft_model, apply_fused_patches(base_model)


def _register_sequence_hooks(model: PackedCausalLM, spec: RunSpec, data: DataRequirements) -> None:
    threshold = get_rope_scaling_threshold(model.config.get_text_config())
    has_dynamic_rope = data.max_branch_length > threshold if threshold else False
    if has_dynamic_rope or spec.config.neftune_noise_alpha:
        model.sequence_hooks = SequenceLengthHooks(model, has_dynamic_rope, spec.config.neftune_noise_alpha)


def _disable_dropout(model: nn.Module) -> None:
    """Set every dropout probability to 0. The reference model has no dropout, so any would be measured as reward."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and (name.endswith("dropout") or isinstance(module, nn.Dropout)):
                setattr(module, name, 0.0)


def _run_probe(model: PackedCausalLM, patches: PatchSet, spec: RunSpec, max_length: int) -> ProbeResult:
    with create_autocast_context(spec):
        reasons = select_optimizations(model, patches, spec, max_length)
    return model.forward_config, reasons


def _load_weights(spec: RunSpec, resume_checkpoint: str | None, first_layers_only: bool = False) -> PackedCausalLM:
    # Trainer's checkpoint loading skips weights that transformers renames when it saves them, such as experts'.
    model_name = resume_checkpoint if resume_checkpoint and not spec.config.adapter else spec.config.base_model
    with translate_load_errors(model_name):
        model_config, stock_class = resolve_model(
            model_name, spec.config, apply_overrides=model_name == spec.config.base_model
        )
        model_class = build_packed_model_class(cast(type, stock_class))
        quantization_kwargs = build_quantization_kwargs(spec, model_config, DTYPES[spec.precision])
        if spec.strategy == "fsdp" and spec.topology.rank and not first_layers_only and not spec.config.quantization:
            # Rank 0 loads the weights and broadcasts them.
            with init_empty_weights(include_buffers=False):
                model = model_class(model_config)
            model.tie_weights()
            return _cast_parameters(model, DTYPES[spec.weight_precision])
        result = model_class.from_pretrained(
            model_name,
            config=build_shallow_config(model_class, model_config) if first_layers_only else model_config,
            revision=spec.config.revision_of_model or "main",
            dtype=DTYPES[spec.weight_precision],
            device_map={"": spec.device} if first_layers_only else spec.device_map,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **quantization_kwargs,
        )
    model, loading_info = cast(tuple[PackedCausalLM, dict[str, set[Any]]], result)
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise UserError(
            f"{model_name} lacks {len(missing_keys)} of the model's weights, such as {missing_keys[0]}.", "base_model"
        )
    # Some shapes depend on the number of layers, as Gemma 4's per-layer embeddings do. The full model is checked.
    if not first_layers_only and (mismatched_keys := sorted(loading_info["mismatched_keys"])):
        raise UserError(
            f"the shape of {mismatched_keys[0][0]} in {model_name} does not match the model config.", "base_model"
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError(
            "the model does not fit on these devices, and offloaded weights cannot be trained.", "device_map"
        )
    return model


def _cast_parameters[Model: nn.Module](model: Model, dtype: torch.dtype) -> Model:
    """Cast the parameters of `model` to `dtype`. Unlike `model.to`, this leaves the rotary frequencies in fp32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def _check_data(model: PreTrainedModel, max_length: int, max_token_id: int) -> None:
    """Raise UserError if `max_token_id` or `max_length` exceeds the size of an embedding table of `model`."""
    vocabulary_size = get_unsharded_shape(get_weight(model.get_input_embeddings()))[0]
    if max_token_id >= vocabulary_size:
        raise UserError(
            f"the data has token id {max_token_id}, but the model has {vocabulary_size} tokens. "
            "Was it tokenized for another model?",
            "datasets",
        )
    text_config = model.config.get_text_config()
    max_positions = getattr(text_config, "max_position_embeddings", None)
    if not max_positions or max_length <= max_positions:
        return
    # Only learned position embeddings have a hard limit. Some families offset their table by up to two rows.
    table_sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    if any(max_positions <= size <= max_positions + 2 for size in table_sizes):
        raise UserError(
            f"the model has {max_positions} positions, but a sample has {max_length} tokens. Lower sequence_len.",
            "sequence_len",
        )
