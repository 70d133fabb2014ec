"""Decides how a checkpoint's weights are quantized or dequantized when they are loaded."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import Mxfp4Config

from packtrain.config.normalize import RunSpec
from packtrain.errors import UserError
from packtrain.runtime.device import DTYPES


def build_quantization_kwargs(spec: RunSpec, model_config: PreTrainedConfig, dtype: torch.dtype) -> dict[str, Any]:
    """Return the quantization arguments of `from_pretrained`, or raise UserError for an unsupported combination.

    `model_config` is the checkpoint's config, and `dtype` is the dtype of matrix products.
    """
    config = spec.config
    stored_method = (getattr(model_config, "quantization_config", None) or {}).get("quant_method")
    if stored_method == "mxfp4" and not config.quantization:
        # The MXFP4 kernels have no backward pass.
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if stored_method:
        if not config.adapter:
            raise UserError(
                f"its weights are quantized with {stored_method}, so they cannot be trained. Set adapter: lora.",
                "base_model",
            )
        if config.quantization and stored_method != "bitsandbytes":
            raise UserError(
                f"its weights are already quantized with {stored_method}. Use adapter: lora without quantization.",
                "base_model",
            )
        if spec.has_sharded_weights:
            raise UserError(f"{spec.strategy} cannot shard weights that were saved quantized.", "base_model")
    if stored_method or not config.quantization:
        return {}

    options = config.bnb_config_kwargs.model_dump() | {"llm_int8_skip_modules": _get_skipped_modules(spec)}
    if config.quantization == "int8":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True, **options)}
    if config.peft_use_dora and spec.strategy == "fsdp":
        raise UserError("DoRA cannot read 4-bit weights that FSDP has sharded. Use DDP or ZeRO-2.", "peft_use_dora")
    # The storage dtype must not be a float: on CUDA, FSDP's copies rewrite the bytes that happen to encode a NaN.
    options |= {"bnb_4bit_compute_dtype": dtype, "bnb_4bit_quant_storage": torch.uint8}
    return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **options)}


def _get_skipped_modules(spec: RunSpec) -> list[str] | None:
    """Return the modules to leave unquantized. The list replaces transformers' default, so it must name the head."""
    module_names = spec.config.bnb_config_kwargs.llm_int8_skip_modules
    return [*module_names, "lm_head", "embed_out"] if module_names else None


def estimate_quantized_element_bytes(spec: RunSpec, model_config: PreTrainedConfig) -> float:
    """Return the bytes per element of a quantized weight, including its scales, or 0 if no weight is quantized."""
    quantization_config = getattr(model_config, "quantization_config", None) or {}
    if quantization_config.get("quant_method") not in (None, "mxfp4"):
        groups = [group.get("weights") or {} for group in (quantization_config.get("config_groups") or {}).values()]
        if quantization_config.get("load_in_4bit"):
            bits = 4
        else:
            bits = quantization_config.get("bits") or next(iter(groups), {}).get("num_bits", 8)
        return bits / 8 + 0.02
    has_double_quant = spec.config.bnb_config_kwargs.bnb_4bit_use_double_quant
    return {None: 0, "int8": 1, "nf4": 0.52 if has_double_quant else 0.57}[spec.config.quantization]


def find_quantized_weights(model: PreTrainedModel, spec: RunSpec) -> dict[Tensor, bool]:
    """Map each weight of the unquantized `model` that loading would quantize to whether it is stored transposed."""
    skipped_modules = HfQuantizer.get_modules_to_not_convert(
        model, _get_skipped_modules(spec), list(model._keep_in_fp32_modules or ())
    )
    return {
        layer.weight: isinstance(layer, Conv1D)
        for name, layer in model.named_modules()
        if (type(layer) is nn.Linear or isinstance(layer, Conv1D)) and should_convert_module(name, skipped_modules)
    }


def simulate_quantization(weight: Tensor, spec: RunSpec, is_transposed: bool) -> Tensor:
    """Return `weight` after quantization and dequantization, which gives the values that an adapter was trained on."""
    from bitsandbytes import functional

    bnb_config = spec.config.bnb_config_kwargs
    device_weight = (weight.T if is_transposed else weight).to(spec.device, DTYPES[spec.precision]).contiguous()
    if spec.config.quantization == "int8":
        values, scales, _ = functional.int8_vectorwise_quant(device_weight.half())
        dequantized = values * (scales[:, None] / 127)
    else:
        quantized = functional.quantize_4bit(
            device_weight,
            compress_statistics=bnb_config.bnb_4bit_use_double_quant,
            quant_type=bnb_config.bnb_4bit_quant_type,
        )
        dequantized = functional.dequantize_4bit(*quantized)
    return (dequantized.T if is_transposed else dequantized).cpu().contiguous()
