"""Supervised fine-tuning: the mean negative log-likelihood of the supervised tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import override

from torch import Tensor

from packtrain.batching.batch import StepBatch
from packtrain.batching.dataloader import StepLoader
from packtrain.objectives.base import ExampleMetadata, Objective, PackLoss
from packtrain.objectives.logprobs import LogprobComputer
from packtrain.objectives.metrics import MetricSums, sum_losses_by_dataset
from packtrain.objectives.outputs import ModelOutput, SequenceScores

# `math.exp` overflows slightly above this.
_MAX_LOG_PERPLEXITY = 700


class SFTObjective(Objective[ExampleMetadata]):
    has_uniform_token_weights = True

    @override
    def prepare_batch(self, batch: StepBatch, logprob_computer: LogprobComputer) -> ExampleMetadata:
        return ExampleMetadata()

    @override
    def get_normalizer(self, batch: StepBatch) -> float:
        return batch.supervised_token_count

    @override
    def compute_loss(self, output: ModelOutput, metadata: ExampleMetadata) -> PackLoss:
        scores = output.sum_per_sequence(1)
        return PackLoss(_compute_example_losses(scores).sum(), scores.values)

    @override
    def compute_metrics(
        self,
        batch: StepBatch,
        metadata: ExampleMetadata,
        pack_values: Sequence[Tensor],
        logprob_computer: LogprobComputer,
    ) -> MetricSums:
        if len(batch.dataset.cached_datasets) == 1:
            # There is no per-dataset loss to report, so the device copy and the collective are skipped.
            return {}
        scores = SequenceScores(logprob_computer.gather_example_values(batch, pack_values))
        return sum_losses_by_dataset(batch, _compute_example_losses(scores), scores.lengths[:, 0])

    @override
    def evaluate_dataset(self, loader: StepLoader, logprob_computer: LogprobComputer) -> MetricSums:
        scores = logprob_computer.score_dataset(loader, 1)
        token_count = float(scores.lengths.sum())
        return {
            "loss": (float(_compute_example_losses(scores).sum()), token_count),
            "accuracy": (float(scores.top1_counts.sum()), token_count),
        }

    @override
    def derive_metrics(self, metric_means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(metric_means["loss"], _MAX_LOG_PERPLEXITY))}


def _compute_example_losses(scores: SequenceScores) -> Tensor:
    return -scores.logprobs[:, 0]
