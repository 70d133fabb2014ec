"""Skips the last decoder layer's work for nodes that predict no target. It needs only their keys and values."""

from dataclasses import replace

from torch import Tensor, nn

from packtrain.model.call_state import get_call_state
from packtrain.ops.attention.metadata import TrieMetadata

# These submodules of a layer process each token independently, and no key or value depends on their output.
_TOKENWISE_MODULES = ("self_attn.q_proj", "self_attn.o_proj", "attn.c_proj", "attention.dense", "mlp")


def register_last_layer_hooks(layer: nn.Module) -> None:
    """Make `layer` compute only the nodes in `CallState.output_indices`. Its submodules return zeros for the others."""
    layer.register_forward_pre_hook(_inject_output_indices, with_kwargs=True)
    for name, module in layer.named_modules():
        if name in _TOKENWISE_MODULES:
            module.register_forward_pre_hook(_gather_inputs)
            module.register_forward_hook(_scatter_outputs)


def _inject_output_indices(
    layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    output_indices = get_call_state().output_indices
    trie = kwargs.get("trie")
    if output_indices is None or not isinstance(trie, TrieMetadata):
        return None
    return args, kwargs | {"trie": replace(trie, output_indices=output_indices)}


def _gather_inputs(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    output_indices = get_call_state().output_indices
    if output_indices is None:
        return None
    hidden = args[0]
    return hidden.index_select(1, output_indices.to(hidden.device)), *args[1:]


def _scatter_outputs(
    module: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]
) -> Tensor | tuple[Tensor, ...] | None:
    state = get_call_state()
    if state.output_indices is None:
        return None
    rows = output[0] if isinstance(output, tuple) else output
    full_output = rows.new_zeros(1, state.node_count, rows.shape[2])
    full_output.index_copy_(1, state.output_indices.to(rows.device), rows)
    return (full_output, *output[1:]) if isinstance(output, tuple) else full_output
