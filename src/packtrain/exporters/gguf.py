"""Writes a model as one GGUF file, streaming one tensor at a time."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from packtrain.errors import UserError
from packtrain.exporters.gguf_tokenizer import add_vocabulary, should_add_bos
from packtrain.exporters.lora_merge import LazyMergedModel
from packtrain.exporters.ollama import render_modelfile
from packtrain.results.saved_model import SavedModel
from packtrain.runs.final_model import GGUF_DIRECTORY
from packtrain.storage import ownership

QuantizationType = gguf.GGMLQuantizationType

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_QUANTIZATION_TYPES = {
    "f16": (QuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (QuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
CONVERTER_HINT = "Use llama.cpp's convert_hf_to_gguf.py, after packtrain merge-lora if the result is an adapter."


def export_gguf(saved_model: SavedModel, quantization: str) -> Path:
    """Write `saved_model` as a GGUF file with an Ollama Modelfile beside it, and return the GGUF file's path."""
    spec = saved_model.training_precision_spec
    model_directory = saved_model.model_reference.directory
    if quantization not in _QUANTIZATION_TYPES or not model_directory:
        raise UserError(
            f"a trained model is exported as {' or '.join(_QUANTIZATION_TYPES)}. For other types, use llama-quantize."
        )
    quantization_type, file_type = _QUANTIZATION_TYPES[quantization]
    merged_model = LazyMergedModel(spec, model_directory, saved_model.base_tokenizer if spec.config.adapter else None)
    config = merged_model.model.config
    if config.model_type not in _ARCHITECTURES or config.hidden_act != "silu":
        raise UserError(
            f"packtrain exports {', '.join(_ARCHITECTURES)} models, not this {config.model_type}. {CONVERTER_HINT}"
        )
    architecture = _ARCHITECTURES[config.model_type]
    output_directory = Path(spec.config.output_dir).expanduser()

    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(output_directory.resolve().name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    context_length = _add_hyperparameters(writer, config)
    rope_tensors = _add_rope_parameters(writer, config)
    add_vocabulary(writer, saved_model, config.vocab_size, CONVERTER_HINT)

    tensor_name_map = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    shapes = merged_model.shapes | {name: tensor.shape for name, tensor in rope_tensors.items()}
    tensor_types = []
    total_bytes = 0
    for name, shape in shapes.items():
        tensor_type = _select_tensor_type(shape, quantization_type)
        tensor_bytes = math.prod(gguf.quant_shape_to_byte_shape(shape, tensor_type))
        gguf_name = name if name in rope_tensors else tensor_name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor_info(gguf_name, shape, np.dtype(np.float32), tensor_bytes, tensor_type)
        tensor_types.append(tensor_type)
        total_bytes += tensor_bytes

    target_path = output_directory / GGUF_DIRECTORY / f"model-{quantization}.gguf"
    tensors = chain(_iter_permuted_tensors(merged_model, architecture), rope_tensors.items())
    with ownership.replace_path(target_path, total_bytes) as staging_path:
        try:
            writer.write_header_to_file(staging_path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for (_, tensor), tensor_type in zip(tensors, tensor_types, strict=True):
                if tensor_type == QuantizationType.F16:
                    writer.write_tensor_data(tensor.half().numpy())
                else:
                    writer.write_tensor_data(gguf.quantize(tensor.numpy(), tensor_type))
        finally:
            writer.close()
    sequence_len = max(spec.config.sequence_len, saved_model.model_reference.identity.get("sequence_len", 0))
    ollama_context_length = min(context_length, max(sequence_len, 4096))
    modelfile_text = render_modelfile(saved_model, target_path.name, ollama_context_length, should_add_bos(saved_model))
    ownership.write_text(target_path.with_name("Modelfile"), modelfile_text)
    return target_path


def _select_tensor_type(shape: Sequence[int], requested_type: gguf.GGMLQuantizationType) -> gguf.GGMLQuantizationType:
    """Return F32 for norms and biases, F16 if a row is not a multiple of the block size, or else `requested_type`."""
    if len(shape) == 1:
        return QuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[requested_type]
    return QuantizationType.F16 if shape[-1] % block_size else requested_type


def _add_hyperparameters(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> int:
    """Add the dimensions in `config` to `writer`, and return the context length."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    # These architectures have no sliding window in llama.cpp, so they are exact only up to its length.
    context_length = min(config.max_position_embeddings, getattr(config, "sliding_window", None) or 1 << 30)
    writer.add_context_length(context_length)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    return context_length


def _add_rope_parameters(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> dict[str, Tensor]:
    """Add the RoPE parameters in `config` to `writer`, and return any tensors that the RoPE scaling needs, by name."""
    rope_parameters = config.rope_parameters
    rope_type = rope_parameters.get("rope_type", "default")
    writer.add_rope_freq_base(float(rope_parameters["rope_theta"]))
    if rope_type == "llama3":
        scaled_inv_freq, _ = ROPE_INIT_FUNCTIONS[rope_type](config)
        exponents = torch.arange(len(scaled_inv_freq)) / len(scaled_inv_freq)
        unscaled_inv_freq = rope_parameters["rope_theta"] ** -exponents
        return {"rope_freqs.weight": unscaled_inv_freq / scaled_inv_freq}
    supported_keys = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    has_unsupported_keys = rope_type == "yarn" and not set(rope_parameters) <= supported_keys
    if rope_type not in ("default", "linear", "yarn") or has_unsupported_keys:
        raise UserError(f"packtrain does not export this {rope_type} RoPE scaling. {CONVERTER_HINT}")
    if rope_type != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope_type))
        writer.add_rope_scaling_factor(float(rope_parameters["factor"]))
    if rope_type == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope_parameters["original_max_position_embeddings"])
    return {}


def _iter_permuted_tensors(
    merged_model: LazyMergedModel, architecture: gguf.MODEL_ARCH
) -> Iterator[tuple[str, Tensor]]:
    """Yield the merged tensors by name, with the query and key rows in llama.cpp's order.

    In transformers, RoPE pairs dimension i of a head with i + head_dim / 2. llama.cpp's Llama pairs 2i with 2i + 1.
    """
    config = merged_model.model.config
    head_counts = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, tensor in merged_model.iter_tensors():
        if architecture == gguf.MODEL_ARCH.LLAMA and (head_count := head_counts.get(name.split(".")[-2])):
            tensor = tensor.unflatten(0, (head_count, 2, -1)).transpose(1, 2).flatten(0, 2)
        yield name, tensor.contiguous()
