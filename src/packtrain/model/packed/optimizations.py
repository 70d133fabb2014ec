"""Decides which optimizations the probe may try, and reports which are enabled and why the others are not."""

from dataclasses import dataclass
from typing import Annotated

import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from packtrain.config.normalize import RunSpec
from packtrain.model.introspection import get_decoder_layers
from packtrain.model.packed.causal_lm import PackedCausalLM
from packtrain.model.packed.moe import has_router_aux_loss
from packtrain.model.packed.probe import select_forward_config
from packtrain.model.patches.base import PatchSet
from packtrain.model.patches.modules import FusedLora, is_chunked_head
from packtrain.ops.checks import check_adamw, check_dropout
from packtrain.ops.dispatch import CPU_KERNELS, find_triton_blocker, list_kernels
from packtrain.runtime.device import DTYPES
from packtrain.storage.schema import JsonRecord, json_key

# The console's names for the keys of `fast_paths` in run.json.
OPTIMIZATION_LABELS = {
    "shared_prefixes": "shared prefixes",
    "segment_attention": "sample packing",
    "chunked_head": "chunked LM head",
    "lean_last_layer": "last-layer prompt skipping",
    "fused_layers": "fused layers",
    "triton_kernels": "triton kernels",
    "cpu_kernels": "cpu kernels",
    "fast_modules": "fused modules",
    "fused_lora": "fused LoRA",
}


@dataclass(frozen=True)
class OptimizationStatus(JsonRecord):
    is_enabled: Annotated[bool, json_key("used")]
    reason: Annotated[str, json_key("reason")]


def select_optimizations(model: PackedCausalLM, patches: PatchSet, spec: RunSpec, max_length: int) -> dict[str, str]:
    """Set `model.forward_config`, and return the reason for each optimization that is disabled.

    `max_length` is the length of the data's longest sample, or 0 for a model that only generates.
    """
    kernels, reasons = _check_kernels(model, spec)
    if not spec.config.share_prefixes:
        reasons["shared"] = "share_prefixes is false"
    elif model.sequence_hooks:
        cause = "NEFTune's noise" if spec.config.neftune_noise_alpha else "the model's rotary scaling"
        reasons["shared"] = f"{cause} depends on each sample's length"
    if not is_chunked_head(model.get_output_embeddings()):
        reasons["chunked_head"] = "the LM head is not a plain linear layer"
    if has_router_aux_loss(model):
        reasons["lean_last_layer"] = "the router's auxiliary loss needs every token"
    if blocker := _find_model_fusion_blocker(model, spec):
        reasons["fused_layers"] = blocker
    if not max_length:
        reasons |= dict.fromkeys(("shared", "packed", "chunked_head"), "the model only generates")
        kernels = [name for name in kernels if name in CPU_KERNELS]
    precision = "tf32" if spec.config.tf32 and spec.precision == "fp32" and spec.device != "cpu" else spec.precision
    return select_forward_config(model, patches, kernels, reasons, max_length=max_length, precision=precision)


def _check_kernels(model: PreTrainedModel, spec: RunSpec) -> tuple[list[str], dict[str, str]]:
    """Return the names of the kernels that the run needs, and the errors of those that fail a direct check.

    The dropout and AdamW kernels are checked here, because the probe's passes do not run them.
    """
    device = torch.device(spec.device)
    kernels = []
    errors = {}
    adapters = [module.get_projection().lora for module in model.modules() if isinstance(module, FusedLora)]
    has_dropout = any(adapter and adapter.dropout for adapter in adapters)
    for name in list_kernels(spec.config.kernel_backend, device):
        error = None
        if name.endswith(".dropout"):
            if not (spec.is_training and has_dropout):
                continue
            error = check_dropout(name, device, DTYPES[spec.precision])
        elif name.endswith(".adamw"):
            if not (spec.is_training and spec.uses_stochastic_rounding):
                continue
            error = check_adamw(device)
        kernels.append(name)
        if error:
            errors[name] = error
    return kernels, errors


def _find_model_fusion_blocker(model: PreTrainedModel, spec: RunSpec) -> str | None:
    if blocker := find_triton_blocker(spec.config.kernel_backend, torch.device(spec.device)):
        return blocker
    if spec.has_sharded_weights:
        return "FSDP and ZeRO-3 gather sharded weights one module at a time"
    from packtrain.model.patches.fused_layer import find_fusion_blocker

    blockers = [find_fusion_blocker(layer) for layer in get_decoder_layers(model)] or ["no decoder layers were found"]
    return blockers[0] if all(blockers) else None


def describe_optimizations(
    model: PreTrainedModel, spec: RunSpec, reasons: dict[str, str]
) -> dict[str, OptimizationStatus]:
    """Return the `fast_paths` entry of run.json. `reasons` is the result of `select_optimizations`."""

    def get_status(key: str) -> OptimizationStatus:
        return OptimizationStatus(key not in reasons, reasons.get(key, "passed the probe"))

    statuses = {
        "shared_prefixes": get_status("shared"),
        "segment_attention": get_status("packed"),
        "chunked_head": get_status("chunked_head"),
        "lean_last_layer": get_status("lean_last_layer"),
        "fused_layers": get_status("fused_layers"),
    }
    if blocker := find_triton_blocker(spec.config.kernel_backend, torch.device(spec.device)):
        statuses["triton_kernels"] = OptimizationStatus(False, blocker)
    if kernels := list_kernels(spec.config.kernel_backend, torch.device(spec.device)):
        errors = [f"{name} fell back to PyTorch: {reasons[name]}" for name in kernels if name in reasons]
        key = "cpu_kernels" if blocker else "triton_kernels"
        statuses[key] = OptimizationStatus(not errors, "; ".join(errors) or "passed the probe")
    if "fast_modules" in reasons:
        statuses["fast_modules"] = get_status("fast_modules")
    elif spec.config.adapter:
        fused_flags = [isinstance(module, FusedLora) for module in model.modules() if isinstance(module, LoraLayer)]
        statuses["fused_lora"] = OptimizationStatus(
            any(fused_flags), f"covers {sum(fused_flags)} of {len(fused_flags)} adapted layers"
        )
    return statuses
