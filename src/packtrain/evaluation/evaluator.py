"""Computes an objective's metrics on the evaluation datasets, both during training and in `packtrain evaluate`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from packtrain.batching.dataloader import StepLoader
from packtrain.data.dataset import TokenizedDataset
from packtrain.objectives.base import Objective
from packtrain.objectives.logprobs import LogprobComputer
from packtrain.objectives.metrics import compute_metric_means, merge_metric_sums


class EvaluationMetrics(NamedTuple):
    combined: dict[str, float]
    """The means over all datasets together."""
    by_dataset: dict[str, dict[str, float]]

    def format_logs(self, prefix: str) -> dict[str, float]:
        """Return `PREFIX_METRIC`, and also `PREFIX_DATASET_METRIC` if there are several datasets."""
        logs = {f"{prefix}_{key}": value for key, value in self.combined.items()}
        if len(self.by_dataset) > 1:
            for name, metrics in self.by_dataset.items():
                logs |= {f"{prefix}_{name}_{key}": value for key, value in metrics.items()}
        return logs


class Evaluator:
    """Evaluates one model on `datasets`. Create it before `objective.setup`, as it registers the datasets."""

    def __init__(self, objective: Objective, datasets: Mapping[str, TokenizedDataset]) -> None:
        self.objective = objective
        self.datasets = datasets
        self._loaders: dict[str, StepLoader] = {}
        for dataset in datasets.values():
            objective.register_dataset(dataset, np.arange(len(dataset)))

    def evaluate_model(self, logprob_computer: LogprobComputer) -> EvaluationMetrics:
        """Return the metrics of the model that `logprob_computer` runs. Every rank must call this."""
        sums_by_dataset = {}
        for name, dataset in self.datasets.items():
            if name not in self._loaders:
                self._loaders[name] = self.objective.build_scoring_loader(dataset, logprob_computer)
            sums_by_dataset[name] = self.objective.evaluate_dataset(self._loaders[name], logprob_computer)
        return EvaluationMetrics(
            combined=compute_metric_means(merge_metric_sums(*sums_by_dataset.values())),
            by_dataset={name: compute_metric_means(metric_sums) for name, metric_sums in sums_by_dataset.items()},
        )
