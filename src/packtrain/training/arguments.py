"""Translates a RunSpec into Trainer's arguments."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import torch
from transformers import TrainingArguments, get_scheduler

from packtrain.config.normalize import RunSpec
from packtrain.config.schema.root import Config
from packtrain.errors import UserError


@dataclass
class SingleDeviceArguments(TrainingArguments):
    @property
    @override
    def n_gpu(self) -> int:
        """At most 1, so that Trainer never wraps the model in DataParallel over all visible GPUs."""
        return min(super().n_gpu, 1)

    @property
    @override
    def place_model_on_device(self) -> bool:
        """False, since loading or the distributed strategy has already moved the model."""
        return False


def build_training_arguments(
    spec: RunSpec, total_steps: int, staging_directory: Path, strategy_arguments: dict[str, Any]
) -> TrainingArguments:
    """Return the arguments for `spec`. `strategy_arguments` are the fields that select its distributed strategy."""
    config = spec.config
    is_cuda = spec.topology.device_type == "cuda"
    min_lr_kwargs = {"min_lr_rate": config.cosine_min_lr_ratio} if config.cosine_min_lr_ratio else {}
    scheduler_kwargs = config.lr_scheduler_kwargs | min_lr_kwargs
    arguments = SingleDeviceArguments(
        # Trainer does not write atomically, so it gets the staging directory instead of the run's output_dir.
        output_dir=str(staging_directory),
        seed=config.seed,
        # One loader item is one optimizer step, and StepScheduler decides when to log, evaluate and save.
        max_steps=total_steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=1,
        logging_strategy="no",
        eval_strategy="no",
        save_strategy="no",
        # Trainer has no Muon. get_optimizer_class_and_kwargs builds it from AdamW's settings.
        optim="adamw_torch" if config.optimizer == "muon" else config.optimizer,
        learning_rate=spec.learning_rate,
        weight_decay=config.weight_decay,
        adam_beta1=config.adam_beta1,
        adam_beta2=config.adam_beta2,
        adam_epsilon=config.adam_epsilon,
        max_grad_norm=config.max_grad_norm,
        lr_scheduler_type="cosine_with_min_lr" if min_lr_kwargs else config.lr_scheduler,
        lr_scheduler_kwargs=scheduler_kwargs,
        warmup_steps=_compute_warmup_steps(config, total_steps),
        **strategy_arguments,
        bf16=spec.precision == "bf16",
        fp16=spec.precision == "fp16",
        tf32=config.tf32 if is_cuda and spec.topology.has_native_bf16 else None,
        ddp_broadcast_buffers=False,
        logging_nan_inf_filter=False,
        # Trainer writes this into the saved config, where false would slow generation. Packs never use a cache.
        use_cache=True,
        report_to="none",
        disable_tqdm=True,
        log_level="error",
        log_level_replica="error",
    )
    # The config decides the precision, not the launcher's --mixed_precision.
    arguments.mixed_precision = "no" if spec.precision == "fp32" else spec.precision
    if arguments.world_size != (launched_world_size := spec.topology.world_size):
        raise UserError(f"{launched_world_size} processes were launched, but {arguments.world_size} joined the run.")
    _validate_lr_scheduler(arguments, scheduler_kwargs)
    return arguments


def _compute_warmup_steps(config: Config, total_steps: int) -> int:
    """Return the configured warm-up, or by default 3% of `total_steps` and at most 100 steps."""
    if config.warmup_steps is None and config.warmup_ratio is None:
        return min(int(0.03 * total_steps), 100)
    return config.warmup_steps or int((config.warmup_ratio or 0) * total_steps)


def _validate_lr_scheduler(arguments: TrainingArguments, scheduler_kwargs: dict[str, Any]) -> None:
    """Build the scheduler on a dummy optimizer, so that an invalid argument is reported before the model loads."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=arguments.learning_rate)
    try:
        get_scheduler(
            arguments.lr_scheduler_type,
            optimizer,
            int(arguments.warmup_steps),
            arguments.max_steps,
            scheduler_kwargs,
        )
    except (TypeError, ValueError) as error:
        raise UserError(str(error), "lr_scheduler_kwargs") from None
