"""Computes the estimate that `packtrain plan` prints, and checks it before `train` downloads any weights."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Annotated, Any

from packtrain.config.normalize import RunSpec, Topology, normalize_config
from packtrain.config.schema.root import Config
from packtrain.data.prepare import prepare_run_data
from packtrain.data.prepared import PreparedData
from packtrain.data.sources.in_memory import InMemoryData
from packtrain.errors import UserError, format_exception
from packtrain.packing.schedule import BatchSchedule
from packtrain.planning.duration import estimate_seconds
from packtrain.planning.estimator import ResourceEstimator
from packtrain.planning.resources import GIB, HardwareLimits
from packtrain.planning.schedule import ScheduleTotals, build_training_schedule, compute_schedule_totals
from packtrain.planning.suggestions import Overrides, format_overrides, suggest_overrides
from packtrain.runs.directory import RunDirectory
from packtrain.runtime.benchmark import measure_peak_flops
from packtrain.runtime.device import DTYPES, configure_cpu_training, detect_topology
from packtrain.storage.schema import json_key

# This is between the 16-bit throughputs of an RTX 3090 and an A100.
DEFAULT_GPU_TFLOPS = 150
# The driver reserves some of a GPU's memory.
_USABLE_MEMORY_FRACTION = 0.97
# On a shared host, a shorter CPU benchmark often measures only a period of contention.
_BENCHMARK_SECONDS = {"cpu": 3.0}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunEstimate(ScheduleTotals):
    """The schedule's totals, with the estimated resources and duration. Sizes are in bytes."""

    device_memory: Annotated[dict[str, int], json_key("device_memory")]
    """One device's peak memory by category, and the `total`."""
    passing_memory: Annotated[int, json_key("passing_memory")]
    """The additional device memory that DeepSpeed's optimizer step may allocate temporarily."""
    host_memory: Annotated[int, json_key("host_memory")]
    disk: Annotated[int, json_key("disk")]
    pack_tokens: Annotated[int, json_key("pack_tokens")]
    recomputed_layers: Annotated[int, json_key("recomputed_layers")]
    step_seconds: Annotated[float, json_key("step_seconds")]
    scoring_seconds: Annotated[float, json_key("scoring_seconds")]
    """The time spent in evaluations and in the reference pass."""
    peak_flops: Annotated[float, json_key("peak_flops")]
    machine: Annotated[dict[str, int | None], json_key("machine")]
    shortages: Annotated[list[str], json_key("shortages")]
    """The names of the resources whose requirement exceeds the machine's limit."""
    suggestions: Annotated[list[Overrides], json_key("suggestions")]

    def format_summary_rows(self) -> dict[str, str]:
        memory_usage = _format_usage(self.device_memory["total"], self.machine["device_memory"])
        memory_breakdown = ", ".join(
            f"{name} {size / GIB:.1f}" for name, size in self.device_memory.items() if name != "total"
        )
        duration = timedelta(seconds=round(self.step_seconds + self.scoring_seconds))
        rows = super().format_summary_rows()
        rows["pack size"] = f"up to {self.pack_tokens:,} tokens"
        rows["memory per device"] = f"{memory_usage}: {memory_breakdown}"
        if self.recomputed_layers:
            rows["recomputed layers"] = str(self.recomputed_layers)
        rows["host memory"] = _format_usage(self.host_memory, self.machine["host_memory"])
        rows["disk for checkpoints"] = _format_usage(self.disk, self.machine["disk"])
        rows["time"] = (
            f"about {duration}, for a device with a matmul throughput of {self.peak_flops / 1e12:.3g} TFLOP/s"
        )
        rows["fits"] = self._format_fit_status()
        for number, overrides in enumerate(self.suggestions, 1):
            rows[f"would fit ({number})"] = format_overrides(overrides)
        return rows

    def _format_fit_status(self) -> str:
        if self.shortages:
            return f"no: insufficient {' and '.join(self.shortages)}"
        peak_bytes = self.device_memory["total"] + self.passing_memory
        if peak_bytes > (self.machine["device_memory"] or 0):
            return f"perhaps: DeepSpeed's optimizer step may temporarily need {peak_bytes / GIB:,.1f} GiB"
        return "yes"


@dataclass(frozen=True)
class TargetHardware:
    """A machine with Ampere or later GPUs to plan for instead of the local one, as the user described it."""

    gpus: int
    gpu_memory: str | float
    host_memory: str | float | None = None
    gpu_tflops: str | float | None = None


