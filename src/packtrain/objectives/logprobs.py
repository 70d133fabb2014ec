"""Scores examples without gradients over all ranks, for evaluation, the reference pass and KTO's KL estimate."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from packtrain.batching.batch import StepBatch
from packtrain.batching.dataloader import StepLoader, build_eval_loader
from packtrain.config.normalize import RunSpec
from packtrain.data.dataset import TokenizedDataset
from packtrain.model.packed.causal_lm import ForwardConfig, PackedBatch
from packtrain.objectives.outputs import ModelOutput, SequenceScores
from packtrain.runtime.distributed import DistributedContext


@dataclass(frozen=True)
class LogprobComputer:
    """Runs `model` in evaluation mode. All ranks call its methods together, and get equal float64 CPU tensors."""

    spec: RunSpec
    model: nn.Module
    """In training, this is the model as wrapped by the distributed strategy."""
    forward_config: ForwardConfig
    device: torch.device | str
    dist_context: DistributedContext
    allow_interrupt: Callable[[], AbstractContextManager[None]] = nullcontext
    """Returns a context in which a stop signal may abort the pack."""

    def build_loader(self, dataset: TokenizedDataset) -> StepLoader:
        """Return a loader that makes one pass over `dataset` in packs that suit the model."""
        return build_eval_loader(self.spec, self.forward_config, dataset)

    @torch.no_grad()
    def score_batch(self, batch: StepBatch, sequence_count: int) -> SequenceScores:
        """Return the scores of the examples in `batch`, each of which has `sequence_count` sequences."""
        self.model.eval()
        weights_version = object()
        pack_values = []
        for pack in batch.packs:
            with self.allow_interrupt():
                packed_batch = PackedBatch.from_pack(pack, self.device, weights_version)
                logprobs, is_top1 = self.model(pack=packed_batch, return_top1=True).unbind(1)
                batch.launch_event.set()
                output = ModelOutput.from_pack(packed_batch, logprobs, is_top1)
                pack_values.append(output.sum_per_sequence(sequence_count).values)
        return SequenceScores(self.gather_example_values(batch, pack_values))

    def score_dataset(self, loader: StepLoader, sequence_count: int) -> SequenceScores:
        """Return the scores of all examples of `loader`, in the order of its dataset."""
        values = torch.zeros(len(loader.dataset), sequence_count, 3, dtype=torch.float64)
        for batch in loader.iter_batches():
            values[batch.example_indices.tolist()] = self.score_batch(batch, sequence_count).values
        return SequenceScores(values)

    def gather_example_values(self, batch: StepBatch, pack_values: Sequence[Tensor]) -> Tensor:
        """Combine one [pack examples, ...] tensor per local pack into [batch examples, ...] over all ranks."""
        local_values = torch.cat(list(pack_values)).cpu().double()
        local_indices = [index for indices in batch.pack_example_indices for index in indices]
        batch_values = local_values.new_zeros(batch.example_count, *local_values.shape[1:])
        batch_values[local_indices] = local_values
        return self.dist_context.all_reduce_sum_tensor(batch_values)
