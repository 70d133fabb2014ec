"""Selects one of Trainer's optimizers or Muon, and adds LoRA+, paging after a resume, and stochastic rounding."""

from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from packtrain.config.normalize import RunSpec
from packtrain.errors import require_extra
from packtrain.model.introspection import get_embedding_weights
from packtrain.training.optimizers.muon import MuonWithAdamW, find_hidden_matrices
from packtrain.training.optimizers.stochastic_rounding import add_stochastic_rounding


def get_optimizer_class_and_kwargs(
    spec: RunSpec, arguments: TrainingArguments, model: PreTrainedModel | PeftModel
) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """Return the value of Trainer's `optimizer_cls_and_kwargs` argument."""
    config = spec.config
    if config.uses_torchao:
        require_extra("torchao", "torchao", "optimizer")
    optimizer_class, optimizer_kwargs = Trainer.get_optimizer_cls_and_kwargs(arguments)
    optimizer_kwargs |= config.optimizer_arguments
    if "beta3" in optimizer_kwargs:
        optimizer_kwargs["betas"] = (*optimizer_kwargs["betas"][:2], optimizer_kwargs.pop("beta3"))
    if config.optimizer == "muon":
        optimizer_class = MuonWithAdamW
        optimizer_kwargs["matrices"] = find_hidden_matrices(model)
    if config.uses_torchao:
        return optimizer_class, optimizer_kwargs | {"bf16_stochastic_round": spec.uses_stochastic_rounding}
    if config.uses_bitsandbytes_optimizer:
        optimizer_class = _wrap_bnb_optimizer(optimizer_class, get_embedding_weights(model))
    if spec.uses_stochastic_rounding:
        optimizer_class = add_stochastic_rounding(optimizer_class, config.seed)
    return optimizer_class, optimizer_kwargs


def _wrap_bnb_optimizer(
    base_class: type[torch.optim.Optimizer], embedding_parameters: set[Tensor]
) -> type[torch.optim.Optimizer]:
    """Return a subclass of the bitsandbytes optimizer `base_class` with 32-bit state for `embedding_parameters`."""

    class BnbOptimizerWrapper(base_class):  # type: ignore[valid-type, misc]
        def get_config(self, group_index: int, index: int, group: dict[str, Any]) -> dict[str, Any]:
            """Use 32 bits for embeddings, whose moments vary too much for 8.

            Trainer's own rule does not match the fp32 copy of a weight that stochastic rounding steps.
            """
            parameter_config = super().get_config(group_index, index, group)
            weight = group["params"][index]
            if getattr(weight, "original", weight) in embedding_parameters:
                return parameter_config | {"optim_bits": 32}
            return parameter_config

        def load_state_dict(self, state_dict: dict[str, Any]) -> None:
            """Load paged moments into paged buffers. bitsandbytes uses plain GPU memory, then aborts on paging."""
            super().load_state_dict(state_dict, move_to_device=False)
            for weight, state in self.state.items():
                for key, value in state.items():
                    if key in ("state1", "state2"):
                        state[key] = self.get_state_buffer(weight.detach().expand_as(value), value.dtype).copy_(value)
                    elif isinstance(value, Tensor):
                        state[key] = value.to(weight.device)

    return BnbOptimizerWrapper


def apply_loraplus(optimizer: torch.optim.Optimizer, model: nn.Module, lr_ratio: float) -> None:
    """Apply LoRA+: move each `lora_B` weight into a parameter group with `lr_ratio` times the learning rate."""
    lora_b_weights = {weight for name, weight in model.named_parameters() if "lora_B" in name}
    for group in list(optimizer.param_groups):
        if group_lora_b_weights := [weight for weight in group["params"] if weight in lora_b_weights]:
            group["params"] = [weight for weight in group["params"] if weight not in lora_b_weights]
            optimizer.add_param_group({**group, "params": group_lora_b_weights, "lr": group["lr"] * lr_ratio})
