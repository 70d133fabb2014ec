"""Metrics that are means, stored as sums and counts so that steps and datasets can be combined."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from packtrain.batching.batch import StepBatch

# Maps a metric's name to its sum and the count that the sum is divided by.
MetricSums = dict[str, Sequence[int | float]]


def merge_metric_sums(*all_metric_sums: MetricSums) -> MetricSums:
    merged_sums: MetricSums = {}
    for metric_sums in all_metric_sums:
        for name, (total, count) in metric_sums.items():
            previous_total, previous_count = merged_sums.get(name, (0, 0))
            merged_sums[name] = (previous_total + total, previous_count + count)
    return merged_sums


def compute_metric_means(metric_sums: MetricSums) -> dict[str, float]:
    return {name: total / count for name, (total, count) in metric_sums.items()}


def sum_losses_by_dataset(batch: StepBatch, example_losses: Tensor, example_counts: Tensor) -> MetricSums:
    """Return `loss/LABEL` for each dataset in `batch`, or nothing if the run has only one dataset.

    `example_losses` and `example_counts` are [examples]; a count is the example's share of the normalizer.
    """
    cached_datasets = batch.dataset.cached_datasets
    if len(cached_datasets) == 1:
        return {}
    dataset_indices = batch.dataset.select_examples(batch.example_indices).dataset_indices
    metric_sums: MetricSums = {}
    for dataset_index in np.unique(dataset_indices).tolist():
        mask = torch.from_numpy(dataset_indices == dataset_index)
        name = f"loss/{cached_datasets[dataset_index].label}"
        metric_sums[name] = (float(example_losses[mask].sum()), float(example_counts[mask].sum()))
    return metric_sums


def sum_reward_metrics(chosen: Tensor, rejected: Tensor, margins: Tensor, signed_rewards: Tensor) -> MetricSums:
    """Return the reward metrics under TRL's names, omitting those whose 1-D tensor is empty.

    The accuracy is 1 where `signed_rewards` is positive, 0 where it is negative, and 0.5 for a tie, which is what
    every example gives while the policy equals the reference.
    """
    accuracies = (signed_rewards.sign() + 1) / 2
    values_by_name = {"chosen": chosen, "rejected": rejected, "margins": margins, "accuracies": accuracies}
    return {
        f"rewards/{name}": (float(values.sum()), float(len(values)))
        for name, values in values_by_name.items()
        if len(values)
    }
