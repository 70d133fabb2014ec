"""Estimates a run's duration from its FLOP count and the device's peak matmul throughput."""

from packtrain.objectives.registry import get_objective_spec
from packtrain.planning.estimator import ResourceEstimator
from packtrain.planning.resources import ResourceRequirements

# The fraction of the peak matmul throughput that a step reaches. The GPU's value is an assumption.
_CPU_EFFICIENCY = 0.72
_GPU_EFFICIENCY = 0.4
# The fixed cost of each pack on a CPU, in tokens, and the additional cost if the weights are quantized.
_PACK_OVERHEAD_TOKENS = 64
_DEQUANTIZE_OVERHEAD_TOKENS = 32
# The slowdown on a CPU when freed memory is returned to the system, as it is if layers are recomputed.
_HEAP_TRIM_SLOWDOWN = 1.3
# A CPU's throughput for memory that is touched for the first time, and for weights in the optimizer's update.
_FIRST_TOUCH_BYTES_PER_SECOND = 0.8e9
_OPTIMIZER_BYTES_PER_SECOND = 2e9


def estimate_seconds(
    estimator: ResourceEstimator, requirements: ResourceRequirements, peak_flops: float
) -> tuple[float, float]:
    """Return the seconds spent in training steps, and those spent in evaluations and the reference pass.

    `peak_flops` is one device's FLOP/s.
    """
    spec = estimator.spec
    schedule = estimator.schedule
    train_examples = estimator.data.train
    flop_counter = estimator.get_model_stats(spec).flop_counter
    extra_forward_passes = get_objective_spec(spec.config).auxiliary_sequence_count

    counts = (
        estimator.workload.computed_tokens + _count_overhead_tokens(estimator),
        schedule.sum_over_examples(train_examples.supervised_counts),
        estimator.workload.attended_keys,
    )
    forward_flops = flop_counter.count_forward_flops(*counts)
    recomputed_fraction = requirements.recomputed_layers / requirements.layer_count
    training_flops = flop_counter.count_training_flops(*counts)
    training_flops += forward_flops * (recomputed_fraction + extra_forward_passes)
    trained_tokens = schedule.sum_over_examples(train_examples.token_counts)
    flops_per_scored_token = forward_flops / trained_tokens * (1 + extra_forward_passes)
    scoring_flops = _count_scored_tokens(estimator, trained_tokens) * flops_per_scored_token

    if spec.device == "cpu":
        efficiency = _CPU_EFFICIENCY / _HEAP_TRIM_SLOWDOWN if requirements.recomputed_layers else _CPU_EFFICIENCY
        flops_per_second = peak_flops * efficiency
        memory_bound_seconds = _estimate_memory_bound_seconds(requirements, schedule.total_steps)
    else:
        flops_per_second = peak_flops * _GPU_EFFICIENCY * spec.topology.world_size
        memory_bound_seconds = 0.0
    return training_flops / flops_per_second + memory_bound_seconds, scoring_flops / flops_per_second


def _count_overhead_tokens(estimator: ResourceEstimator) -> int:
    """Return the fixed cost of all the run's packs, in tokens. It is counted only on a CPU."""
    if estimator.spec.device != "cpu":
        return 0
    tokens_per_pack = _PACK_OVERHEAD_TOKENS
    if estimator.spec.config.quantization:
        tokens_per_pack += _DEQUANTIZE_OVERHEAD_TOKENS
    return estimator.workload.pack_count * tokens_per_pack


def _count_scored_tokens(estimator: ResourceEstimator, trained_tokens: int) -> int:
    """Return the number of tokens in all evaluations and in the reference pass."""
    config = estimator.spec.config
    schedule = estimator.schedule
    eval_steps = schedule.get_trigger_steps(config.eval_steps, config.evals_per_epoch) | {0, schedule.total_steps}
    eval_tokens = sum(int(examples.token_counts.sum()) for examples in estimator.data.evals.values())
    scored_tokens = eval_tokens * len(eval_steps)
    if get_objective_spec(config).uses_reference:
        # The reference pass scores each example that the run uses once.
        scored_tokens += eval_tokens + min(int(estimator.data.train.token_counts.sum()), trained_tokens)
    return scored_tokens


def _estimate_memory_bound_seconds(requirements: ResourceRequirements, step_count: int) -> float:
    """Return the time that a CPU spends on page faults and in the optimizer's updates."""
    device_memory = requirements.device_memory
    first_touch_bytes = device_memory.gradients + device_memory.optimizer + device_memory.activations
    update_bytes = step_count * device_memory.gradients
    return first_touch_bytes / _FIRST_TOUCH_BYTES_PER_SECOND + update_bytes / _OPTIMIZER_BYTES_PER_SECOND
