"""DPO, IPO, ORPO and SimPO: losses on pairs whose sequence 0 is the chosen completion and sequence 1 the rejected."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from packtrain.batching.batch import StepBatch
from packtrain.branch import Indices
from packtrain.config.schema.objective import PreferenceConfig
from packtrain.data.dataset import TokenizedDataset
from packtrain.objectives.base import ExampleMetadata
from packtrain.objectives.logprobs import LogprobComputer
from packtrain.objectives.metrics import MetricSums, sum_reward_metrics
from packtrain.objectives.outputs import SequenceScores
from packtrain.objectives.preference import PreferenceObjective


@dataclass(frozen=True)
class PairwiseMetadata(ExampleMetadata):
    reference_logprobs: Tensor
    """[examples, 2] The reference model's summed log-probabilities, or zeros for a loss without a reference."""

    def compute_log_ratios(self, scores: SequenceScores) -> Tensor:
        """Return log(policy / reference) as [examples, 2]."""
        return scores.logprobs - self.reference_logprobs


class PairwiseObjective(PreferenceObjective[PairwiseMetadata]):
    """The mean over pairs of the loss that `rl` names."""

    @override
    def prepare_batch(self, batch: StepBatch, logprob_computer: LogprobComputer) -> PairwiseMetadata:
        return self._build_metadata(batch.dataset, batch.example_indices)

    @override
    def build_evaluation_metadata(self, dataset: TokenizedDataset, scores: SequenceScores) -> PairwiseMetadata:
        return self._build_metadata(dataset, np.arange(len(dataset)))

    def _build_metadata(self, dataset: TokenizedDataset, example_indices: Indices) -> PairwiseMetadata:
        if self.reference:
            return PairwiseMetadata(self.reference.get_logprobs(dataset, example_indices))
        return PairwiseMetadata(torch.zeros(len(example_indices), 2, dtype=torch.float64))

    @override
    def compute_example_losses(self, scores: SequenceScores, metadata: PairwiseMetadata) -> Tensor:
        preference_losses = _LOSS_FUNCTIONS[self.config.rl](self.config, scores, metadata)
        # ORPO's supervised term is the chosen completion's mean NLL. TRL's also covers the prompt.
        nll_weight = 1 if self.config.rl == "orpo" else self.config.rpo_alpha
        return preference_losses - nll_weight * scores.mean_logprobs[:, 0]

    @override
    def sum_rewards(self, scores: SequenceScores, metadata: PairwiseMetadata) -> MetricSums:
        unscaled_rewards = metadata.compute_log_ratios(scores) if self.reference else scores.mean_logprobs
        rewards = self.config.beta * unscaled_rewards
        margins = _compute_margins(rewards)
        return sum_reward_metrics(rewards[:, 0], rewards[:, 1], margins, signed_rewards=margins)


def _compute_margins(pair_values: Tensor) -> Tensor:
    """Return chosen minus rejected, from [examples, 2] to [examples]."""
    return pair_values[:, 0] - pair_values[:, 1]


def _compute_bradley_terry_loss(margins: Tensor, label_smoothing: float) -> Tensor:
    return -(1 - label_smoothing) * logsigmoid(margins) - label_smoothing * logsigmoid(-margins)


def _compute_dpo_loss(config: PreferenceConfig, scores: SequenceScores, metadata: PairwiseMetadata) -> Tensor:
    margins = config.beta * _compute_margins(metadata.compute_log_ratios(scores))
    return _compute_bradley_terry_loss(margins, config.dpo_label_smoothing)


def _compute_ipo_loss(config: PreferenceConfig, scores: SequenceScores, metadata: PairwiseMetadata) -> Tensor:
    margins = _compute_margins(metadata.compute_log_ratios(scores) / scores.lengths)
    return (margins - 1 / (2 * config.beta)) ** 2


def _compute_simpo_loss(config: PreferenceConfig, scores: SequenceScores, metadata: PairwiseMetadata) -> Tensor:
    margins = config.beta * _compute_margins(scores.mean_logprobs) - config.simpo_gamma
    return _compute_bradley_terry_loss(margins, config.dpo_label_smoothing)


def _compute_orpo_loss(config: PreferenceConfig, scores: SequenceScores, metadata: PairwiseMetadata) -> Tensor:
    # Without the clamp, a completion whose probability rounds to 1 would have infinite odds.
    log_odds = scores.mean_logprobs - torch.log(-torch.expm1(scores.mean_logprobs.clamp(max=-1e-9)))
    return -config.beta * logsigmoid(_compute_margins(log_odds))


# Each function returns one loss per pair.
_LOSS_FUNCTIONS: dict[str | None, Callable[[PreferenceConfig, SequenceScores, PairwiseMetadata], Tensor]] = {
    "dpo": _compute_dpo_loss,
    "ipo": _compute_ipo_loss,
    "simpo": _compute_simpo_loss,
    "orpo": _compute_orpo_loss,
}
