"""The counters of a run. Checkpoints store them, so that a resumed run logs and stops as an uninterrupted one does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from packtrain.batching.batch import StepBatch
from packtrain.objectives.metrics import MetricSums, compute_metric_means, merge_metric_sums
from packtrain.storage.schema import JsonRecord, json_key


@dataclass
class TrainingProgress(JsonRecord):
    unlogged_sums: Annotated[dict[str, int | float], json_key("unlogged")] = field(default_factory=dict)
    """Sums over all ranks and over the steps since the last logged step. Counts stay integers when parsed."""
    metric_sums: Annotated[MetricSums, json_key("tallies")] = field(default_factory=dict)
    """The sums and counts, over the same steps, of the metrics that are logged as means."""
    last_eval_step: Annotated[int, json_key("evaluated_step")] = -1
    eval_loss: Annotated[float | None, json_key("eval_loss")] = None
    """The loss at `last_eval_step`, if it was finite."""
    best_step: Annotated[int | None, json_key("best_step")] = None
    best_eval_loss: Annotated[float | None, json_key("best_eval_loss")] = None
    evaluations_since_best: Annotated[int, json_key("evaluations_since_best")] = 0
    consecutive_high_losses: Annotated[int, json_key("high_losses")] = 0
    """The number of consecutive steps with a loss above `loss_watchdog_threshold`."""
    consecutive_overflows: Annotated[int, json_key("overflows")] = 0
    """The number of consecutive steps that fp16's loss scaler has skipped."""
    loss_scaler_state: Annotated[dict[str, int | float] | None, json_key("loss_scaler")] = None

    def add_totals(self, increments: Mapping[str, float]) -> None:
        for name, increment in increments.items():
            self.unlogged_sums[name] = self.unlogged_sums.get(name, 0) + increment

    def add_metric_sums(self, metric_sums: MetricSums) -> None:
        self.metric_sums = merge_metric_sums(self.metric_sums, metric_sums)

    def pop_metrics(self) -> dict[str, float]:
        """Return the metrics of the steps since the last call, and reset their sums."""
        metrics = self.unlogged_sums | compute_metric_means(self.metric_sums)
        metrics["loss"] /= metrics.pop("steps")
        self.unlogged_sums = {}
        self.metric_sums = {}
        return metrics

    def record_step(self, batch: StepBatch, loss: float, computed_tokens: int) -> None:
        """Add one step. `loss` and `computed_tokens` are sums over all ranks."""
        self.add_totals(
            {
                "steps": 1,
                "loss": loss,
                "examples": batch.example_count,
                "tokens": batch.token_count,
                "supervised_tokens": batch.supervised_token_count,
                "computed_tokens": computed_tokens,
            }
        )

    def record_evaluation(self, step: int, loss: float) -> None:
        """Record the evaluation after `step`. The untrained model, at step 0, is not a candidate for the best."""
        self.last_eval_step = step
        self.eval_loss = loss if math.isfinite(loss) else None
        if not step:
            return
        if loss < (math.inf if self.best_eval_loss is None else self.best_eval_loss):
            self.best_step = step
            self.best_eval_loss = loss
            self.evaluations_since_best = 0
        else:
            self.evaluations_since_best += 1
