"""Estimates a run's memory and disk requirements from the model's config, without loading its weights."""

from dataclasses import dataclass, replace
from functools import cached_property

from packtrain.config.normalize import RunSpec
from packtrain.data.prepared import PreparedData
from packtrain.model.loading import build_meta_model
from packtrain.model.patches.activation_checkpointing import ActivationProfile
from packtrain.model.statistics import FlopCounter, ParameterStats, estimate_activation_profile
from packtrain.objectives.registry import get_objective_spec
from packtrain.packing.partition import PartitionConfig
from packtrain.packing.schedule import BatchSchedule
from packtrain.packing.statistics import WorkloadStats, estimate_workload
from packtrain.packing.trie import PackLayout
from packtrain.planning.resources import GIB, DeviceMemory, HardwareLimits, ResourceRequirements
from packtrain.planning.sizes import (
    ActivationBudget,
    estimate_checkpoint_bytes,
    estimate_disk_bytes,
    estimate_optimizer_state_bytes,
    estimate_scratch_bytes,
    estimate_update_bytes,
    list_save_steps,
)
from packtrain.runtime.device import DTYPES

# A process's memory before it loads weights: on the host without and with CUDA's libraries, and on a GPU.
_CPU_PROCESS_BYTES = int(0.66 * GIB)
_GPU_PROCESS_BYTES = 3 * GIB
_CUDA_CONTEXT_BYTES = GIB
# A heap that is never trimmed grows to about this multiple of its tensors' size.
_HEAP_OVERHEAD_FACTOR = 1.4
# A GPU finishes a layer faster than the host launches it, unless its weight count times the pack's tokens reaches this.
_SATURATING_LAYER_MACS = 2.5e11
# Below the minimum, GEMMs leave part of a large GPU idle. Above the maximum, a larger pack is no faster.
_MIN_TARGET_PACK_TOKENS = 8192
_MAX_TARGET_PACK_TOKENS = 16384
# A pack size is raised only if this multiple of its estimated activations fits without recomputation.
_PACK_SIZE_SAFETY_FACTOR = 1.5


@dataclass(frozen=True)
class ModelStats:
    """The statistics of a model that was built on the meta device."""

    parameter_stats: ParameterStats
    activation_profile: ActivationProfile
    flop_counter: FlopCounter

    @property
    def layer_count(self) -> int:
        return len(self.activation_profile.layer_saved_bytes)

    @property
    def model_bytes(self) -> int:
        return self.parameter_stats.trainable_bytes + self.parameter_stats.frozen_bytes


