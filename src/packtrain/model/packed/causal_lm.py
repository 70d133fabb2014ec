"""Extends a transformers causal LM with a forward pass that maps a pack to its targets' log-probabilities."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, PreTrainedModel

from packtrain.model.call_state import CallScope, CallState
from packtrain.model.introspection import get_decoder_layers
from packtrain.model.packed.last_layer import register_last_layer_hooks
from packtrain.model.packed.moe import add_router_aux_gradient, has_router_aux_loss
from packtrain.model.packed.sequence_hooks import SequenceLengthHooks
from packtrain.model.patches.base import create_mixin_subclass
from packtrain.model.patches.modules import compute_head_logprobs
from packtrain.model.patches.registry import set_layer_fusion
from packtrain.ops.attention.metadata import AttentionParams, TrieMetadata
from packtrain.ops.attention.reference import compute_trie_attention
from packtrain.ops.dispatch import enable_kernels
from packtrain.ops.logprobs import compute_logprobs_from_logits
from packtrain.ops.transfer import copy_to_device
from packtrain.packing.trie import Pack, PackLayout

# A real subclass of `PreTrainedModel` would get its own `config_class`, which would shadow that of the model's class.
if TYPE_CHECKING:
    _MixinBase = PreTrainedModel
else:
    _MixinBase = object

AttentionMode = Literal["shared", "packed", "stock"]
_TRIE_ATTENTION = "packtrain_trie"


@dataclass(frozen=True)
class ForwardConfig:
    """The optimizations with which a model processes packs."""

    attention: AttentionMode = "shared"
    """`shared` computes a common prefix once, `packed` concatenates samples without sharing, and `stock` runs the
    model's own attention on one example at a time."""
    chunked_head: bool = True
    """Whether the LM head computes log-probabilities in chunks, without storing the logits of the whole pack."""
    lean_last_layer: bool = False
    """Whether the last decoder layer computes only the nodes that predict a target."""
    kernels: tuple[str, ...] = ()
    """The names of the kernels that replace their PyTorch references."""
    fused_layers: bool = False

    @property
    def layout(self) -> PackLayout:
        # Stock attention receives whole samples, because an unknown model's output may depend on their length.
        return PackLayout(share_prefixes=self.attention == "shared", trim_tails=self.attention != "stock")


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """A pack as tensors on a device. The LM head runs once for each distinct pair of source node and target token."""

    tokens: Tensor
    """[nodes]"""
    positions: Tensor
    """[nodes]"""
    trie: TrieMetadata
    source_nodes: Tensor
    """[pairs] The node whose output predicts the target."""
    targets: Tensor
    """[pairs] The target's token id."""
    inverse_indices: Tensor
    """[targets] The index of the pair for each target, in the pack's order."""
    target_counts: Tensor
    """[pairs] The number of the pack's targets that each pair represents."""
    output_indices: Tensor
    """The distinct source nodes, in ascending order."""
    branch_indices: Tensor
    """[targets] The branch of each target, in the pack's order."""
    example_indices: Tensor
    """[targets] The example of each target, in the pack's order."""
    example_count: int
    weights_version: object
    """No weight may change between batches that share this object, so adapters are cast once for all of them."""

    @classmethod
    def from_pack(cls, pack: Pack, device: torch.device | str, weights_version: object = None) -> "PackedBatch":
        pairs, inverse_indices, target_counts = np.unique(
            pack.source_nodes << 32 | pack.targets, return_inverse=True, return_counts=True
        )
        # A filler pack has no source nodes, but its backward pass must still reach every weight.
        output_indices = np.unique(pack.source_nodes) if len(pack.source_nodes) else np.zeros(1, dtype=np.int64)
        example_indices = np.repeat(np.arange(len(pack.branch_counts)), pack.branch_counts)[pack.branch_indices]
        arrays = {
            "tokens": pack.tokens,
            "positions": pack.positions,
            "source_nodes": pairs >> 32,
            "targets": pairs & 0xFFFFFFFF,
            "inverse_indices": inverse_indices,
            "target_counts": target_counts,
            "output_indices": output_indices,
            "branch_indices": pack.branch_indices,
            "example_indices": example_indices,
        }
        paths, subtree_ends, *device_arrays = copy_to_device(
            [pack.paths, pack.subtree_ends, *arrays.values()], np.int64, device
        )
        tensors = dict(zip(arrays, device_arrays, strict=True))
        return cls(
            **tensors,
            trie=TrieMetadata.from_host(pack, paths, subtree_ends, tensors["positions"]),
            example_count=len(pack.branch_counts),
            weights_version=weights_version or object(),
        )

    @property
    def sample_lengths(self) -> tuple[int, ...]:
        return self.trie.sample_lengths