def estimate_run(
    config: Config, memory_data: InMemoryData | None, process_count: int, target_hardware: TargetHardware | None
) -> RunEstimate:
    """Return the estimate for `config` on `target_hardware`, or else for `process_count` processes on this machine."""
    if target_hardware:
        world_size = 1 if config.device_map else target_hardware.gpus
        spec = normalize_config(config, Topology("cuda", True, target_hardware.gpus, world_size, world_size))
        host_bytes = target_hardware.host_memory and _parse_memory_size("--host_memory", target_hardware.host_memory)
        usable_bytes = int(_parse_memory_size("--gpu_memory", target_hardware.gpu_memory) * _USABLE_MEMORY_FRACTION)
        hardware_limits = HardwareLimits(
            usable_bytes * target_hardware.gpus // world_size, int(host_bytes) if host_bytes else None
        )
        peak_flops = _parse_positive_number("--gpu_tflops", target_hardware.gpu_tflops or DEFAULT_GPU_TFLOPS) * 1e12
    else:
        spec = normalize_config(
            config, replace(detect_topology(), world_size=process_count, local_world_size=process_count)
        )
        if spec.device == "cpu":
            configure_cpu_training(spec.topology)
        hardware_limits = HardwareLimits.from_local_host(spec)
        peak_flops = measure_peak_flops(spec.device, DTYPES[spec.precision], _BENCHMARK_SECONDS.get(spec.device, 0.2))
    run_identity = RunDirectory(config, overwrite=False).get_resumed_identity()
    data = prepare_run_data(config, spec.topology.world_size, memory_data, run_identity)
    spec = normalize_config(data.resolve_config(config), spec.topology)
    estimator = ResourceEstimator(spec, data, build_training_schedule(spec, data.train), hardware_limits)
    estimator.tune_pack_tokens()
    spec = estimator.spec
    totals = compute_schedule_totals(
        estimator.schedule, estimator.data.train, spec.topology.world_size, estimator.workload
    )
    requirements = estimator.estimate_requirements(spec)
    insufficient_resources = requirements.list_insufficient_resources(hardware_limits)
    step_seconds, scoring_seconds = estimate_seconds(estimator, requirements, peak_flops)
    lacks_memory = any(name != "disk" for name in insufficient_resources)
    return RunEstimate(
        **vars(totals),
        device_memory=requirements.device_memory.to_dict() | {"total": requirements.device_memory.total_bytes},
        passing_memory=requirements.transient_bytes,
        host_memory=requirements.host_memory_bytes,
        disk=requirements.disk_bytes,
        pack_tokens=spec.pack_tokens,
        recomputed_layers=requirements.recomputed_layers,
        step_seconds=step_seconds,
        scoring_seconds=scoring_seconds,
        peak_flops=peak_flops,
        machine=hardware_limits.to_dict(),
        shortages=insufficient_resources,
        suggestions=suggest_overrides(estimator) if lacks_memory else [],
    )


def check_memory_requirements(spec: RunSpec, data: PreparedData, schedule: BatchSchedule) -> None:
    """Raise UserError if the weights, gradients and optimizer state exceed the device's memory.

    The estimates of activations and host memory are less certain, so exceeding a limit with those only logs a warning.
    """
    hardware_limits = replace(HardwareLimits.from_local_host(spec), disk=None)
    try:
        estimator = ResourceEstimator(spec, data, schedule, hardware_limits)
        requirements = estimator.estimate_requirements(spec)
    except UserError:
        raise
    except Exception as error:
        # A model's code may need real weights during construction. Such a model can still be trained.
        log.info("Cannot estimate the memory usage of this model. %s", format_exception(error))
        return
    insufficient_resources = requirements.list_insufficient_resources(hardware_limits)
    if not insufficient_resources:
        return
    if "device memory" in insufficient_resources:
        required_bytes = requirements.device_memory.total_bytes
        limit_bytes = hardware_limits.device_memory
    else:
        required_bytes = requirements.host_memory_bytes
        limit_bytes = hardware_limits.host_memory or 0
    message = (
        f"the run needs about {required_bytes / GIB:,.1f} GiB of {insufficient_resources[0]}, "
        f"but the limit is {limit_bytes / GIB:,.1f} GiB."
    )
    if suggestions := suggest_overrides(estimator):
        message += "\nIt would fit with the config changes on any one of these lines:"
        message += "".join(f"\n  {format_overrides(overrides)}" for overrides in suggestions)
    # The limit that MPS reports is only a recommendation.
    if requirements.device_memory.model_state_bytes > hardware_limits.device_memory and spec.device != "mps":
        raise UserError(message, "config")
    log.warning("warning: %s", message)


def resolve_pack_tokens(
    spec: RunSpec, data: PreparedData, schedule: BatchSchedule, run_metadata: Mapping[str, Any]
) -> RunSpec:
    """Return `spec` with the pack size that suits its device. `run_metadata` is the run.json of a resumed run."""
    recorded_config = run_metadata.get("config", {})
    # A user who lowers micro_batch_size, or moves the run to a GPU, expects the size to be chosen again.
    is_unchanged = (
        recorded_config.get("micro_batch_size") == spec.micro_batch_size and run_metadata.get("device") != "cpu"
    )
    estimator = ResourceEstimator(spec, data, schedule, HardwareLimits.from_local_host(spec))
    # `check_memory_requirements` has already reported a model that cannot be built without weights.
    with suppress(Exception):
        estimator.tune_pack_tokens(recorded_config.get("pack_tokens") if is_unchanged else None)
    return estimator.spec


def _format_usage(size_bytes: int, limit_bytes: int | None) -> str:
    usage = f"{size_bytes / GIB:,.1f} GiB"
    return usage if limit_bytes is None else f"{usage} of {limit_bytes / GIB:,.1f}"


def _parse_memory_size(flag: str, raw_value: str | float) -> int:
    """Return the bytes in a size such as "24GB". GB is read as GiB, because a GPU that is sold as 24 GB has 24 GiB."""
    return int(_parse_positive_number(flag, re.sub(r"\s*Gi?B?$", "", str(raw_value), flags=re.IGNORECASE)) * GIB)


def _parse_positive_number(flag: str, raw_value: str | float) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", str(raw_value)) or not float(raw_value):
        example = ", such as 24GB" if "memory" in flag else ""
        raise UserError(f'"{raw_value}" should be a number above 0{example}.', flag)
    return float(raw_value)
