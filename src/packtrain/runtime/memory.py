"""Measures a device's memory usage and limits, and configures glibc's allocator for CPU training."""

import ctypes
import gc
import mmap
import platform
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# The parameter numbers of mallopt(3).
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def get_allocated_bytes(device: str) -> int:
    """Return the memory that this process has allocated on `device`."""
    if device == "cpu":
        return int(psutil.Process().memory_info().rss)
    return torch.mps.current_allocated_memory() if device == "mps" else torch.cuda.memory_allocated(device)


def get_peak_bytes(device: str) -> int:
    """Return this process's peak allocation on `device`. MPS records no peak, so there it is the current one."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return get_allocated_bytes(device) if device == "mps" else torch.cuda.max_memory_allocated(device)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def get_available_bytes(device: str, process_count: int) -> int:
    """Return how much more this process can allocate on `device`. `process_count` processes share the host's memory."""
    if device == "mps":
        return torch.mps.recommended_max_memory() - get_allocated_bytes(device)
    if device != "cpu":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
        return min(free_bytes + torch.cuda.memory_reserved(device), allowed_bytes) - get_allocated_bytes(device)
    available_sizes = [
        host_bytes // process_count
        for host_bytes in (psutil.virtual_memory().available, *list_cgroup_available_bytes())
    ]
    memory_info = psutil.Process().memory_info()
    for limit_type, used_bytes in (
        (resource.RLIMIT_AS, memory_info.vms),
        (resource.RLIMIT_DATA, getattr(memory_info, "data", 0)),
    ):
        if (limit_bytes := resource.getrlimit(limit_type)[0]) != resource.RLIM_INFINITY:
            available_sizes.append(limit_bytes - used_bytes)
    return min(available_sizes)


def get_capacity_bytes(device: str) -> int:
    """Return the total memory of `device`. For the CPU, cgroup limits apply."""
    if device == "cpu":
        return min(
            psutil.virtual_memory().total, *(limit_bytes for limit_bytes, _ in read_cgroup_limits()), sys.maxsize
        )
    return (
        torch.mps.recommended_max_memory() if device == "mps" else torch.cuda.get_device_properties(device).total_memory
    )


def measure_transient_bytes(device: str, function: Callable[[], object]) -> int:
    """Call `function`, and return the CUDA memory that it allocates only temporarily, such as for gathered weights."""
    if not device.startswith("cuda"):
        function()
        return 0
    torch.cuda.reset_peak_memory_stats(device)
    function()
    return torch.cuda.max_memory_allocated(device) - get_allocated_bytes(device)


def list_cgroup_available_bytes(root: Path = Path("/")) -> list[int]:
    return [limit_bytes - used_bytes for limit_bytes, used_bytes in read_cgroup_limits(root)]


def read_cgroup_limits(root: Path = Path("/")) -> list[tuple[int, int]]:
    """Return (limit, usage) in bytes for each cgroup that limits this process. Unmapped page cache is not counted."""
    # For cgroup v2 ("") and v1 ("memory"): the limit's file, and the memory.stat keys that count towards it.
    controller_files = {
        "": ("memory.max", ("anon", "shmem", "file_mapped")),
        "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem", "total_mapped_file")),
    }
    cgroup_file = root / "proc/self/cgroup"
    limits = []
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controller, cgroup_path = line.split(":", 2)
        if controller not in controller_files:
            continue
        limit_file, usage_keys = controller_files[controller]
        for group in (Path(cgroup_path), *Path(cgroup_path).parents):
            directory = root / "sys/fs/cgroup" / controller / group.relative_to("/")
            # A container sees only some of the groups, and one without a limit says "max".
            with suppress(OSError, ValueError):
                usage = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                limit_bytes = int((directory / limit_file).read_text())
                limits.append((limit_bytes, sum(int(usage.get(key, 0)) for key in usage_keys)))
    return limits


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure. Among torch's allocators, only CUDA's has its own error type."""
    patterns = ("can't allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")
    has_oom_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return has_oom_type or (isinstance(error, RuntimeError) and any(pattern in str(error) for pattern in patterns))


def enable_heap_retention(expected_bytes: int) -> None:
    """Optimize for speed: keep freed memory in a heap of huge pages, so that packs cause no repeated page faults.

    `expected_bytes` is the size of the heap region for which huge pages are requested.
    """
    if not _GLIBC:
        return
    for option, value in ((_M_MXFAST, 0), (_M_TRIM_THRESHOLD, -1), (_M_MMAP_THRESHOLD, 32 << 20), (_M_MMAP_MAX, 0)):
        _GLIBC.mallopt(option, value)
    # The untouched block uses no physical memory, and the madvise setting persists after it is freed.
    _GLIBC.malloc.restype = ctypes.c_void_p
    if address := _GLIBC.malloc(ctypes.c_size_t(expected_bytes)):
        _GLIBC.madvise(ctypes.c_void_p(address & -mmap.PAGESIZE), ctypes.c_size_t(expected_bytes), mmap.MADV_HUGEPAGE)
        _GLIBC.free(ctypes.c_void_p(address))
    _GLIBC.mallopt(_M_MMAP_MAX, 1 << 16)


def disable_heap_retention() -> None:
    """Optimize for peak memory: mmap each tensor separately, because fragmentation can double a heap's size."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 18)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 1 << 24)
        _GLIBC.malloc_trim(0)
