"""Runs all checks, and benchmarks the device and the communication between ranks."""

import statistics
import time
from collections.abc import Sequence

import torch
from torch import distributed

from packtrain.config.normalize import RunSpec, normalize_config
from packtrain.config.schema.root import Config
from packtrain.diagnostics import software, storage
from packtrain.diagnostics.results import DiagnosticReport
from packtrain.runtime.benchmark import measure_min_seconds, measure_peak_flops
from packtrain.runtime.device import DTYPES, configure_cpu_training, detect_topology
from packtrain.runtime.distributed import DistributedContext

_BUFFER_BYTES = 128 << 20
_LAUNCH_COUNT = 200
_ALL_REDUCE_COUNT = 3
_MIN_HOST_TO_DEVICE_GB_PER_SECOND = 5
# A rank is reported if its throughput is below this fraction of the other ranks' median.
_SLOW_RANK_RATIO = 0.8
_TIMEOUT_SECONDS = 20


def run_diagnostics(config: Config) -> DiagnosticReport:
    """Run all checks. Under a launcher, every rank must call this, and each report has the problems of all ranks."""
    overrides = {"deepspeed": None, "fsdp": (), "fsdp_config": None, "bf16": "auto", "device_map": None}
    spec = normalize_config(config.model_copy(update=overrides), detect_topology())
    report = DiagnosticReport()
    if spec.device == "cpu":
        configure_cpu_training(spec.topology)
    context = DistributedContext(spec)
    software.check_versions(report)
    software.check_devices(report, spec)
    software.check_kernels(report, spec)
    storage.check_memory(report, spec)
    storage.check_directories(report, spec)
    # This barrier starts the benchmark on all ranks at once, after their checks have finished.
    context.wait_for_all_ranks()
    with report.record_errors("timing the device", "Fix the problems above."):
        _benchmark_device(report, spec)
    context.run_on_rank_zero(lambda: storage.benchmark_disk(report, spec))
    if context.is_distributed:
        with report.record_errors("all-reduce", "Try NCCL_P2P_DISABLE=1. Set NCCL_DEBUG=INFO for details."):
            report.measures["all-reduce, GB/s"] = _benchmark_all_reduce(spec)
        compare_ranks(report, context.all_gather_object(report), f"{spec.precision} matmul, TFLOP/s")
    context.destroy_groups()
    return report


def compare_ranks(report: DiagnosticReport, rank_reports: Sequence[DiagnosticReport], metric_name: str) -> None:
    """Collect the problems of `rank_reports` in `report`, and add one for each rank that is slow in `metric_name`."""
    speeds = [rank_report.measures.get(metric_name, 0) for rank_report in rank_reports]
    rank_zero_problems = list(rank_reports[0].problems)
    report.problems = list(rank_zero_problems)
    for rank, rank_report in enumerate(rank_reports):
        for problem in rank_report.problems:
            if problem not in rank_zero_problems:
                report.add_problem(f"On rank {rank}: {problem['problem']}", problem["fix"])
        median_speed = statistics.median(speeds[:rank] + speeds[rank + 1 :])
        if speeds[rank] < _SLOW_RANK_RATIO * median_speed:
            report.add_problem(
                f"Rank {rank} runs at {speeds[rank] / median_speed:.0%} of the other ranks' median throughput, "
                "which slows down every step.",
                "Check its device for throttling or other processes, or exclude it with CUDA_VISIBLE_DEVICES.",
            )


def _benchmark_device(report: DiagnosticReport, spec: RunSpec) -> None:
    """Add the matmul throughput, the kernel launch latency and the memory bandwidths of `spec.device` to `report`."""
    device = spec.device
    metrics = report.measures
    for name, dtype in DTYPES.items():
        metrics[f"{name} matmul, TFLOP/s"] = measure_peak_flops(device, dtype, budget_seconds=0.5) / 1e12

    scalar = torch.zeros(1, device=device)
    launch_seconds = measure_min_seconds(lambda: [scalar.neg_() for _ in range(_LAUNCH_COUNT)], device)
    metrics["kernel launch, µs"] = launch_seconds / _LAUNCH_COUNT * 1e6

    source = torch.ones(_BUFFER_BYTES, dtype=torch.uint8, device=device)
    target = torch.ones_like(source)
    copy_seconds = measure_min_seconds(lambda: target.copy_(source), device)
    # A copy reads and writes each byte.
    metrics["memory bandwidth, GB/s"] = 2 * _BUFFER_BYTES / copy_seconds / 1e9

    if spec.topology.device_type == "cuda":
        pinned_source = torch.ones(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=True)
        bandwidth = _BUFFER_BYTES / measure_min_seconds(lambda: target.copy_(pinned_source), device) / 1e9
        metrics["host to device, GB/s"] = bandwidth
        if bandwidth < _MIN_HOST_TO_DEVICE_GB_PER_SECOND:
            report.add_problem(
                f"The GPU's PCIe bandwidth is only {bandwidth:.1f} GB/s.",
                "Avoid offloading and sharding, or use another machine.",
            )


def _benchmark_all_reduce(spec: RunSpec) -> float:
    """Return the bus bandwidth in GB/s, as nccl-tests defines it. Every rank must call this."""
    tensor = torch.zeros(_BUFFER_BYTES // 8, device=spec.device)
    world_size = spec.topology.world_size
    durations = []
    for _ in range(_ALL_REDUCE_COUNT):
        start_time = time.perf_counter()
        # A blocking call would hang on a broken link.
        handle = distributed.all_reduce(tensor, async_op=True)
        while not handle.is_completed():
            if time.perf_counter() - start_time > _TIMEOUT_SECONDS:
                raise TimeoutError(f"all-reduce timed out after {_TIMEOUT_SECONDS} s")
            time.sleep(1e-4)
        handle.wait()
        # Reading a value synchronizes the device.
        tensor[0].item()
        durations.append(time.perf_counter() - start_time)
    return tensor.nbytes * 2 * (world_size - 1) / world_size / min(durations) / 1e9