class PackedCausalLM(_MixinBase):
    """A mixin that adds `forward(pack=...)` to a causal LM. `build_packed_model_class` combines the two."""

    forward_config: ForwardConfig = ForwardConfig("stock", chunked_head=False)
    sequence_hooks: SequenceLengthHooks | None = None
    _stock_attention: str | None = None
    _has_last_layer_hooks: bool = False

    def forward(
        self,
        *args: Any,
        pack: PackedBatch | None = None,
        return_top1: bool = False,
        is_mean_loss: bool = False,
        **kwargs: Any,
    ) -> Any:  # noqa: ANN401
        """Return the log-probabilities of the targets of `pack`, [targets], or without `pack` the stock output.

        `return_top1` is passed to `compute_chunked_logprobs`. Set `is_mean_loss` only if the loss weights all targets
        of `pack` equally.
        """
        enable_kernels(self.forward_config.kernels)
        if pack is None:
            return super().forward(*args, **kwargs)
        state = CallState(
            uses_trie=self.forward_config.attention != "stock",
            segment_lengths=pack.trie.segment_lengths,
            sample_lengths=pack.sample_lengths,
            node_count=len(pack.tokens),
            output_indices=pack.output_indices if self.forward_config.lean_last_layer else None,
        )
        with CallScope(state):
            return self._compute_logprobs(pack, return_top1, is_mean_loss)

    def _compute_logprobs(self, pack: PackedBatch, return_top1: bool, is_mean_loss: bool) -> Tensor:
        inputs, source_indices = _build_model_inputs(pack, self.forward_config)
        if self.forward_config.chunked_head:
            # Llama 4's `base_model_prefix` names an attribute that it lacks, so its `base_model` is the model itself.
            backbone = self.get_submodule("model") if self.base_model is self else self.base_model
            outputs = backbone(**inputs, use_cache=False)
            hidden = outputs[0].flatten(0, 1)
            source_hidden = hidden[source_indices.to(hidden.device)]
            loss_weights = pack.target_counts if is_mean_loss else None
            logprobs = compute_head_logprobs(
                self.get_output_embeddings(), source_hidden, pack.targets, return_top1, loss_weights
            )
        else:
            outputs = super().forward(**inputs, use_cache=False)
            logits = outputs.logits.flatten(0, 1)
            logprobs = compute_logprobs_from_logits(
                logits[source_indices.to(logits.device)], pack.targets.to(logits.device), return_top1
            )
        logprobs = logprobs.to(pack.inverse_indices.device)[pack.inverse_indices]
        if self.training and has_router_aux_loss(self):
            return add_router_aux_gradient(logprobs, self, outputs.router_logits)
        return logprobs

    def set_forward_config(self, forward_config: ForwardConfig) -> None:
        """Select the attention implementation, kernels and layer patches that `forward_config` specifies."""
        if self._stock_attention is None:
            self._stock_attention = self.config._attn_implementation
        self.set_attn_implementation(self._stock_attention if forward_config.attention == "stock" else _TRIE_ATTENTION)
        if forward_config.fused_layers or self.forward_config.fused_layers:
            set_layer_fusion(self, forward_config.fused_layers)
        self.forward_config = forward_config
        enable_kernels(forward_config.kernels)
        if forward_config.lean_last_layer and not self._has_last_layer_hooks:
            register_last_layer_hooks(get_decoder_layers(self)[-1])
            self._has_last_layer_hooks = True


@functools.cache
def build_packed_model_class(base_class: type[PreTrainedModel]) -> type[PackedCausalLM]:
    """Return the subclass of the causal LM `base_class` that has the `PackedCausalLM` mixin."""

    # `generate` and Trainer inspect the signature of `forward` to decide which arguments to pass.
    @functools.wraps(base_class.forward)
    def forward(self: PackedCausalLM, *args: Any, **kwargs: Any) -> object:
        return PackedCausalLM.forward(self, *args, **kwargs)

    model_class = create_mixin_subclass(PackedCausalLM, base_class)
    model_class.forward = forward  # type: ignore[method-assign]
    return model_class


def _build_model_inputs(pack: PackedBatch, forward_config: ForwardConfig) -> tuple[dict[str, object], Tensor]:
    """Return the model's keyword arguments, and the indices of the source nodes in its flattened output."""
    if forward_config.attention == "stock":
        # Each branch is one row. Right padding needs no mask, because causal attention hides it from earlier tokens.
        rows = pad_sequence(list(pack.tokens.split(pack.trie.segment_lengths)), batch_first=True)
        row_indices = (pack.positions == 0).cumsum(0) - 1
        flat_indices = row_indices * rows.shape[1] + pack.positions
        return {"input_ids": rows}, flat_indices[pack.source_nodes]
    inputs = {"input_ids": pack.tokens[None], "position_ids": pack.positions[None], "trie": pack.trie}
    if forward_config.fused_layers:
        inputs["weights_version"] = pack.weights_version
    return inputs, pack.source_nodes


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    trie: TrieMetadata,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface for inputs of shape [1, heads, nodes, head_dim].

    No mask function is registered under the same name, so transformers builds no attention mask.
    """
    if attention_mask is not None:
        raise ValueError("the model builds its own attention mask")
    params = AttentionParams(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux, dropout)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return compute_trie_attention(query, key, value, trie.to_device(query.device), params)[None], None


AttentionInterface.register(_TRIE_ATTENTION, _compute_attention)
