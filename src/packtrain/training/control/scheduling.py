"""Decides after which steps a run logs, evaluates, saves and stops early."""

from typing import NamedTuple, override

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from packtrain.config.schema.root import Config
from packtrain.packing.schedule import BatchSchedule
from packtrain.runtime.distributed import DistributedContext
from packtrain.training.progress import TrainingProgress
from packtrain.training.signals import SignalHandler


class EarlyStop(Exception):
    """The evaluation loss has not improved for `early_stopping_patience` evaluations."""


class SaveDecision(NamedTuple):
    should_save: bool
    is_resumable: bool
    """Whether the checkpoint includes the training state besides the model."""


class StepScheduler(TrainerCallback):
    """Each `step` is a count of finished steps. Epoch boundaries come from `schedule`, as Trainer sees one epoch."""

    def __init__(
        self,
        config: Config,
        schedule: BatchSchedule,
        progress: TrainingProgress,
        signal_handler: SignalHandler,
        dist_context: DistributedContext,
    ) -> None:
        self.config = config
        self.progress = progress
        self.signal_handler = signal_handler
        self.dist_context = dist_context
        self.total_steps = schedule.total_steps
        self.logging_steps = schedule.get_trigger_steps(config.logging_steps, None) | {self.total_steps}
        periodic_evaluation_steps = schedule.get_trigger_steps(config.eval_steps, config.evals_per_epoch)
        self.evaluation_steps = periodic_evaluation_steps | {0, self.total_steps}
        self.save_steps = schedule.get_trigger_steps(config.save_steps, config.saves_per_epoch)

    @override
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        control.should_log = state.global_step in self.logging_steps

    def is_evaluation_due(self, step: int) -> bool:
        """Return False for a step that was evaluated before the run was resumed."""
        return step in self.evaluation_steps and step > self.progress.last_eval_step

    def check_early_stopping(self) -> None:
        """Raise EarlyStop once `early_stopping_patience` evaluations in a row gave no new best loss."""
        patience = self.config.early_stopping_patience
        if patience and self.progress.evaluations_since_best >= patience:
            raise EarlyStop

    def decide_save(self, step: int, is_new_best: bool, minutes_since_save: float) -> SaveDecision:
        """Agree with all ranks on whether to save `step`, and clear a request that SIGUSR1 made on any of them."""
        config = self.config
        is_locally_overdue = bool(config.save_minutes and minutes_since_save >= config.save_minutes)
        is_requested, is_overdue = self.dist_context.all_reduce_max(
            self.signal_handler.is_save_requested, is_locally_overdue
        )
        if is_requested:
            self.signal_handler.is_save_requested = False
        is_scheduled = step in self.save_steps or (is_new_best and config.should_load_best_model)
        # The last step is saved together with the final model.
        should_save = bool(is_scheduled or is_requested or is_overdue) and step < self.total_steps
        return SaveDecision(should_save, is_resumable=bool(is_requested) or not config.save_only_model)
