"""Makes an optimizer update bf16 weights in fp32 and round the results stochastically."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packtrain.ops.dispatch import is_kernel_enabled
from packtrain.ops.rounding import round_stochastically
from packtrain.training.optimizers.muon import MuonWithAdamW


def add_stochastic_rounding(base_class: type[torch.optim.Optimizer], seed: int) -> type[torch.optim.Optimizer]:
    """Return a subclass that steps each weight in fp32, one at a time, and rounds it back stochastically.

    bf16 has 8 significant bits, so rounding to nearest drops any update below 1/512 of its weight. torch's optimizers
    also hold their moments in the weight's type, where a decay of 0.999 is lost too, so those are rounded the same way.
    Memory stays that of plain bf16 training, plus one weight with its gradient and moments in fp32. With Triton,
    AdamW does the same for all weights in one pass, and takes no extra memory.
    """
    rounds_moments = base_class.__module__.startswith("torch.optim") or base_class is MuonWithAdamW

    class StochasticRoundingOptimizer(base_class):  # type: ignore[valid-type, misc]
        param_groups: list[dict[str, Any]]
        state: dict[Tensor, dict[str, Any]]

        @torch.no_grad()
        def step(self, closure: None = None) -> None:
            groups = self.param_groups
            state = self.state
            # The count is stored in a parameter group, so that it is saved and restored with the optimizer.
            groups[0]["rounding_step"] = groups[0].get("rounding_step", 0) + 1
            rng = np.random.default_rng([seed, groups[0]["rounding_step"]])
            try:
                for group in groups:
                    weights = [weight for weight in group["params"] if weight.grad is not None]
                    if base_class is torch.optim.AdamW and is_kernel_enabled("triton.adamw"):
                        weights = _step_fused_adamw(weights, group, state, rng)
                    for weight in weights:
                        state[weight] = self._step_parameter(weight, group, state[weight], rng)
            finally:
                self.param_groups = groups
                self.state = state

        def load_state_dict(self, state_dict: dict[str, Any]) -> None:
            """Load `state_dict`, keeping fp32 state that torch would cast to the weight's dtype."""
            super().load_state_dict(state_dict)
            weights = [weight for group in self.param_groups for weight in group["params"]]
            for index, saved_state in state_dict["state"].items():
                state = self.state[weights[index]]
                for key, value in saved_state.items():
                    if isinstance(value, Tensor) and not rounds_moments and state[key].dtype != value.dtype:
                        state[key] = value.to(state[key].device)

        def _step_parameter(
            self, weight: Tensor, group: dict[str, Any], parameter_state: dict[str, Any], rng: np.random.Generator
        ) -> dict[str, Any]:
            """Step the base optimizer on an fp32 copy of `weight`, round it back, and return its new state."""

            def is_moment(key: str, value: object) -> bool:
                return rounds_moments and key != "step" and isinstance(value, Tensor)

            def round_tensor(value: Tensor) -> Tensor:
                return round_stochastically(value, int(rng.integers(1 << 16))) if needs_rounding else value

            needs_rounding = weight.dtype == torch.bfloat16
            fp32_weight = weight.detach().float()
            assert weight.grad is not None
            fp32_weight.grad = weight.grad.float()
            # The bitsandbytes wrapper identifies embeddings through this attribute.
            vars(fp32_weight)["original"] = weight
            self.param_groups = [{**group, "params": [fp32_weight]}]
            self.state = defaultdict(dict)
            self.state[fp32_weight] = {
                key: value.float() if is_moment(key, value) else value for key, value in parameter_state.items()
            }
            super().step()
            weight.copy_(round_tensor(fp32_weight))
            return {
                key: round_tensor(value) if is_moment(key, value) else value
                for key, value in self.state[fp32_weight].items()
            }

    return StochasticRoundingOptimizer


def _step_fused_adamw(
    weights: list[Tensor], group: dict[str, Any], state: dict[Tensor, dict[str, Any]], rng: np.random.Generator
) -> list[Tensor]:
    """Update those of `weights` that the AdamW kernel takes, with torch's own state keys, and return the others."""
    from packtrain.ops.triton.adamw import ALIGNMENT_BYTES, can_use_adamw_kernel, step_adamw

    remaining_weights = []
    tensors_by_device = defaultdict(list)
    for weight in weights:
        if weight.data_ptr() % ALIGNMENT_BYTES:
            # A weight that is memory-mapped from a checkpoint must use the same kernel as in the run that saved it.
            weight.data = weight.data.clone()
        if not state[weight] and can_use_adamw_kernel(weight):
            step = torch.zeros((), device=weight.device if group["fused"] else "cpu")
            state[weight] = {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
        tensors: list[Any] = [weight, weight.grad, state[weight].get("exp_avg"), state[weight].get("exp_avg_sq")]
        if all(map(can_use_adamw_kernel, tensors)):
            tensors_by_device[weight.device].append(tensors)
        else:
            remaining_weights.append(weight)
    for tensor_groups in tensors_by_device.values():
        steps = [state[tensors[0]]["step"] for tensors in tensor_groups]
        torch._foreach_add_(steps, 1)
        noise_seeds = rng.integers(1 << 16, size=(len(tensor_groups), 3))
        step_adamw(tensor_groups, torch.stack(steps).cpu().double().numpy(), noise_seeds, group)
    return remaining_weights
