"""Runs a declared decoder layer on a pack as a chain of Triton kernels and merged GEMMs.

Each kernel writes into a buffer with the reserved columns that the next GEMM needs for its adapters.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, cast, override

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from packtrain.model.introspection import get_transformers_class_name
from packtrain.model.patches.base import ModelPatch, create_mixin_subclass
from packtrain.model.patches.families import FUSED_LAYER_NORMS, WINDOW_IN_CONFIG_ATTENTIONS
from packtrain.model.patches.modules import FastLinear, FastRMSNorm, FusedLora, GatedMlp
from packtrain.ops.attention.metadata import AttentionParams, TrieMetadata
from packtrain.ops.attention.reference import MAX_TRITON_HEAD_DIM
from packtrain.ops.glu import get_activation_coefficients
from packtrain.ops.matmul import get_compute_dtype
from packtrain.ops.triton.attention.autograd import HeadLayout, compute_rope_attention
from packtrain.ops.triton.linear import LinearCall, apply_projections
from packtrain.ops.triton.projections import ProjectionGroup, can_group_projections
from packtrain.ops.triton.rms_norm import NormParams, add_and_normalize
from packtrain.ops.triton.rope import HeadNorms, RotaryTables


class FusedLayerPatch(ModelPatch):
    """Changes the class of a decoder layer to a subclass with the `FusedDecoderLayer` mixin."""

    @override
    def matches(self, module: nn.Module, model: PreTrainedModel) -> bool:
        return not find_fusion_blocker(module)

    @override
    def apply(self, module: nn.Module, model: PreTrainedModel) -> nn.Module:
        vars(module)["kernel_chain"] = _KernelChain(module)
        module.__class__ = _build_fused_class(cast(type, type(module)))
        return module

    @override
    def revert(self, module: nn.Module) -> None:
        if isinstance(module, FusedDecoderLayer):
            _, module.__class__ = type(module).__bases__
            del module.kernel_chain


class FusedDecoderLayer(nn.Module):
    """A mixin that runs packs through `kernel_chain`, and other inputs through the layer's own `forward`.

    transformers wraps the `forward` of each layer subclass for activation checkpointing. It would not wrap a `forward`
    that is set on the instance.
    """

    kernel_chain: "_KernelChain"

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if "trie" not in kwargs:
            return super().forward(hidden_states, *args, **kwargs)
        rotary_tables = RotaryTables(*(table[0].contiguous() for table in kwargs["position_embeddings"]))
        hidden = self.kernel_chain.run_forward(
            hidden_states.squeeze(0), rotary_tables, kwargs["trie"], kwargs["weights_version"], self.training
        )
        return hidden.unsqueeze(0)


@cache
def _build_fused_class(base_class: type) -> type[FusedDecoderLayer]:
    return create_mixin_subclass(FusedDecoderLayer, base_class)


def find_fusion_blocker(layer: nn.Module) -> str | None:
    """Return the reason why `layer` must run module by module, or None if it can be fused."""
    norm_names = FUSED_LAYER_NORMS.get(get_transformers_class_name(layer) or "")
    if not norm_names:
        return f"{type(layer).__name__} has no fused version"
    if "forward" in vars(layer):
        return "device_map moves the layer's inputs between devices"
    attention = layer.get_submodule("self_attn")
    if attention.attention_dropout or cast(int, attention.head_dim) > MAX_TRITON_HEAD_DIM:
        return f"attention has dropout, or head_dim is above {MAX_TRITON_HEAD_DIM}"
    norms = [getattr(layer, name) for name in vars(norm_names).values() if name]
    norms += [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
    if not all(type(norm) is FastRMSNorm for norm in norms) or not all(_build_attention_groups(attention)):
        return "a norm or a projection has an adapter that is not plain LoRA, or the adapters' ranks differ"
    return None


def _build_projection_group(modules: Sequence[object]) -> ProjectionGroup | None:
    """Return `modules` as one merged GEMM, or None if they cannot be merged."""
    if not all(type(module) in (FastLinear, FusedLora) for module in modules):
        return None
    projections = [cast(FastLinear | FusedLora, module).get_projection() for module in modules]
    return ProjectionGroup(projections, fold=True) if can_group_projections(projections) else None


def _build_attention_groups(attention: nn.Module) -> tuple[ProjectionGroup | None, ProjectionGroup | None]:
    """Return the group of the query, key and value projections, and the group of the output projection."""
    return (
        _build_projection_group([attention.q_proj, attention.k_proj, attention.v_proj]),
        _build_projection_group([attention.o_proj]),
    )


class _KernelChain:
    """The fused computation of one layer.

    It references the layer's parameters, which remain the same objects under every strategy that does not shard them.
    """

    def __init__(self, layer: Any) -> None:  # noqa: ANN401
        attention = layer.self_attn
        norm_names = FUSED_LAYER_NORMS[type(layer).__name__]
        self.input_norm = getattr(layer, norm_names.attention_input)
        self.attention_output_norm = norm_names.attention_output and getattr(layer, norm_names.attention_output)
        self.mlp_norm = getattr(layer, norm_names.mlp_input)
        self.mlp_output_norm = norm_names.mlp_output and getattr(layer, norm_names.mlp_output)
        qkv, output = _build_attention_groups(attention)
        assert qkv and output, "find_fusion_blocker rejects a layer whose projections cannot be merged"
        self.qkv = qkv
        self.output = output
        query_width, key_width, _ = self.qkv.widths
        self.layout = HeadLayout(
            query_width, key_width, attention.head_dim, self.output.reserved_columns, self.qkv.reserved_columns
        )
        window_owner = attention.config if type(attention).__name__ in WINDOW_IN_CONFIG_ATTENTIONS else attention
        self.attention_params = AttentionParams(
            attention.scaling,
            getattr(window_owner, "sliding_window", None),
            getattr(attention, "attn_logit_softcapping", None),
            getattr(attention, "sinks", None),
        )
        self.head_norms = None
        if query_norm := getattr(attention, "q_norm", None):
            self.head_norms = HeadNorms(
                query_norm.weight, attention.k_norm.weight, query_norm.epsilon, query_norm.weight_offset
            )

        # Any other MLP, such as a mixture of experts, is called as a module.
        self.mlp: nn.Module = layer.mlp
        self.gate_up: ProjectionGroup | None = None
        self.down: ProjectionGroup | None = None
        if isinstance(self.mlp, GatedMlp):
            gate_up = _build_projection_group([self.mlp.gate_proj, self.mlp.up_proj])
            down = _build_projection_group([self.mlp.down_proj])
            if gate_up and down:
                self.gate_up = gate_up
                self.down = down
                self.gate_coefficients = get_activation_coefficients(self.mlp.activation)

    def run_forward(
        self, hidden: Tensor, rotary_tables: RotaryTables, trie: TrieMetadata, weights_version: object, training: bool
    ) -> Tensor:
        """Map `hidden`, [nodes, hidden_size], to the layer's output, which has the same shape."""
        token_count = hidden.shape[0]
        dtype = get_compute_dtype(hidden)
        # The input's gradient goes to the previous layer's down projection, which has the same layout as `self.down`.
        hidden, normalized = _apply_norm(self.input_norm, hidden, None, dtype, self.qkv, self.down)
        qkv = apply_projections(normalized, LinearCall(self.qkv, training, weights_version))
        attention_output = compute_rope_attention(
            qkv, self.layout, self.head_norms, rotary_tables, trie, self.attention_params
        )
        # An MLP that is called as a module skips the unused nodes through the hooks in `last_layer`.
        output_indices = trie.output_indices if self.down else None
        if output_indices is not None:
            attention_output = attention_output.index_select(0, output_indices)
            hidden = hidden.index_select(0, output_indices)
        update = apply_projections(attention_output, LinearCall(self.output, training, weights_version))
        if self.attention_output_norm:
            _, update = _apply_norm(self.attention_output_norm, update, None, dtype, None, self.output)

        hidden, normalized = _apply_norm(
            self.mlp_norm, hidden, update, dtype if self.down else hidden.dtype, self.gate_up, self.output
        )
        update = self._run_mlp(normalized, weights_version, training)
        if self.mlp_output_norm:
            _, update = _apply_norm(self.mlp_output_norm, update, None, dtype, None, self.down)
        hidden = hidden + update
        if output_indices is None:
            return hidden
        return hidden.new_zeros(token_count, hidden.shape[1]).index_copy_(0, output_indices, hidden)

    def _run_mlp(self, inputs: Tensor, weights_version: object, training: bool) -> Tensor:
        if not (self.gate_up and self.down):
            output = self.mlp(inputs.unsqueeze(0))
            return (output[0] if isinstance(output, tuple) else output).squeeze(0)
        gate_up = apply_projections(inputs, LinearCall(self.gate_up, training, weights_version))
        call = LinearCall(self.down, training, weights_version, self.gate_coefficients, self.gate_up.reserved_columns)
        return apply_projections(gate_up, call)


def _apply_norm(
    norm: FastRMSNorm,
    residual: Tensor,
    update: Tensor | None,
    dtype: torch.dtype,
    consumer: ProjectionGroup | None,
    producer: ProjectionGroup | None,
) -> tuple[Tensor, Tensor]:
    """Return `residual + update` and its normalized value in `dtype`.

    `consumer` reads the normalized value, and `producer` reads the input's gradient, so each needs reserved columns.
    """
    reserved_columns = (group.reserved_columns if group else 0 for group in (consumer, producer))
    norm_params = NormParams(norm.epsilon, norm.weight_offset, dtype, *reserved_columns)
    return add_and_normalize(residual, update, norm.weight, norm_params)
