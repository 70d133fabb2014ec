"""Stops a run whose loss or gradient has diverged, before the weights are updated."""

import math

from packtrain.config.normalize import RunSpec
from packtrain.errors import RunError
from packtrain.training.progress import TrainingProgress

# After this many overflows, fp16's loss scaler has halved its factor from 65,536 to less than 1.
_MAX_CONSECUTIVE_OVERFLOWS = 20


class DivergenceError(RunError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}, so training stopped before the update.")


class DivergenceMonitor:
    """Keeps its counters in `progress`, so that they survive a resume. `step` counts from 1."""

    def __init__(self, spec: RunSpec, progress: TrainingProgress) -> None:
        self.loss_threshold = spec.config.loss_watchdog_threshold
        self.max_high_losses = spec.config.loss_watchdog_patience
        # In fp16, the loss scaler skips a step whose gradient overflows and lowers its factor.
        self.max_overflows = _MAX_CONSECUTIVE_OVERFLOWS if spec.precision == "fp16" else 0
        self.progress = progress

    def check_loss(self, step: int, loss: float) -> None:
        """Raise DivergenceError if `loss` is not finite or has exceeded the watchdog's threshold for too long."""
        if not math.isfinite(loss):
            raise DivergenceError(f"the loss of step {step} is {loss}")
        progress = self.progress
        if self.loss_threshold is not None and loss > self.loss_threshold:
            progress.consecutive_high_losses += 1
        else:
            progress.consecutive_high_losses = 0
        if progress.consecutive_high_losses >= self.max_high_losses:
            raise DivergenceError(
                f"the loss has been above {self.loss_threshold} for {progress.consecutive_high_losses} steps "
                f"(loss_watchdog_threshold) and is {loss:.4g}"
            )

    def check_gradients(self, step: int, is_finite: bool) -> None:
        """Count a step whose gradient is not finite as skipped, or raise DivergenceError if it cannot be skipped."""
        progress = self.progress
        if is_finite:
            progress.consecutive_overflows = 0
            return
        progress.consecutive_overflows += 1
        if progress.consecutive_overflows > self.max_overflows:
            raise DivergenceError(f"the gradient of step {step} is not finite")
        progress.add_totals({"skipped_steps": 1})
