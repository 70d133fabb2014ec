"""The base class of the objectives whose loss is a mean over examples of their sequences' summed log-probabilities."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor

from packtrain.batching.batch import StepBatch
from packtrain.batching.dataloader import StepLoader
from packtrain.data.dataset import TokenizedDataset
from packtrain.objectives.base import ExampleMetadata, Objective, PackLoss
from packtrain.objectives.logprobs import LogprobComputer
from packtrain.objectives.metrics import MetricSums, sum_losses_by_dataset
from packtrain.objectives.outputs import ModelOutput, SequenceScores
from packtrain.objectives.registry import get_objective_spec


class PreferenceObjective[MetadataT: ExampleMetadata](Objective[MetadataT]):
    @abstractmethod
    def compute_example_losses(self, scores: SequenceScores, metadata: MetadataT) -> Tensor:
        """Return the loss of each example, as [examples]."""

    @abstractmethod
    def sum_rewards(self, scores: SequenceScores, metadata: MetadataT) -> MetricSums:
        """Return the reward metrics of the examples in `scores`."""

    @abstractmethod
    def build_evaluation_metadata(self, dataset: TokenizedDataset, scores: SequenceScores) -> MetadataT:
        """Return the metadata of every example in `dataset`. `scores` covers the branches of `get_scored_example`."""

    @override
    def get_normalizer(self, batch: StepBatch) -> float:
        return batch.example_count

    @override
    def compute_loss(self, output: ModelOutput, metadata: MetadataT) -> PackLoss:
        scores = output.sum_per_sequence(get_objective_spec(self.config).sequence_count)
        return PackLoss(self.compute_example_losses(scores, metadata).sum(), scores.values)

    @override
    def compute_metrics(
        self, batch: StepBatch, metadata: MetadataT, pack_values: Sequence[Tensor], logprob_computer: LogprobComputer
    ) -> MetricSums:
        scores = SequenceScores(logprob_computer.gather_example_values(batch, pack_values))
        example_losses = self.compute_example_losses(scores, metadata)
        dataset_sums = sum_losses_by_dataset(batch, example_losses, torch.ones(batch.example_count))
        return self.sum_rewards(scores, metadata) | dataset_sums

    @override
    def evaluate_dataset(self, loader: StepLoader, logprob_computer: LogprobComputer) -> MetricSums:
        spec = get_objective_spec(self.config)
        scores = logprob_computer.score_dataset(loader, spec.sequence_count + spec.auxiliary_sequence_count)
        metadata = self.build_evaluation_metadata(loader.dataset, scores)
        loss_sum = float(self.compute_example_losses(scores, metadata).sum())
        return {"loss": (loss_sum, len(loader.dataset)), **self.sum_rewards(scores, metadata)}
