"""The Trainer subclass. It runs the phases of each step in order and delegates their work to its components."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, cast, override

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, Trainer

from packtrain.batching.batch import StepBatch
from packtrain.batching.source import BatchSource, load_source_state, save_source_state
from packtrain.config.normalize import RunSpec
from packtrain.errors import RunError, Stopped
from packtrain.evaluation.evaluator import Evaluator
from packtrain.model.loading import LoadedModel
from packtrain.model.statistics import FlopCounter
from packtrain.objectives.base import Objective
from packtrain.objectives.logprobs import LogprobComputer
from packtrain.packing.schedule import BatchSchedule
from packtrain.runtime.distributed import DistributedContext
from packtrain.runtime.memory import get_peak_bytes
from packtrain.training.callbacks.lifecycle import LifecycleCallback
from packtrain.training.checkpoint_manager import CheckpointManager
from packtrain.training.control.divergence import DivergenceError, DivergenceMonitor
from packtrain.training.control.scheduling import EarlyStop, StepScheduler
from packtrain.training.control.throughput import ThroughputMeter, count_local_work
from packtrain.training.execution.executor import StepExecutor
from packtrain.training.execution.memory_planner import MemoryPlanner, OutOfMemoryError
from packtrain.training.model_writer import ModelWriter
from packtrain.training.optimizers.factory import apply_loraplus
from packtrain.training.progress import TrainingProgress
from packtrain.training.signals import SignalHandler
from packtrain.training.strategies import DistributedStrategy

log = logging.getLogger(__name__)


class PackTrainer(Trainer):
    """Runs `setup` once and `training_step` for each optimizer step. To Trainer, the whole run is one epoch.

    Evaluation and saving happen only at a step boundary, where the previous step has been applied and logged and the
    next batch has not been requested. A resumed run starts at the same boundary, so it repeats and skips nothing.
    """

    def __init__(
        self,
        *,
        spec: RunSpec,
        loaded_model: LoadedModel,
        schedule: BatchSchedule,
        objective: Objective,
        batch_source: BatchSource,
        evaluator: Evaluator,
        strategy: DistributedStrategy,
        dist_context: DistributedContext,
        memory_planner: MemoryPlanner,
        report_memory_plan: Callable[[], None],
        checkpoint_manager: CheckpointManager,
        model_writer: ModelWriter,
        signal_handler: SignalHandler,
        progress: TrainingProgress,
        **trainer_kwargs: Any,
    ) -> None:
        """`report_memory_plan` is called on rank 0 once `memory_planner` has decided."""
        self.spec = spec
        self.loaded_model = loaded_model
        self.schedule = schedule
        # Trainer uses the name `objective` for hyperparameter search.
        self.training_objective = objective
        self.batch_source = batch_source
        self.evaluator = evaluator
        self.strategy = strategy
        self.dist_context = dist_context
        self.memory_planner = memory_planner
        self.report_memory_plan = report_memory_plan
        self.checkpoint_manager = checkpoint_manager
        self.model_writer = model_writer
        self.progress = progress
        self.allow_interrupt = partial(signal_handler.allow_interrupt, dist_context)
        self.step_scheduler = StepScheduler(spec.config, schedule, progress, signal_handler, dist_context)
        self.divergence_monitor = DivergenceMonitor(spec, progress)
        flop_counter = FlopCounter.from_model(loaded_model.base_model)
        self.throughput_meter = ThroughputMeter(spec, flop_counter, progress, dist_context)
        self._exit_stack = ExitStack()
        lifecycle_callback = LifecycleCallback(self._attach_wrapped_model, self.setup)
        callbacks = [lifecycle_callback, self.step_scheduler, self.throughput_meter]
        super().__init__(model=loaded_model.model, callbacks=callbacks, **trainer_kwargs)
        self.remove_callback(PrinterCallback)
        strategy.prepare_model(loaded_model.model, self.accelerator)
        if self.accelerator.scaler and progress.loss_scaler_state:
            self.accelerator.scaler.load_state_dict(progress.loss_scaler_state)

    def run(self, checkpoint_path: str | None) -> None:
        """Train to the end of the schedule, resuming from `checkpoint_path` if it is set, and save the final model."""
        checkpoint_manager = self.checkpoint_manager
        if checkpoint_path:
            self.batch_source.load_state_dict(load_source_state(Path(checkpoint_path)))
        self._source_state = self.batch_source.state_dict()
        try:
            # If no step is left, this only loads the checkpoint.
            with self._exit_stack:
                self.train(resume_from_checkpoint=checkpoint_path)
            self.run_step_boundary()
        except EarlyStop:
            log.info("Stopping early: %d evaluations without a new best.", self.progress.evaluations_since_best)
        except Stopped:
            self.save_checkpoint()
            log.info(
                "Stopped after step %d. %s", self.state.global_step, checkpoint_manager.describe_latest_checkpoint()
            )
            self.dist_context.destroy_groups()
            raise
        except DivergenceError as error:
            raise RunError(f"{error} {checkpoint_manager.describe_latest_checkpoint()}") from None
        except OutOfMemoryError as error:
            # Other ranks would still be inside the step and could not take part in a save.
            if self.spec.strategy == "single":
                self.save_checkpoint()
            raise RunError(f"{error} {checkpoint_manager.describe_latest_checkpoint()}") from None
        self.save_checkpoint(resumable=checkpoint_manager.is_final_checkpoint_resumable)
        checkpoint_manager.publish_final_model(self.state.global_step)

    def setup(self) -> None:
        """Do the one-time work that needs the wrapped model: the objective's reference pass and the memory plan."""
        self.training_objective.setup(self.logprob_computer)
        self.step_executor.setup()
        has_optimizer_state = bool(self._get_optimizer().state)
        with self.allow_interrupt():
            self.memory_planner.plan_recomputation(self.step_executor, has_optimizer_state=has_optimizer_state)
        if self.dist_context.is_rank_zero:
            self.report_memory_plan()
        self.throughput_meter.restart_timer()
        self._batches = self._exit_stack.enter_context(closing(self.batch_source.iter_batches(self.state.global_step)))

    @override
    def training_step(self, model: nn.Module, inputs: object, num_items_in_batch: object = None) -> Tensor:
        """Run one step and return this rank's share of its loss.

        On return, Trainer completes the optimizer step: it clips the gradient, steps the optimizer and the learning
        rate scheduler, increments `global_step` and logs.
        """
        self.run_step_boundary()
        batch = next(self._batches)
        local_loss = self.run_forward_backward(batch)
        self.begin_optimizer_step(batch)
        # A checkpoint of this step may be written after the next batch has been requested, as on a stop signal.
        self._source_state = self.batch_source.state_dict()
        return local_loss

    def run_step_boundary(self) -> None:
        """Evaluate, stop early or save if that is due. A checkpoint records its step's evaluation, so that is first."""
        with self.throughput_meter.pause_timer():
            is_new_best = self.maybe_evaluate()
            self.step_scheduler.check_early_stopping()
            self.maybe_save(is_new_best)

    def maybe_evaluate(self) -> bool:
        """Evaluate if it is due, and return whether that gave a new best evaluation loss."""
        step = self.state.global_step
        if not (self.evaluator.datasets and self.step_scheduler.is_evaluation_due(step)):
            return False
        self.progress.record_evaluation(step, self.evaluate()["eval_loss"])
        return self.progress.best_step == step

    def maybe_save(self, is_new_best: bool) -> None:
        save_decision = self.step_scheduler.decide_save(
            self.state.global_step, is_new_best, self.checkpoint_manager.get_minutes_since_save()
        )
        if save_decision.should_save:
            self.save_checkpoint(resumable=save_decision.is_resumable)

    def run_forward_backward(self, batch: StepBatch) -> Tensor:
        """Compute the gradient of `batch`, check and record its loss, and return this rank's share of the loss."""
        metadata = self.training_objective.prepare_batch(batch, self.logprob_computer)
        local_loss, pack_values = self.memory_planner.retry_on_oom(
            partial(self.step_executor.compute_gradients, batch, metadata), can_retry=self.spec.strategy == "single"
        )
        metric_sums = self.training_objective.compute_metrics(batch, metadata, pack_values, self.logprob_computer)
        loss, computed_tokens, attended_keys = self.dist_context.all_reduce_sum(
            float(local_loss), *count_local_work(batch)
        )
        self.divergence_monitor.check_loss(batch.index + 1, loss)
        self.progress.record_step(batch, loss, int(computed_tokens))
        self.progress.add_metric_sums(metric_sums)
        self.throughput_meter.record_work(computed_tokens, batch.supervised_token_count, attended_keys)
        return local_loss

    def begin_optimizer_step(self, batch: StepBatch) -> None:
        """Check the gradient before any weight changes. DeepSpeed's engine also applies its update here."""
        is_finite = self.strategy.has_finite_gradients() and self.strategy.run_engine_step()
        self.divergence_monitor.check_gradients(batch.index + 1, is_finite)

    def save_checkpoint(self, *, resumable: bool = True) -> None:
        """Save the last finished step unless it is already saved. Every rank must call this."""
        checkpoint_manager = self.checkpoint_manager
        pending_checkpoint = checkpoint_manager.begin_checkpoint(self.state.global_step, resumable=resumable)
        if not pending_checkpoint:
            return
        with checkpoint_manager.handle_write_errors(pending_checkpoint.name):
            self.args.save_only_model = not pending_checkpoint.is_resumable
            self.strategy.prepare_checkpoint(self._get_optimizer())
            self._save_checkpoint(self.strategy.wrapped_model, None)
        scaler = self.accelerator.scaler
        self.progress.loss_scaler_state = scaler.state_dict() if scaler else None

        def write_state(checkpoint_directory: Path) -> None:
            # The scaler's state is in the manifest instead. Trainer fails on this file if the resumed run has no
            # scaler, as after a move to a GPU with bf16.
            (checkpoint_directory / "scaler.pt").unlink(missing_ok=True)
            self.training_objective.save_state(checkpoint_directory)
            if pending_checkpoint.is_resumable:
                save_source_state(self._source_state, checkpoint_directory)

        checkpoint_manager.commit_checkpoint(pending_checkpoint, self.model_writer.model_files, write_state)
        self.callback_handler.on_save(self.args, self.state, self.control)

    @override
    def evaluate(
        self, eval_dataset: object = None, ignore_keys: object = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluate the run's evaluation datasets, and log and return the metrics."""
        metrics = self.evaluator.evaluate_model(self.logprob_computer).format_logs(metric_key_prefix)
        self.log(metrics)
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    @override
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.epoch = self.schedule.compute_epoch_progress(self.state.global_step)
        if "loss" in logs:
            logs = logs | self.progress.pop_metrics() | {"peak_memory_bytes": get_peak_bytes(self.spec.device)}
        super().log(logs, start_time)
        # The history is in metrics.jsonl. In the state, it would make every checkpoint larger than the last.
        self.state.log_history.clear()

    @override
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the model or adapter with its tokenizer. Every rank must call this."""
        assert output_dir
        state_dict = self.strategy.gather_state_dict()
        if self.args.should_save:
            self.model_writer.write_model(Path(output_dir), state_dict)
        # DeepSpeed's and FSDP's own barriers would time out with a large model and a slow disk.
        self.dist_context.wait_for_all_ranks()

    @override
    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(model)
        if is_new and (lr_ratio := self.spec.config.loraplus_lr_ratio):
            apply_loraplus(optimizer, self.loaded_model.model, lr_ratio)
        return optimizer

    @override
    def get_train_dataloader(self) -> list[dict[str, Tensor]]:  # type: ignore[override]
        """Return one empty item per step.

        Trainer fetches an item before the step boundary, so `training_step` requests the real batch itself.
        """
        return [{}] * self.schedule.total_steps

    @override
    def get_resumed_dataloader[T](self, dataloader: list[T], num_batches: int) -> list[T]:  # type: ignore[override]
        return dataloader[num_batches:]

    def _attach_wrapped_model(self) -> None:
        """Create the components that run the model, once Trainer has wrapped it and loaded the checkpoint."""
        wrapped_model = self.model_wrapped
        self.strategy.attach_wrapped_model(wrapped_model)
        device = self.args.device
        forward_config = self.loaded_model.base_model.forward_config
        self.logprob_computer = LogprobComputer(
            self.spec, wrapped_model, forward_config, device, self.dist_context, self.allow_interrupt
        )
        self.step_executor = StepExecutor(
            self.spec,
            self.loaded_model,
            wrapped_model,
            device,
            self.training_objective,
            self.strategy,
            self.allow_interrupt,
        )
        lr_scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        if self.state.global_step and isinstance(lr_scheduler, LambdaLR):
            # Recompute the learning rate, since the saved one belongs to a shorter schedule if the run was extended.
            lr_scheduler.last_epoch -= 1
            lr_scheduler.step()

    def _get_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimizer inside accelerate's wrapper, whose `step` and `zero_grad` are conditional."""
        return cast(AcceleratedOptimizer, self.optimizer).optimizer
