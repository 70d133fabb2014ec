"""Checks host memory, the persistence of the run's directories, and disk throughput."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import psutil
from huggingface_hub import constants

from packtrain.config.normalize import RunSpec
from packtrain.diagnostics.results import DiagnosticReport
from packtrain.runtime.memory import get_capacity_bytes
from packtrain.storage.atomic_io import find_existing_ancestor, get_free_disk_bytes

# A container's writable layer and in-memory file systems do not survive a restart.
_EPHEMERAL_FILE_SYSTEMS = ("overlay", "fuse-overlayfs", "fuse.fuse-overlayfs", "tmpfs", "ramfs")
_BENCHMARK_BYTES = 256 << 20
_BENCHMARK_SECONDS = 2
_MIN_DISK_MB_PER_SECOND = 50


class Mount(Protocol):
    """An entry of `psutil.disk_partitions`."""

    mountpoint: str
    fstype: str


def check_memory(report: DiagnosticReport, spec: RunSpec) -> None:
    """Record the host memory limit and the size of /dev/shm, and report either if it is too small for the ranks."""
    limit_bytes = get_capacity_bytes("cpu")
    physical_bytes = psutil.virtual_memory().total
    report.facts["host memory"] = f"{limit_bytes / 2**30:.1f} GiB"
    if limit_bytes < physical_bytes:
        report.facts["host memory"] += f" (container limit; the host has {physical_bytes / 2**30:.1f} GiB)"
    gpu_count = spec.topology.device_count if spec.topology.device_type == "cuda" else 0
    if limit_bytes < gpu_count * (4 << 30):
        report.add_problem(
            f"{gpu_count} ranks need about {4 * gpu_count} GiB of host memory.",
            "Add host memory, or lower --num_processes.",
        )
    if Path("/dev/shm").is_dir():
        shared_memory_bytes = shutil.disk_usage("/dev/shm").total
        report.facts["/dev/shm"] = f"{shared_memory_bytes / 2**30:.2f} GiB"
        if shared_memory_bytes < 1 << 30 and max(gpu_count, spec.topology.local_world_size) > 1:
            report.add_problem("/dev/shm is too small for multiple ranks.", "Start the container with --shm-size 8g.")


def check_directories(report: DiagnosticReport, spec: RunSpec, mounts: Iterable[Mount] | None = None) -> None:
    """Report the run's directories that are ephemeral or read-only. `mounts` defaults to the system's mounts."""
    partitions = list(mounts or psutil.disk_partitions(all=True))
    directories = {
        "the model cache": (constants.HF_HUB_CACHE, "Set HF_HOME to"),
        "prepared data": (spec.config.dataset_prepared_path, "Set dataset_prepared_path to"),
        "outputs": (spec.config.output_dir, "Set output_dir to"),
    }
    for name, (raw_path, hint_prefix) in directories.items():
        directory = Path(raw_path).expanduser().resolve()
        file_system = _get_file_system_type(directory, partitions)
        available_bytes = get_free_disk_bytes(directory)
        report.facts[name] = f"{directory} ({file_system}, {available_bytes / 2**30:,.0f} GiB free)"
        fix = f"{hint_prefix} a directory on a persistent volume, such as one under /workspace on RunPod."
        if file_system in _EPHEMERAL_FILE_SYSTEMS:
            report.add_problem(f"A restart of the container would lose {name}, in {directory}.", fix)
        elif not os.access(find_existing_ancestor(directory), os.W_OK):
            report.add_problem(f"The directory for {name}, {directory}, is not writable.", fix)


def _get_file_system_type(directory: Path, mounts: Sequence[Mount]) -> str:
    """Return the type of the innermost of `mounts` that contains `directory`."""
    # If mounts share a mount point, the last one hides the others.
    parent_mounts = [mount for mount in reversed(mounts) if directory.is_relative_to(mount.mountpoint)]
    if not parent_mounts:
        return "unknown"
    return max(parent_mounts, key=lambda mount: len(mount.mountpoint)).fstype


def benchmark_disk(report: DiagnosticReport, spec: RunSpec) -> None:
    """Record the throughput of writes to `output_dir`, with an fsync as in a checkpoint save."""
    block = os.urandom(16 << 20)
    directory = find_existing_ancestor(Path(spec.config.output_dir).expanduser().resolve())
    with (
        report.record_errors("the disk", "Choose another output_dir."),
        tempfile.TemporaryFile(dir=directory, buffering=0) as file,
    ):
        start_time = time.perf_counter()
        while file.tell() < _BENCHMARK_BYTES and time.perf_counter() - start_time < _BENCHMARK_SECONDS:
            file.write(block)
            os.fsync(file.fileno())
        throughput = file.tell() / (time.perf_counter() - start_time) / 1e6
        report.measures["disk write, MB/s"] = throughput
        if throughput < _MIN_DISK_MB_PER_SECOND:
            report.add_problem(
                f"The disk writes only {throughput:.0f} MB/s, and training blocks while a checkpoint is saved.",
                "Save checkpoints less often, or set output_dir to a faster disk.",
            )