class ResourceEstimator:
    """Estimates the requirements of training on `data` with `schedule`, for `spec` or for a variant of it."""

    def __init__(
        self, spec: RunSpec, data: PreparedData, schedule: BatchSchedule, hardware_limits: HardwareLimits
    ) -> None:
        self.spec = spec
        self.data = data
        self.schedule = schedule
        self.hardware_limits = hardware_limits
        self._model_stats_cache: dict[tuple[object, ...], ModelStats] = {}

    @cached_property
    def workload(self) -> WorkloadStats:
        spec = self.spec
        partition_config = PartitionConfig(
            PackLayout(spec.config.share_prefixes), spec.pack_tokens, spec.topology.world_size, spec.optimal_pack_tokens
        )
        return estimate_workload(
            self.schedule,
            self.data.train,
            self.schedule.sum_over_examples(self.data.train.token_counts),
            partition_config,
        )

    def tune_pack_tokens(self, recorded_tokens: int | None = None) -> None:
        """Raise an unset `pack_tokens` in `self.spec` to the size that saturates a GPU, as far as its memory allows.

        `recorded_tokens` is the size with which a resumed run started. It is preferred if it fits.
        """
        spec = self.spec
        if spec.config.pack_tokens or spec.config.device_map or spec.topology.device_type != "cuda":
            return
        model_stats = self.get_model_stats(spec)
        macs_per_token = max(model_stats.flop_counter.macs_per_token, 1)
        saturating_tokens = _SATURATING_LAYER_MACS * model_stats.layer_count / macs_per_token
        target_tokens = (
            _MAX_TARGET_PACK_TOKENS if saturating_tokens > _MIN_TARGET_PACK_TOKENS else _MIN_TARGET_PACK_TOKENS
        )
        candidate_sizes = [recorded_tokens or target_tokens, *(target_tokens >> shift for shift in range(5))]
        _, activation_budget = self._estimate_fixed_memory(spec, model_stats)
        pack_tokens = next(
            (size for size in candidate_sizes if activation_budget.can_fit(int(_PACK_SIZE_SAFETY_FACTOR * size), 0)), 0
        )
        if pack_tokens > spec.pack_tokens:
            eval_pack_tokens = spec.eval_pack_tokens if spec.config.eval_batch_size else pack_tokens
            self.spec = replace(spec, pack_tokens=pack_tokens, eval_pack_tokens=eval_pack_tokens)

    def estimate_requirements(self, spec: RunSpec) -> ResourceRequirements:
        model_stats = self.get_model_stats(spec)
        device_memory, token_count, recomputed_layers = self._estimate_device_memory(spec, model_stats)
        save_count = len(list_save_steps(spec.config, self.schedule))
        transient_bytes = 0
        if spec.zero_stage in (1, 2) and not spec.has_offloaded_optimizer and spec.precision != "fp32":
            # ZeRO-1 and 2 upcast their gradient shard to fp32 for the update, after the activations are freed.
            fp32_gradient_bytes = 4 * model_stats.parameter_stats.trainable_count // spec.shard_count
            transient_bytes = max(fp32_gradient_bytes - device_memory.activations, 0)
        if spec.device == "cpu":
            host_bytes = spec.topology.local_world_size * device_memory.total_bytes
        else:
            host_bytes = self._estimate_host_bytes(spec, model_stats, device_memory, token_count)
        return ResourceRequirements(
            device_memory=device_memory,
            transient_bytes=transient_bytes,
            host_memory_bytes=host_bytes,
            disk_bytes=estimate_disk_bytes(spec, model_stats.parameter_stats, save_count),
            recomputed_layers=recomputed_layers,
            layer_count=model_stats.layer_count,
        )

    def _estimate_fixed_memory(self, spec: RunSpec, model_stats: ModelStats) -> tuple[DeviceMemory, ActivationBudget]:
        """Return the device memory that is independent of the pack, and the budget that remains for activations."""
        parameter_stats = model_stats.parameter_stats
        weight_bytes = model_stats.model_bytes
        gradient_bytes, optimizer_bytes = estimate_update_bytes(spec, parameter_stats)
        has_master_weights = spec.has_sharded_gradients and spec.precision != "fp32"
        master_weight_bytes = 4 * parameter_stats.trainable_count if has_master_weights else 0
        if spec.strategy == "fsdp" and master_weight_bytes:
            # FSDP's fp32 shards replace the 16-bit weights and gradients.
            weight_bytes = parameter_stats.frozen_bytes + master_weight_bytes
            gradient_bytes = master_weight_bytes // spec.shard_count
        elif not spec.has_offloaded_optimizer:
            optimizer_bytes += master_weight_bytes // spec.shard_count

        if spec.has_offloaded_weights:
            weight_bytes = 0
        elif spec.has_sharded_weights:
            weight_bytes //= spec.shard_count

        if spec.has_offloaded_optimizer and spec.zero_stage != 1:
            gradient_bytes = 0
        elif spec.uses_ddp:
            # DDP reduces a copy of the gradients.
            gradient_bytes *= 2

        process_bytes = _CPU_PROCESS_BYTES if spec.device == "cpu" else _CUDA_CONTEXT_BYTES
        workspace_bytes = estimate_scratch_bytes(spec, parameter_stats) + _estimate_gathered_bytes(spec, model_stats)
        activation_budget = ActivationBudget.from_available_bytes(
            spec,
            model_stats.activation_profile,
            available_bytes=self.hardware_limits.device_memory - process_bytes - weight_bytes,
            reserved_bytes=gradient_bytes + optimizer_bytes + workspace_bytes,
        )
        fixed_memory = DeviceMemory(
            weights=weight_bytes,
            gradients=gradient_bytes,
            optimizer=optimizer_bytes,
            activations=0,
            other=process_bytes + workspace_bytes,
        )
        return fixed_memory, activation_budget

    def _estimate_device_memory(self, spec: RunSpec, model_stats: ModelStats) -> tuple[DeviceMemory, int, int]:
        """Return the peak device memory, the largest pack's token count, and the number of recomputed layers."""
        config = spec.config
        is_cpu = spec.device == "cpu"
        fixed_memory, activation_budget = self._estimate_fixed_memory(spec, model_stats)
        example_limit = get_objective_spec(config).sequence_count * config.sequence_len
        max_example_tokens = min(int(self.data.train.sizes.max()), example_limit)
        token_count = max(min(self.workload.max_pack_tokens, spec.pack_tokens), max_example_tokens)
        recomputed_layers = activation_budget.count_layers_to_recompute(token_count, model_stats.layer_count)
        activation_bytes = int(activation_budget.estimate_peak_bytes(token_count, recomputed_layers))
        if is_cpu and not recomputed_layers:
            activation_bytes = int(activation_bytes * _HEAP_OVERHEAD_FACTOR)
        training_bytes = fixed_memory.gradients + fixed_memory.optimizer + activation_bytes

        weight_bytes = fixed_memory.weights
        if spec.strategy == "fsdp" and config.quantization:
            # Each rank quantizes the full model before it is sharded, and before training allocates anything.
            excess_bytes = model_stats.model_bytes - training_bytes - _estimate_gathered_bytes(spec, model_stats)
            weight_bytes = max(weight_bytes, excess_bytes)

        other_bytes = fixed_memory.other
        if spec.uses_stochastic_rounding:
            # The update rounds one weight at a time from fp32, after the activations are freed.
            other_bytes += max(20 * model_stats.parameter_stats.max_trainable_numel - activation_bytes, 0)
        if is_cpu and config.quantization:
            # Loading runs ahead of quantization, so most weights are briefly in memory unquantized.
            weight_count = model_stats.flop_counter.macs_per_token + model_stats.flop_counter.macs_per_target
            unquantized_bytes = int(weight_count * DTYPES[spec.precision].itemsize)
            other_bytes += max(unquantized_bytes - weight_bytes - training_bytes, 0)
        device_memory = replace(fixed_memory, weights=weight_bytes, activations=activation_bytes, other=other_bytes)
        return device_memory, token_count, recomputed_layers

    def _estimate_host_bytes(
        self, spec: RunSpec, model_stats: ModelStats, device_memory: DeviceMemory, token_count: int
    ) -> int:
        """Return the peak host memory of all ranks on one GPU machine, for packs of `token_count` tokens."""
        parameter_stats = model_stats.parameter_stats
        optimizer_state_bytes = estimate_optimizer_state_bytes(spec, parameter_stats)
        offloaded_bytes = 0
        if spec.has_offloaded_optimizer:
            # The host also has the fp32 master weights and gradients.
            offloaded_bytes += 8 * parameter_stats.trainable_count + optimizer_state_bytes
        if spec.has_offloaded_weights:
            offloaded_bytes += model_stats.model_bytes
        bytes_per_rank = _GPU_PROCESS_BYTES + offloaded_bytes // spec.shard_count
        if spec.config.checkpointing_mode == "offload":
            bytes_per_rank += int(sum(model_stats.activation_profile.layer_input_bytes) * token_count)
        if spec.has_paged_optimizer:
            free_device_bytes = max(self.hardware_limits.device_memory - device_memory.total_bytes, 0)
            bytes_per_rank += max(optimizer_state_bytes // spec.shard_count - free_device_bytes, 0)

        # Rank 0 gathers the weights that it saves. Under FSDP it also loads the full model.
        rank_zero_bytes = 0
        if spec.has_sharded_gradients:
            rank_zero_bytes, _ = estimate_checkpoint_bytes(spec, parameter_stats)
        if spec.strategy == "fsdp" and not spec.config.quantization:
            rank_zero_bytes = max(rank_zero_bytes, model_stats.model_bytes)
        return bytes_per_rank * spec.topology.local_world_size + rank_zero_bytes

    def get_model_stats(self, spec: RunSpec) -> ModelStats:
        """Return the statistics of `spec`'s model, which is built once for each distinct weight layout."""
        cache_key = (
            spec.config.adapter,
            spec.config.quantization,
            spec.weight_precision,
            spec.strategy,
            spec.has_sharded_weights,
        )
        if cache_key not in self._model_stats_cache:
            meta_model, base_model, quantized_weights, packed_bytes = build_meta_model(spec, self.data)
            activation_profile = estimate_activation_profile(base_model, DTYPES[spec.precision].itemsize)
            self._model_stats_cache[cache_key] = ModelStats(
                ParameterStats.from_model(meta_model, quantized_weights, packed_bytes),
                activation_profile,
                FlopCounter.from_model(base_model),
            )
        return self._model_stats_cache[cache_key]


def _estimate_gathered_bytes(spec: RunSpec, model_stats: ModelStats) -> int:
    """Return the size of the sharded weights that a device has gathered at one time."""
    if spec.strategy == "fsdp" and not spec.config.resolved_fsdp_config.reshard_after_forward:
        return model_stats.model_bytes
    return 4 * model_stats.model_bytes // model_stats.layer_count if spec.has_sharded_weights else 0
