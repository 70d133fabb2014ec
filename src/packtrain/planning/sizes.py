"""Defines the memory and disk formulas that the memory planner, the checkpoint manager and the estimator share."""

from dataclasses import dataclass
from typing import Literal

import torch

from packtrain.config.normalize import RunSpec
from packtrain.config.schema.root import Config
from packtrain.model.patches.activation_checkpointing import ActivationProfile
from packtrain.model.statistics import ParameterStats
from packtrain.ops.logprobs import estimate_head_bytes
from packtrain.packing.schedule import BatchSchedule

_MOMENT_COUNTS = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1, "lion": 1, "ademamix": 3}
# The fraction of available memory that a plan may use. Allocators fragment, and a sharded step cannot be retried.
_USABLE_MEMORY_FRACTION = 0.85
_SHARDED_USABLE_MEMORY_FRACTION = 0.6
# BLAS libraries allocate scratch space when they first compute a large product.
_SCRATCH_BYTES = 96 << 20


def estimate_optimizer_state_bytes(spec: RunSpec, parameter_stats: ParameterStats) -> int:
    """Return the size of the optimizer's moments over all ranks. DeepSpeed and FSDP update fp32 master weights."""
    optimizer_name = spec.config.optimizer
    moment_count = next((count for keyword, count in _MOMENT_COUNTS.items() if keyword in optimizer_name), 2)
    if optimizer_name in ("sgd", "rmsprop"):
        if spec.config.optim_args.momentum:
            moment_count += 1
        if spec.config.optim_args.centered:
            moment_count += 1
    is_fp32_state = spec.has_sharded_gradients or "32bit" in optimizer_name or optimizer_name == "rmsprop_bnb"
    moment_bytes = 4 * parameter_stats.trainable_count if is_fp32_state else parameter_stats.trainable_bytes
    if optimizer_name == "muon":
        # A hidden matrix has one moment. The embeddings and the head use AdamW, so each has a second.
        embedding_count = 2 * parameter_stats.trainable_embedding_count
        second_moment_bytes = embedding_count * moment_bytes // max(parameter_stats.trainable_count, 1)
        return moment_bytes + min(moment_bytes, second_moment_bytes)
    if "4bit" in optimizer_name:
        moment_bytes = parameter_stats.trainable_count * 17 // 32
    elif "8bit" in optimizer_name:
        moment_bytes = parameter_stats.trainable_count
        # bitsandbytes keeps the embeddings' moments in 32 bits, if sharding does not hide which weights they are.
        if spec.config.uses_bitsandbytes_optimizer and not spec.has_sharded_gradients:
            moment_bytes += 3 * parameter_stats.trainable_embedding_count
    return moment_count * moment_bytes


def estimate_update_bytes(spec: RunSpec, parameter_stats: ParameterStats) -> tuple[int, int]:
    """Return the size of one device's gradients, and of its shard of the optimizer's moments."""
    gradient_bytes = parameter_stats.trainable_bytes
    if spec.strategy == "fsdp" or (spec.zero_stage or 0) > 1:
        gradient_bytes //= spec.shard_count
    if spec.has_offloaded_optimizer or spec.has_paged_optimizer:
        return gradient_bytes, 0
    return gradient_bytes, estimate_optimizer_state_bytes(spec, parameter_stats) // spec.shard_count


def estimate_checkpoint_bytes(spec: RunSpec, parameter_stats: ParameterStats) -> tuple[int, int]:
    """Return the disk size of a checkpoint's model or adapter, and of the optimizer state that resuming needs."""
    model_bytes = parameter_stats.trainable_bytes
    if not spec.config.adapter:
        model_bytes += parameter_stats.frozen_bytes
    master_weight_bytes = 4 * parameter_stats.trainable_count if spec.has_sharded_gradients else 0
    return model_bytes, master_weight_bytes + estimate_optimizer_state_bytes(spec, parameter_stats)


def list_save_steps(config: Config, schedule: BatchSchedule) -> frozenset[int]:
    """Return the steps after which a checkpoint may be saved: scheduled ones, new bests and the last."""
    steps = schedule.get_trigger_steps(config.save_steps, config.saves_per_epoch) | {schedule.total_steps}
    if config.should_load_best_model:
        steps |= schedule.get_trigger_steps(config.eval_steps, config.evals_per_epoch)
    return steps


def estimate_disk_bytes(spec: RunSpec, parameter_stats: ParameterStats, checkpoint_count: int) -> int:
    """Return the peak disk usage of a run that saves `checkpoint_count` checkpoints, with its final model."""
    config = spec.config
    model_bytes, optimizer_bytes = estimate_checkpoint_bytes(spec, parameter_stats)
    # Pruning runs after a save, and retains the checkpoint with the best eval loss.
    max_count = config.save_total_limit + (2 if config.has_eval_data else 1)
    stored_count = min(checkpoint_count, max_count)
    resumable_count = 0 if config.save_only_model else stored_count
    if config.saves_per_epoch == 0 and checkpoint_count == 1:
        # The only checkpoint is the source of the final model, and has no optimizer state.
        resumable_count = 0
    return (stored_count + 1) * model_bytes + resumable_count * optimizer_bytes


def estimate_scratch_bytes(spec: RunSpec, parameter_stats: ParameterStats) -> int:
    """Return the temporary memory of the BLAS libraries and the LM head."""
    return _SCRATCH_BYTES + estimate_head_bytes(torch.device(spec.topology.device_type), *parameter_stats.head_spec)


def get_recomputation_mode(spec: RunSpec) -> bool | Literal["full", "offload"]:
    """Return the effective checkpointing mode.

    The activation budget describes one device, so with `device_map` every layer is recomputed.
    """
    if spec.config.checkpointing_mode is True and spec.config.device_map:
        return "full"
    return spec.config.checkpointing_mode


@dataclass(frozen=True)
class ActivationBudget:
    """The memory that activations may use on a device, with the profile that predicts their usage."""

    spec: RunSpec
    activation_profile: ActivationProfile
    budget_bytes: int

    @classmethod
    def from_available_bytes(
        cls, spec: RunSpec, activation_profile: ActivationProfile, available_bytes: int, reserved_bytes: int
    ) -> "ActivationBudget":
        """Return the budget that remains of `available_bytes`, the free memory after the model is loaded.

        `reserved_bytes` is everything that training allocates later, except activations.
        """
        usable_fraction = _SHARDED_USABLE_MEMORY_FRACTION if spec.has_sharded_gradients else _USABLE_MEMORY_FRACTION
        return cls(spec, activation_profile, int(available_bytes * usable_fraction) - reserved_bytes)

    @property
    def is_offloading(self) -> bool:
        return self.spec.config.checkpointing_mode == "offload" and self.spec.device != "cpu"

    def estimate_peak_bytes(self, token_count: int, recomputed_layers: int) -> int:
        return self.activation_profile.estimate_peak_bytes(token_count, recomputed_layers, self.is_offloading)

    def can_fit(self, token_count: int, recomputed_layers: int) -> bool:
        return self.estimate_peak_bytes(token_count, recomputed_layers) <= self.budget_bytes

    def count_layers_to_recompute(self, token_count: int, layer_count: int) -> int:
        """Return how many of `layer_count` layers to recompute for `token_count` tokens: by default, the fewest that
        fit.
        """
        mode = get_recomputation_mode(self.spec)
        if mode is not True:
            return layer_count if mode else 0
        return next((count for count in range(layer_count) if self.can_fit(token_count, count)), layer_count)
