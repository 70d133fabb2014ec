"""Declares every module replacement, and the stage of loading at which each is applied."""

from functools import partial
from typing import cast, override

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import GELUTanh, SiLUActivation

from packtrain.model.introspection import (
    get_decoder_layers,
    get_transformers_class_name,
    get_unsharded_shape,
    get_weight,
)
from packtrain.model.patches.base import ModelPatch, PatchSet
from packtrain.model.patches.families import GATED_MLPS, GEMMA_NORMS, LLAMA_NORMS
from packtrain.model.patches.modules import ChunkedHead, FastLinear, FastRMSNorm, FusedLora, GatedMlp, is_chunked_head
from packtrain.model.patches.rope import RopePatch
from packtrain.ops.logprobs import LogitTransform
from packtrain.ops.quantization import Dequantizer

_ACTIVATION_NAMES: dict[type, str] = {SiLUActivation: "silu", nn.SiLU: "silu", GELUTanh: "gelu_pytorch_tanh"}


class HeadPatch(ModelPatch):
    """Replaces a plain linear LM head with `ChunkedHead`."""

    @override
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        return type(module) is nn.Linear and module is model.get_output_embeddings()

    @override
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        return ChunkedHead(cast(nn.Linear, module), _get_logit_transform(model.config.get_text_config()))


class LinearPatch(ModelPatch):
    """Replaces `nn.Linear` with `FastLinear`. A subclass has its own `forward`, so it does not match."""

    @override
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        return type(module) is nn.Linear

    @override
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        return FastLinear(cast(nn.Linear, module))


class QuantizedLinearPatch(ModelPatch):
    """Replaces bitsandbytes' linear layers with a `FastLinear` that dequantizes the weight for each product.

    Quantization then affects only how a weight is stored. bitsandbytes' own int8 product also rounds the activations,
    except in outlier columns that it selects over the whole pack, so a sample's output would depend on the others.
    """

    @override
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        if not getattr(model, "is_quantized", False):
            return False
        import bitsandbytes

        return isinstance(module, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt)

    @override
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        import bitsandbytes

        layer: bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt = module
        weight = layer.weight
        shape = (layer.out_features, layer.in_features)
        if isinstance(layer, bitsandbytes.nn.Linear8bitLt):
            return FastLinear(layer, Dequantizer(partial(_dequantize_int8, weight.SCB[:, None] / 127), shape))
        # This reference cycle would keep the full weight alive after FSDP has sharded it.
        weight.module = None
        dequantize = partial(bitsandbytes.functional.dequantize_4bit, quant_state=weight.quant_state)
        return FastLinear(layer, Dequantizer(dequantize, shape, weight.quant_state))


class TrainedHeadPatch(ModelPatch):
    """Makes peft's trainable copy of the LM head a `ChunkedHead`. For a tied head, peft creates a plain `nn.Linear`.

    A `ChunkedHead` that is called without targets runs the stock code, so there is nothing to revert.
    """

    @override
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        return isinstance(module, ModulesToSaveWrapper) and is_chunked_head(module)

    @override
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        wrapper = cast(ModulesToSaveWrapper, module)
        for name, head in wrapper.modules_to_save.items():
            if not isinstance(head, ChunkedHead):
                wrapper.modules_to_save[name] = ChunkedHead(head, wrapper.original_module.logit_transform)
        return wrapper


class LinearOperatorPatch(ModelPatch):
    """Switches `FastLinear` and `FusedLora` between packtrain's operator and the code of torch and peft.

    These modules cannot be swapped out, because peft's layers hold references to them.
    """

    @override
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        return isinstance(module, FastLinear | FusedLora)

    @override
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        cast(FastLinear | FusedLora, module).use_stock = False
        return module

    @override
    def revert(self, module: nn.Module) -> None:
        cast(FastLinear | FusedLora, module).use_stock = True


class RMSNormPatch(ModelPatch):
    """Replaces the classes in `class_names` with a `FastRMSNorm` that multiplies by `weight_offset + weight`."""

    def __init__(self, class_names: frozenset[str], epsilon_attribute: str, weight_offset: float) -> None:
        self.class_names = class_names
        self.epsilon_attribute = epsilon_attribute
        self.weight_offset = weight_offset

    @override
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        is_declared = get_transformers_class_name(module) in self.class_names
        return is_declared and len(get_unsharded_shape(get_weight(module))) == 1

    @override
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        return FastRMSNorm(get_weight(module), getattr(module, self.epsilon_attribute), self.weight_offset)


class GatedMlpPatch(ModelPatch):
    """Replaces a gated MLP with `GatedMlp`, if its activation has a kernel and its down projection accepts a gate."""

    @override
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        return (
            get_transformers_class_name(module) in GATED_MLPS
            and type(module.act_fn) in _ACTIVATION_NAMES
            and isinstance(module.down_proj, FastLinear | FusedLora)
        )

    @override
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        return GatedMlp(module, _ACTIVATION_NAMES[type(module.act_fn)])


# These are applied before adapters are added, so that peft wraps the replacements.
BASE_PATCHES = (HeadPatch(), LinearPatch(), QuantizedLinearPatch())
# These are applied after adapters are added. The probe reverts them to compute its baseline.
FUSED_PATCHES = (
    TrainedHeadPatch(),
    LinearOperatorPatch(),
    RMSNormPatch(LLAMA_NORMS, "variance_epsilon", weight_offset=0.0),
    RMSNormPatch(GEMMA_NORMS, "eps", weight_offset=1.0),
    GatedMlpPatch(),
    RopePatch(),
)


def apply_base_patches(model: PreTrainedModel) -> None:
    PatchSet(model, BASE_PATCHES).apply()


def apply_fused_patches(model: PreTrainedModel) -> PatchSet:
    patch_set = PatchSet(model, FUSED_PATCHES)
    patch_set.apply()
    return patch_set


def set_layer_fusion(model: PreTrainedModel, is_fused: bool) -> None:
    """Apply or revert `FusedLayerPatch`. It follows `ForwardConfig.fused_layers`, so it can change during a run."""
    # This module imports Triton, which is installed only on Linux.
    from packtrain.model.patches.fused_layer import FusedLayerPatch

    patch = FusedLayerPatch()
    for layer in get_decoder_layers(model):
        patch.revert(layer)
        if is_fused and patch.matches(layer, model):
            patch.apply(layer, model)


def _get_logit_transform(config: PreTrainedConfig) -> LogitTransform:
    """Cohere multiplies its logits, Granite divides them and Gemma caps them. The probe detects other transforms."""
    multiplier = getattr(config, "logit_scale", None) or 1
    divisor = getattr(config, "logits_scaling", None) or 1
    softcap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
    return LogitTransform(multiplier / divisor, softcap)


def _dequantize_int8(scales: Tensor, weight: Tensor) -> Tensor:
    return torch.mul(weight.data, scales)
