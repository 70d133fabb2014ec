"""Runs packs forward and backward through the wrapped model and accumulates their gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from packtrain.batching.batch import StepBatch
from packtrain.config.normalize import RunSpec
from packtrain.model.introspection import cache_parameters
from packtrain.model.loading import LoadedModel
from packtrain.model.packed.causal_lm import PackedBatch
from packtrain.objectives.base import ExampleMetadata, Objective
from packtrain.objectives.outputs import ModelOutput
from packtrain.packing.trie import Pack
from packtrain.training.strategies import DistributedStrategy

# Maps a pack's index within its step and the model's output for that pack to a scalar loss.
PackLossFunction = Callable[[int, ModelOutput], Tensor]


class StepResult(NamedTuple):
    local_loss: Tensor
    """This rank's share of the step's normalized loss."""
    pack_values: list[Tensor]
    """The detached `PackLoss.example_values` of each local pack."""


def _compute_dry_run_loss(pack_index: int, output: ModelOutput) -> Tensor:
    return -output.logprobs.sum()


class StepExecutor:
    def __init__(
        self,
        spec: RunSpec,
        loaded_model: LoadedModel,
        wrapped_model: nn.Module,
        device: torch.device,
        objective: Objective,
        strategy: DistributedStrategy,
        allow_interrupt: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`wrapped_model` is `loaded_model.model` as wrapped by `strategy`."""
        self.spec = spec
        self.model = loaded_model.model
        self.base_model = loaded_model.base_model
        self.wrapped_model = wrapped_model
        self.device = device
        self.objective = objective
        self.strategy = strategy
        self.allow_interrupt = allow_interrupt

    def setup(self) -> None:
        """Prepare the model for training passes. No parameter may be added or replaced afterwards."""
        self._set_training_mode()
        if not self.spec.has_sharded_gradients:
            cache_parameters(self.model)
            cache_parameters(self.wrapped_model)

    def compute_gradients(self, batch: StepBatch, metadata: ExampleMetadata) -> StepResult:
        """Set the parameters' gradients to those of the objective's normalized loss on `batch`.

        The result does not depend on earlier calls, so a step can be aborted and run again.
        """
        self._set_training_mode()
        self.model.zero_grad()
        # With a seed per step and rank, dropout does not depend on how many random numbers were drawn before.
        seed_sequence = np.random.SeedSequence([self.spec.config.seed, batch.index, self.spec.topology.rank])
        torch.manual_seed(seed_sequence.generate_state(1)[0])
        pack_metadata = metadata.split_by_pack(batch, self.device)
        pack_values = []

        def compute_pack_loss(pack_index: int, output: ModelOutput) -> Tensor:
            batch.launch_event.set()
            pack_loss = self.objective.compute_loss(output, pack_metadata[pack_index])
            pack_values.append(pack_loss.example_values.detach())
            return pack_loss.loss_sum.float()

        loss_weight = 1 / self.objective.get_normalizer(batch)
        local_loss = self.accumulate_gradients(
            batch.packs, loss_weight, ends_step=True, loss_function=compute_pack_loss
        )
        return StepResult(local_loss, pack_values)

    def accumulate_gradients(
        self,
        packs: Sequence[Pack],
        loss_weight: float,
        *,
        ends_step: bool,
        loss_function: PackLossFunction = _compute_dry_run_loss,
    ) -> Tensor:
        """Add the gradient of `loss_weight` times the summed loss of `packs`, and return that product.

        If `ends_step` is true, the last pack synchronizes the gradients, and a stop signal may abort any pack.
        """
        weights_version = object()
        packed_batches = [PackedBatch.from_pack(pack, self.device, weights_version) for pack in packs]
        total_loss = torch.zeros((), device=self.device)
        for pack_index, pack in enumerate(packed_batches):
            is_last_pack = ends_step and pack is packed_batches[-1]
            interrupt_context = self.allow_interrupt() if ends_step else nullcontext()
            sync_context = nullcontext() if is_last_pack else self.strategy.skip_gradient_sync()
            with interrupt_context, sync_context:
                output = ModelOutput.from_pack(pack, self.compute_logprobs(pack))
                loss = loss_function(pack_index, output) * loss_weight
                # Every strategy averages the gradients over the ranks, and the loss is a sum over them.
                self.strategy.backward(loss * self.spec.topology.world_size, is_last_pack)
            total_loss += loss.detach()
        return total_loss

    def compute_logprobs(self, pack: PackedBatch) -> Tensor:
        """Return the differentiable log-probabilities of the targets of `pack` as [targets]."""
        return self.wrapped_model(pack=pack, is_mean_loss=self.objective.has_uniform_token_weights)

    @contextmanager
    def discard_gradients(self) -> Iterator[None]:
        """Clear the gradients before and after passes that are not part of a step."""
        self.model.zero_grad()
        try:
            yield
        finally:
            self.model.zero_grad()

    def _set_training_mode(self) -> None:
        # `train` traverses every module, so it is called only when needed.
        if not (self.wrapped_model.training and self.model.training and self.base_model.training):
            self.wrapped_model.train()
