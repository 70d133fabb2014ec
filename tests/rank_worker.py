"""Runs one rank of a distributed launch, which trains each config named on its command line in turn.

accelerate enables FSDP only on accelerators, though torch's FSDP2 runs on a CPU. `allow_fsdp_on_cpu` skips that check.
"""

import gc
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch.optim.optimizer import register_optimizer_step_pre_hook

import packtrain
import packtrain.training.builder
from packtrain.objectives.sft import SFTObjective
from packtrain.training.strategies import DistributedStrategy

original_init = AcceleratorState.__init__
original_attach = DistributedStrategy.attach_wrapped_model


def allow_fsdp_on_cpu(self, *args, fsdp_plugin=None, **kwargs):
    original_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin and self.distributed_type == DistributedType.MULTI_CPU:
        self.distributed_type = DistributedType.FSDP
        self.fsdp_plugin = fsdp_plugin
        if self._mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(self._mixed_precision)


def check_wrapped_model(self, wrapped_model):
    original_attach(self, wrapped_model)
    config = self.spec.config
    if self.spec.uses_ddp and self.model.config.model_type == "llama":
        # Llama uses every parameter, so only `ddp_find_unused_parameters` enables the search.
        assert wrapped_model.find_unused_parameters == config.ddp_find_unused_parameters
    if self.spec.strategy == "fsdp" and config.quantization:
        check_quantized_shards(self.model, self.spec.topology.world_size)


def check_quantized_shards(model, world_size):
    """Assert that each quantized weight is sharded, and is stored as uint8, which a device copy cannot alter."""
    for name, weight in model.named_parameters():
        if name.endswith("base_layer.weight"):
            assert weight.dtype == torch.uint8, name
            assert torch.__version__ < "2.12" or weight.to_local().numel() * world_size == weight.numel()


def check_non_finite_gradient(config):
    """Assert that every rank stops before the optimizer step if the loss is finite and rank 1's gradient is not."""
    compute_loss = SFTObjective.compute_loss
    optimizer_steps = []

    def corrupt_gradient(self, output, metadata):
        if torch.distributed.get_rank() == 1:
            output.logprobs.register_hook(lambda gradient: gradient * torch.inf)
        return compute_loss(self, output, metadata)

    def record_step(optimizer, *arguments):
        # DeepSpeed allocates the optimizer's state with a step on zeros.
        gradients = [
            parameter.grad
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        optimizer_steps.extend(gradient for gradient in gradients if gradient.any())

    with (
        patch.object(SFTObjective, "compute_loss", corrupt_gradient),
        register_optimizer_step_pre_hook(record_step),
        pytest.raises(packtrain.RunError, match="the gradient of step 1 is not finite"),
    ):
        packtrain.train(config)
    assert optimizer_steps == []


if __name__ == "__main__":
    DistributedStrategy.attach_wrapped_model = check_wrapped_model
    AcceleratorState.__init__ = allow_fsdp_on_cpu
    # Each run triggers full garbage collections, which would scan the libraries' objects.
    gc.freeze()
    try:
        for config in sys.argv[1:]:
            if Path(config).name.startswith("non-finite"):
                check_non_finite_gradient(config)
            else:
                packtrain.train(config)
    except packtrain.Stopped as interrupt:
        sys.exit(128 + interrupt.signal_number)
