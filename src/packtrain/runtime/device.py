"""Detects this process's device and ranks, and configures the process for training."""

import os
from collections.abc import Mapping

import psutil
import torch

from packtrain.config.normalize import Topology
from packtrain.errors import UserError
from packtrain.utils.environment import set_default_variables, set_torch_thread_count

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def detect_topology() -> Topology:
    """Return the fastest available device type, with the ranks that the launcher set in the environment."""
    rank_fields = read_ranks(os.environ)
    if not read_environment_flag("ACCELERATE_USE_CPU"):
        if torch.cuda.is_available():
            # is_bf16_supported() would make a context on GPU 0 from every rank.
            device_count = torch.cuda.device_count()
            has_native_bf16 = all(torch.cuda.get_device_capability(device) >= (8, 0) for device in range(device_count))
            return Topology("cuda", has_native_bf16, device_count, **rank_fields)
        if torch.backends.mps.is_available():
            return Topology("mps", False, 1, **rank_fields)
    features = torch.cpu.get_capabilities()
    return Topology("cpu", bool(features.get("avx512_bf16") or features.get("amx_bf16")), 1, **rank_fields)


def read_ranks(environment: Mapping[str, str]) -> dict[str, int]:
    """Return `Topology`'s rank fields from `environment`.

    Only RANK indicates a launcher, because a cluster may set WORLD_SIZE in every shell.
    """

    def read_integer(name: str, default: int) -> int:
        try:
            return int(environment.get(name) or default)
        except ValueError:
            raise UserError(f'the variable {name} is "{environment[name]}", but should be an integer.') from None

    rank_fields = {
        "world_size": 1,
        "local_world_size": 1,
        "rank": 0,
        "local_rank": max(read_integer("LOCAL_RANK", 0), 0),
    }
    if read_integer("RANK", -1) < 0:
        return rank_fields
    rank = read_integer("RANK", 0)
    world_size = read_integer("WORLD_SIZE", 1)
    if rank >= world_size:
        raise UserError(f"the variable RANK is {rank}, but WORLD_SIZE is {world_size}. Set both, or unset RANK.")
    local_world_size = read_integer("LOCAL_WORLD_SIZE", read_integer("LOCAL_SIZE", 1))
    return rank_fields | {"world_size": world_size, "local_world_size": local_world_size, "rank": rank}


def disable_bitsandbytes_downloads() -> None:
    """Declare a local inference kernel, because on some CPUs importing bitsandbytes downloads one from the Hub."""
    set_default_variables(LOCAL_KERNELS=f"kernels-community/quantization-bitsandbytes={os.devnull}")


def read_environment_flag(name: str) -> bool:
    """Return whether the environment variable `name` is true. Launchers also set their variables to `false`."""
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def configure_cpu_training(topology: Topology) -> None:
    """Set the thread count and the libraries' environment variables for training on the CPU."""
    # accelerate imports DeepSpeed wherever it is installed, and it would warn that it found no GPU.
    set_default_variables(DS_ACCELERATOR="cpu")
    configure_thread_count(topology)
    # oneDNN caches half a megabyte for each matmul shape, and every pack has a few dozen new shapes.
    set_default_variables(ONEDNN_PRIMITIVE_CACHE_CAPACITY="64", LRU_CACHE_CAPACITY="64")


def configure_thread_count(topology: Topology) -> None:
    """Divide the CPU cores among the local ranks, if a launcher limited each process to one thread.

    That default of `accelerate launch` and torchrun suits only work that runs entirely on GPUs.
    """
    has_launcher = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    if has_launcher and os.environ.get("OMP_NUM_THREADS") == "1":
        core_count = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            core_count = min(core_count, len(os.sched_getaffinity(0)))
        set_torch_thread_count(max(core_count // topology.local_world_size, 1))
