"""Finds the submodules and weights of any transformers model."""

from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


def get_decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def get_transformers_class_name(module: nn.Module) -> str | None:
    """Return the class name of `module`, or None for a class from remote code, which may reuse a known name."""
    module_class = type(module)
    return module_class.__name__ if module_class.__module__.startswith("transformers.models.") else None


def cache_parameters(model: nn.Module) -> None:
    """Make `model.parameters()` return a stored list. No parameter may be added or replaced afterwards.

    Trainer lists them several times between two steps, and a GPU idles for milliseconds during each traversal.
    """
    parameter_lists = {recurse: list(model.parameters(recurse)) for recurse in (False, True)}
    vars(model)["parameters"] = lambda recurse=True: iter(parameter_lists[recurse])


def get_weight(module: nn.Module) -> nn.Parameter:
    """Return `module.weight`, which torch annotates as a tensor or a module."""
    return cast(nn.Parameter, module.weight)


def get_embedding_weights(model: nn.Module) -> set[Tensor]:
    return {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}


def list_head_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    head = model.get_output_embeddings()
    return [] if head is None else list(head.parameters())


def is_multimodal(model: PreTrainedModel) -> bool:
    """Return whether `model` has components other than its text decoder, such as a vision encoder."""
    return model.config.get_text_config() is not model.config


def has_tied_head(model: PreTrainedModel) -> bool:
    """Return whether the LM head and the input embeddings share one weight, regardless of the model's config."""
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def untie_config(model: PreTrainedModel) -> None:
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False


def get_unsharded_shape(weight: Tensor) -> torch.Size:
    """Return the full shape of `weight`. Under ZeRO-3, `weight.shape` is empty."""
    return torch.Size(getattr(weight, "ds_shape", weight.shape))
