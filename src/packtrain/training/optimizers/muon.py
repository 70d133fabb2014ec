"""torch's Muon for the hidden layers' matrices and torch's AdamW for all other weights, as one optimizer."""

from collections.abc import Collection
from typing import Any, override

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from packtrain.model.introspection import get_embedding_weights


def find_hidden_matrices(model: PreTrainedModel | PeftModel) -> set[Tensor]:
    """Return the 2-D weights and the 3-D stacks of expert matrices, without the embeddings and the head."""
    excluded_weights = get_embedding_weights(model)
    for module in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        excluded_weights.update(module.parameters())
    return {
        weight
        for name, weight in model.named_parameters()
        if weight not in excluded_weights
        and not name.endswith("bias")
        and (weight.ndim == 2 or (weight.ndim == 3 and ".experts." in name))
    }


class MuonWithAdamW(torch.optim.Optimizer):
    """Holds the parameter groups and the state, so that schedules and checkpoints see a single optimizer.

    Each step runs temporary torch optimizers on that state. `matrices` are the weights that Muon updates.
    """

    def __init__(
        self,
        params: list[dict[str, Any]],
        matrices: Collection[Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        **muon_arguments: Any,
    ) -> None:
        groups = [
            {**group, "use_muon": use_muon, "params": weights}
            for group in params
            for use_muon in (True, False)
            if (weights := [weight for weight in group["params"] if (weight in matrices) == use_muon])
        ]
        self.muon_arguments = {"adjust_lr_fn": "match_rms_adamw", **muon_arguments}
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})

    @override
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights and group["use_muon"]:
                self._step_muon(weights, group)
            elif weights:
                adamw = torch.optim.AdamW(weights, group["lr"], group["betas"], group["eps"], group["weight_decay"])
                adamw.state = self.state
                adamw.step()

    def _step_muon(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Step torch's Muon, which accepts only 2-D weights, on views of each matrix, its gradient and its momentum."""
        matrix_states = {}
        for weight in weights:
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            tensors: tuple[Any, ...] = (weight.detach(), weight.grad, self.state[weight]["momentum_buffer"])
            matrix_views = zip(*tensors, strict=True) if weight.ndim == 3 else [tensors]
            for matrix, gradient, momentum in matrix_views:
                matrix.grad = gradient
                matrix_states[matrix] = {"momentum_buffer": momentum}
        muon = torch.optim.Muon(list(matrix_states), group["lr"], group["weight_decay"], **self.muon_arguments)
        muon.state.update(matrix_states)
        muon.step()
