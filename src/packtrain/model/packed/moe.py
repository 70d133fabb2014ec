"""Adds the router's auxiliary load-balancing loss for a mixture of experts."""

from collections.abc import Callable, Sequence
from importlib import import_module

from torch import Tensor
from transformers import PreTrainedModel

from packtrain.errors import UserError

_ROUTER_ATTRIBUTES = ("num_experts", "num_experts_per_tok", "router_aux_loss_coef")


def has_router_aux_loss(model: PreTrainedModel) -> bool:
    """Return whether the config of `model` sets `output_router_logits`, which enables the loss in transformers too."""
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def check_router_aux_loss(model: PreTrainedModel, is_supervised: bool) -> None:
    """Raise UserError if `model` requests an auxiliary loss that this run cannot compute."""
    if not has_router_aux_loss(model):
        return
    hint = "Set model_config: {output_router_logits: false}."
    if not is_supervised:
        raise UserError(f"the router's auxiliary loss is for supervised training only. {hint}", "base_model")
    has_router_attributes = all(hasattr(model, name) for name in _ROUTER_ATTRIBUTES)
    if not (has_router_attributes and _find_loss_function(model)):
        raise UserError(f"the auxiliary loss of {type(model).__name__} is not supported. {hint}", "base_model")


def add_router_aux_gradient(logprobs: Tensor, model: PreTrainedModel, router_logits: Sequence[Tensor]) -> Tensor:
    """Return the values of `logprobs` with a gradient that adds the pack's auxiliary loss once for each target."""
    loss_function = _find_loss_function(model)
    assert loss_function, "check_router_aux_loss rejects a model without load_balancing_loss_func"
    expert_count, experts_per_token, coefficient = (getattr(model, name) for name in _ROUTER_ATTRIBUTES)
    loss = loss_function(tuple(router_logits), expert_count, experts_per_token).to(logprobs.device)
    return logprobs - coefficient * (loss - loss.detach())


def _find_loss_function(model: PreTrainedModel) -> Callable[..., Tensor] | None:
    """Each family defines `load_balancing_loss_func` in its own modeling module."""
    return getattr(import_module(type(model).__module__), "load_balancing_loss_func", None)
