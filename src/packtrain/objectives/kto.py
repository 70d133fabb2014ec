"""KTO: a loss on single completions that are labelled desirable or undesirable."""

from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from torch import Tensor

from packtrain.batching.batch import StepBatch
from packtrain.branch import Example, Indices
from packtrain.data.dataset import TokenizedDataset
from packtrain.objectives.base import ExampleMetadata
from packtrain.objectives.logprobs import LogprobComputer
from packtrain.objectives.metrics import MetricSums, sum_reward_metrics
from packtrain.objectives.outputs import SequenceScores
from packtrain.objectives.preference import PreferenceObjective


@dataclass(frozen=True)
class KTOMetadata(ExampleMetadata):
    reference_logprobs: Tensor
    """[examples] The reference model's summed log-probability of each completion."""
    label_signs: Tensor
    """[examples] 1 where the completion is desirable and -1 where it is not."""
    kl: float
    """The estimate of KL(policy || reference) over the whole batch. No gradient flows through it."""

    def compute_log_ratios(self, scores: SequenceScores) -> Tensor:
        """Return log(policy / reference) of each example's own completion as [examples]."""
        return scores.logprobs[:, 0] - self.reference_logprobs


class KTOObjective(PreferenceObjective[KTOMetadata]):
    """The mean of the KTO loss over examples.

    The KL term is estimated from mismatched examples, which pair each prompt with another example's completion.
    """

    @override
    def get_scored_example(self, dataset: TokenizedDataset, index: int) -> Example:
        """Return the example as sequence 0 and its mismatched example as sequence 1."""
        return dataset.get_example_with_mismatch(index)

    @override
    def prepare_batch(self, batch: StepBatch, logprob_computer: LogprobComputer) -> KTOMetadata:
        mismatched_examples = [batch.dataset.build_mismatched_example(index) for index in batch.example_indices]
        mismatched_scores = logprob_computer.score_batch(batch.replace_examples(mismatched_examples), 1)
        return self._build_metadata(batch.dataset, batch.example_indices, mismatched_scores.logprobs[:, 0])

    @override
    def build_evaluation_metadata(self, dataset: TokenizedDataset, scores: SequenceScores) -> KTOMetadata:
        return self._build_metadata(dataset, np.arange(len(dataset)), scores.logprobs[:, 1])

    def _build_metadata(
        self, dataset: TokenizedDataset, example_indices: Indices, mismatched_logprobs: Tensor
    ) -> KTOMetadata:
        """`mismatched_logprobs` is [examples]: the policy's summed log-probability of each mismatched example."""
        assert self.reference
        reference_logprobs = self.reference.get_logprobs(dataset, example_indices)
        mismatched_log_ratios = mismatched_logprobs - reference_logprobs[:, 1]
        return KTOMetadata(
            reference_logprobs=reference_logprobs[:, 0],
            label_signs=torch.from_numpy(np.where(dataset.desirable_mask[example_indices], 1.0, -1.0)),
            kl=max(float(mismatched_log_ratios.mean()), 0.0),
        )

    @override
    def compute_example_losses(self, scores: SequenceScores, metadata: KTOMetadata) -> Tensor:
        config = self.config
        log_ratios = metadata.compute_log_ratios(scores)
        losses = torch.sigmoid(config.beta * metadata.label_signs * (metadata.kl - log_ratios))
        is_desirable = metadata.label_signs > 0
        return torch.where(is_desirable, config.kto_desirable_weight * losses, config.kto_undesirable_weight * losses)

    @override
    def sum_rewards(self, scores: SequenceScores, metadata: KTOMetadata) -> MetricSums:
        rewards = self.config.beta * metadata.compute_log_ratios(scores)
        chosen_rewards = rewards[metadata.label_signs > 0]
        rejected_rewards = rewards[metadata.label_signs < 0]
        # A batch has one margin, and only if both labels occur in it.
        margins = rewards.new_zeros(0)
        if len(chosen_rewards) and len(rejected_rewards):
            margins = (chosen_rewards.mean() - rejected_rewards.mean())[None]
        reward_sums = sum_reward_metrics(chosen_rewards, rejected_rewards, margins, rewards * metadata.label_signs)
        return reward_sums | {"kl": (metadata.kl, 1)}
