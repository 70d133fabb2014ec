"""The interface between a loss and the trainer, and the factory that creates a config's objective."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from packtrain.batching.batch import StepBatch
from packtrain.batching.dataloader import StepLoader
from packtrain.batching.source import BatchSource
from packtrain.branch import Example, Indices
from packtrain.config.schema.root import Config
from packtrain.data.dataset import TokenizedDataset
from packtrain.objectives.logprobs import LogprobComputer
from packtrain.objectives.metrics import MetricSums
from packtrain.objectives.outputs import ModelOutput, get_accumulation_dtype
from packtrain.objectives.reference import ReferenceProvider
from packtrain.objectives.registry import get_objective_spec


@dataclass(frozen=True)
class ExampleMetadata:
    """The inputs of a loss besides the model's output. Subclasses add fields; each tensor field is [examples, ...]."""

    def split_by_pack(self, batch: StepBatch, device: torch.device | str) -> list[Self]:
        """Return, for each local pack of `batch`, a copy whose tensors hold that pack's examples on `device`."""
        float_dtype = get_accumulation_dtype(device)
        tensors: dict[str, Any] = {
            name: value.to(device, float_dtype if value.is_floating_point() else value.dtype)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return [
            replace(self, **{name: tensor[indices] for name, tensor in tensors.items()})
            for indices in batch.pack_example_indices
        ]


class PackLoss(NamedTuple):
    loss_sum: Tensor
    """The scalar loss of one pack, before division by the normalizer."""
    example_values: Tensor
    """[pack examples, ...] Values that are detached and passed to `Objective.compute_metrics`."""


class Objective[MetadataT: ExampleMetadata](ABC):
    """A loss over per-token log-probabilities, with its metrics.

    In each step, every rank calls `prepare_batch` and `get_normalizer`, then `compute_loss` for each of its packs,
    then `compute_metrics`. The step's loss is the sum of `loss_sum` over all packs and ranks, divided once by the
    normalizer, so the gradient does not depend on how the examples were packed.
    """

    has_uniform_token_weights: ClassVar[bool] = False
    """Whether `loss_sum` weights all target tokens equally, which lets the head compute its gradient in one pass."""

    def __init__(self, config: Config, reference: ReferenceProvider | None) -> None:
        self.config = config
        self.reference = reference

    @abstractmethod
    def prepare_batch(self, batch: StepBatch, logprob_computer: LogprobComputer) -> MetadataT:
        """Return the metadata of all examples in `batch`. This may run passes without gradients."""

    @abstractmethod
    def get_normalizer(self, batch: StepBatch) -> float:
        """Return the divisor of the step's summed loss, counted over all ranks."""

    @abstractmethod
    def compute_loss(self, output: ModelOutput, metadata: MetadataT) -> PackLoss:
        """Return the loss of one pack. `metadata` holds that pack's examples, on the device.

        A step that runs out of memory is retried, so this must have no side effects.
        """

    @abstractmethod
    def compute_metrics(
        self, batch: StepBatch, metadata: MetadataT, pack_values: Sequence[Tensor], logprob_computer: LogprobComputer
    ) -> MetricSums:
        """Return the step's metrics over all ranks. `pack_values` has the `example_values` of each local pack."""

    @abstractmethod
    def evaluate_dataset(self, loader: StepLoader, logprob_computer: LogprobComputer) -> MetricSums:
        """Return the metrics of the dataset of `loader`, including `loss`."""

    def derive_metrics(self, metric_means: Mapping[str, float]) -> dict[str, float]:
        """Return the further metrics that `packtrain evaluate` reports as functions of a dataset's `metric_means`."""
        return {}

    def create_batch_source(self, loader: StepLoader, model: nn.Module) -> BatchSource:
        """Return the source of the training batches. Override this to generate batches with `model`."""
        return loader

    def get_scored_example(self, dataset: TokenizedDataset, index: int) -> Example:
        """Return the branches that evaluation and the reference pass score for `dataset[index]`."""
        return dataset[index]

    def build_scoring_loader(self, dataset: TokenizedDataset, logprob_computer: LogprobComputer) -> StepLoader:
        """Return a loader that makes one pass over `dataset` with the branches of `get_scored_example`."""
        return replace(logprob_computer.build_loader(dataset), get_example=self.get_scored_example)

    def register_dataset(self, dataset: TokenizedDataset, example_indices: Indices) -> None:
        """Declare, before `setup`, that the run uses `dataset` at `example_indices`, which may repeat."""
        if self.reference:
            self.reference.register_dataset(dataset, np.unique(example_indices))

    def setup(self, logprob_computer: LogprobComputer) -> None:
        """Compute what depends on the initial weights. Every rank calls this before the first update."""
        if self.reference:
            self.reference.setup(logprob_computer, lambda dataset: self.build_scoring_loader(dataset, logprob_computer))

    def save_state(self, checkpoint_directory: Path) -> None:
        """Write what a resumed run cannot recompute. Only rank 0 calls this."""
        if self.reference:
            self.reference.save_state(checkpoint_directory)


def create_objective(config: Config, reference: ReferenceProvider | None) -> Objective:
    """Instantiate the objective that the registry names for `config`."""
    objective_class = pkgutil.resolve_name(get_objective_spec(config).class_path)
    return objective_class(config, reference)
