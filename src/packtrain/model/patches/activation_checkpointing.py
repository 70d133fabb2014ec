"""Configures activation checkpointing, and measures the activation memory of a pack with and without it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from packtrain.model.call_state import create_checkpoint_contexts
from packtrain.model.introspection import get_decoder_layers

# A layer's backward pass allocates temporaries of about this many times the bytes that its forward pass saved.
_BACKWARD_MEMORY_FACTOR = 2


@dataclass
class ActivationProfile:
    """The activation memory of a model, in bytes per computed token."""

    layer_input_bytes: list[float] = field(default_factory=list)
    """What each layer saves for the backward pass when it is checkpointed."""
    layer_saved_bytes: list[float] = field(default_factory=list)
    """What each layer saves when it is not checkpointed."""
    non_layer_bytes: float = 0

    def estimate_peak_bytes(self, token_count: int, checkpointed_layers: int, is_offloaded: bool = False) -> int:
        """Return the peak for `token_count` tokens when the first `checkpointed_layers` layers are checkpointed.

        With `is_offloaded`, the inputs of those layers are in host memory and are not counted.
        """
        max_layer_bytes = max(self.layer_saved_bytes, default=0)
        input_bytes = 0 if is_offloaded else sum(self.layer_input_bytes[:checkpointed_layers])
        post_forward_bytes = (
            sum(self.layer_saved_bytes[checkpointed_layers:]) + _BACKWARD_MEMORY_FACTOR * self.non_layer_bytes
        )
        # The later layers, the final norm and the head free their tensors before any layer is recomputed.
        allocated_bytes = input_bytes + max(post_forward_bytes, max_layer_bytes)
        # The last layer also saves copies of its supervised rows, which add no temporaries to its backward pass.
        temporary_bytes = _BACKWARD_MEMORY_FACTOR * max(self.layer_saved_bytes[:-1], default=max_layer_bytes)
        return int(token_count * (allocated_bytes + temporary_bytes))


@contextmanager
def profile_activations(model: PreTrainedModel, token_count: int) -> Iterator[ActivationProfile]:
    """Measure the tensors that autograd saves during one forward pass over `token_count` tokens.

    Run that pass inside the context, without activation checkpointing.
    """
    profile = ActivationProfile()
    seen_addresses: set[int] = set()
    is_in_layer = False

    def enter_layer(layer: nn.Module, args: tuple[object, ...]) -> None:
        nonlocal is_in_layer
        is_in_layer = True
        input_bytes = args[0].nbytes if args and isinstance(args[0], Tensor) else 0
        profile.layer_input_bytes.append(input_bytes / token_count)
        profile.layer_saved_bytes.append(0)

    def exit_layer(*_: object) -> None:
        nonlocal is_in_layer
        is_in_layer = False

    def record_saved_tensor(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        is_parameter = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        if not is_parameter and storage.data_ptr() not in seen_addresses:
            seen_addresses.add(storage.data_ptr())
            if is_in_layer:
                profile.layer_saved_bytes[-1] += storage.nbytes() / token_count
            else:
                profile.non_layer_bytes += storage.nbytes() / token_count
        return tensor

    with ExitStack() as hooks, torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        for layer in get_decoder_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(enter_layer))
            hooks.enter_context(layer.register_forward_hook(exit_layer))
        yield profile


def configure_activation_checkpointing(model: PreTrainedModel, layer_count: int, offload: bool = False) -> None:
    """Checkpoint the first `layer_count` decoder layers. With `offload`, their inputs are kept in host memory."""
    if layer_count:
        checkpoint_kwargs = {"use_reentrant": False, "context_fn": create_checkpoint_contexts}
        model.activation_checkpointing_enable(checkpoint_kwargs, offload=offload)
        # Only reentrant checkpointing needs gradients for the output of frozen embeddings.
        model.disable_input_require_grads()
    for index, layer in enumerate(get_decoder_layers(model)):
        cast(GradientCheckpointingLayer, layer).gradient_checkpointing = index < layer_count
