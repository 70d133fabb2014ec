"""Estimates a model's memory use and floating-point operations from the shapes of its weights."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from packtrain.model.introspection import (
    get_decoder_layers,
    get_embedding_weights,
    get_unsharded_shape,
    get_weight,
    list_head_parameters,
)
from packtrain.model.patches.activation_checkpointing import ActivationProfile


@dataclass(frozen=True)
class ParameterStats:
    """The parameter counts and sizes of the full model, regardless of sharding."""

    trainable_count: int
    trainable_bytes: int
    frozen_bytes: int
    max_trainable_numel: int
    """The number of elements in the largest trainable weight."""
    trainable_embedding_count: int
    head_spec: tuple[int, int, bool]
    """The vocabulary size, the hidden size, and whether the LM head is trainable."""

    @classmethod
    def from_model(
        cls,
        model: PreTrainedModel | PeftModel,
        quantized_weights: Collection[Tensor] = (),
        quantized_element_bytes: float = 0,
    ) -> "ParameterStats":
        """`quantized_weights` are not yet quantized, and are counted at `quantized_element_bytes` per element."""
        element_counts: dict[Tensor, int] = {
            weight: get_unsharded_shape(weight).numel() for weight in model.parameters()
        }
        byte_counts = {
            weight: count * (quantized_element_bytes if weight in quantized_weights else weight.element_size())
            for weight, count in element_counts.items()
        }
        trainable_weights = [weight for weight in element_counts if weight.requires_grad]
        trainable_bytes = int(sum(byte_counts[weight] for weight in trainable_weights))
        trainable_counts = [element_counts[weight] for weight in trainable_weights]
        trainable_embeddings = get_embedding_weights(model).intersection(trainable_weights)
        # A `PeftModel` forwards unknown attributes to the model that it wraps.
        base_model = cast(PreTrainedModel, model)
        vocabulary_size, hidden_size = get_unsharded_shape(get_weight(base_model.get_input_embeddings()))
        is_head_trainable = any(weight.requires_grad for weight in list_head_parameters(base_model))
        return cls(
            trainable_count=sum(trainable_counts),
            trainable_bytes=trainable_bytes,
            frozen_bytes=int(sum(byte_counts.values())) - trainable_bytes,
            max_trainable_numel=max(trainable_counts, default=0),
            trainable_embedding_count=sum(element_counts[weight] for weight in trainable_embeddings),
            head_spec=(vocabulary_size, hidden_size, is_head_trainable),
        )


class _Matmul(NamedTuple):
    in_features: int
    out_features: int
    use_count: int
    """The number of such matrices that each token is multiplied by: 1, or the number of experts per token."""
    is_trainable: bool


@dataclass(frozen=True)
class FlopCounter:
    """The multiply-accumulate operations (MACs) of one forward pass, in total and for trainable weights only."""

    macs_per_token: float
    trainable_macs_per_token: float
    macs_per_target: float
    trainable_macs_per_target: float
    macs_per_key: float
    """The MACs of attention in all layers, for one pair of query and key."""

    @classmethod
    def from_model(cls, model: PreTrainedModel) -> "FlopCounter":
        layers = _list_layers(model)
        layer_matmuls = [matmul for layer in layers for matmul in _list_matmuls(layer, model)]
        head_matmuls = _list_matmuls(model.get_output_embeddings() or nn.Identity(), model)[-1:]
        return cls(
            macs_per_token=_count_macs(layer_matmuls),
            trainable_macs_per_token=_count_macs(matmul for matmul in layer_matmuls if matmul.is_trainable),
            macs_per_target=_count_macs(head_matmuls),
            trainable_macs_per_target=_count_macs(matmul for matmul in head_matmuls if matmul.is_trainable),
            macs_per_key=2 * math.prod(get_attention_shape(model)) * len(layers),
        )

    def count_forward_flops(self, token_count: float, target_count: float, key_count: float) -> float:
        """Return the FLOPs of a forward pass. `key_count` is the number of attended keys, summed over all tokens."""
        return 2 * (
            self.macs_per_token * token_count + self.macs_per_target * target_count + self.macs_per_key * key_count
        )

    def count_training_flops(self, token_count: float, target_count: float, key_count: float) -> float:
        """Return the FLOPs of a forward and a backward pass, without recomputation."""
        gradient_macs = (
            self.trainable_macs_per_token * token_count
            + self.trainable_macs_per_target * target_count
            + self.macs_per_key * key_count
        )
        return 2 * self.count_forward_flops(token_count, target_count, key_count) + 2 * gradient_macs


def _count_macs(matmuls: Iterable[_Matmul]) -> int:
    return sum(matmul.in_features * matmul.out_features * matmul.use_count for matmul in matmuls)


def estimate_activation_profile(model: PreTrainedModel, element_bytes: int) -> ActivationProfile:
    """Estimate the result of `profile_activations` for activations of `element_bytes` bytes per element.

    A layer saves approximately the output of each matrix product, the inputs of its two norms and the attention output.
    """
    hidden_size = get_unsharded_shape(get_weight(model.get_input_embeddings()))[1]
    attention_width = math.prod(get_attention_shape(model))
    saved_elements = []
    for layer in _list_layers(model):
        matmuls = _list_matmuls(layer, model, include_adapters=False)
        output_elements = sum(matmul.out_features * matmul.use_count for matmul in matmuls)
        saved_elements.append(output_elements + 2 * hidden_size + attention_width)
    return ActivationProfile(
        [hidden_size * element_bytes] * len(saved_elements),
        [element_count * element_bytes for element_count in saved_elements],
        non_layer_bytes=hidden_size * (2 * element_bytes + 4),
    )


def _list_layers(model: PreTrainedModel) -> list[nn.Module]:
    return get_decoder_layers(model) or [model.get_decoder()]


def get_attention_shape(model: PreTrainedModel) -> tuple[int, int]:
    """Return the number of query heads and `head_dim` of the widest layer, or zeros for a model without attention."""
    config = model.config.get_text_config()
    shapes = [(0, 0)]
    for layer_config in config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]:
        if isinstance(head_count := getattr(layer_config, "num_attention_heads", None), int) and head_count:
            head_dim = getattr(layer_config, "head_dim", None) or getattr(layer_config, "hidden_size", 0) // head_count
            shapes.append((head_count, head_dim if isinstance(head_dim, int) else 0))
    return max(shapes, key=math.prod)


def _list_matmuls(root_module: nn.Module, model: PreTrainedModel, include_adapters: bool = True) -> list[_Matmul]:
    """Return the matrix products of the linear layers and stacked expert weights in `root_module`."""
    config_values = vars(model.config.get_text_config())
    expert_counts = (config_values.get(key) for key in ("num_experts_per_tok", "top_k_experts", "moe_topk"))
    experts_per_token = next(filter(None, expert_counts), None)
    matmuls = []
    for name, module in root_module.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and (include_adapters or "lora_" not in name):
            if isinstance(module, nn.Linear):
                matmuls.append(_Matmul(module.in_features, module.out_features, 1, module.weight.requires_grad))
            else:
                matmuls.append(_Matmul(module.nx, module.nf, 1, module.weight.requires_grad))
        elif isinstance(experts_per_token, int):
            for weight in module.parameters(recurse=False):
                # Stacked expert weights are [experts, out_features, in_features].
                if len(shape := get_unsharded_shape(weight)) == 3:
                    matmuls.append(_Matmul(shape[2], shape[1], experts_per_token, weight.requires_grad))
    return matmuls
