"""Selects which kernels replace the operators' PyTorch reference implementations."""

from collections.abc import Collection
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

KernelBackend = Literal["auto", "triton", "torch"]

# The probe enables them in this order, and `dequantize` and `dropout` run only inside `linear`.
TRITON_KERNELS = tuple(
    f"triton.{name}"
    for name in ("attention", "rms_norm", "rope", "linear", "dequantize", "dropout", "logprobs", "adamw")
)
CPU_KERNELS = tuple(f"cpu.{name}" for name in ("attention", "rms_norm", "rope", "gating", "matmul", "dropout"))

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# This is process-wide because autograd's worker threads read it. A model sets it before each forward pass.
_enabled_kernels: Collection[str] = CPU_KERNELS


def list_kernels(backend: KernelBackend, device: torch.device) -> tuple[str, ...]:
    """Return the names of the kernels that `backend` selects and `device` supports."""
    if not find_triton_blocker(backend, device):
        return TRITON_KERNELS
    return CPU_KERNELS if backend == "auto" and device.type == "cpu" else ()


def find_triton_blocker(backend: KernelBackend, device: torch.device) -> str | None:
    """Return the reason why Triton kernels cannot run for `backend` on `device`, or None if they can."""
    if backend == "torch":
        return "kernel_backend is torch"
    if device.type == "cpu" and backend == "triton" and find_spec("triton"):
        from triton import knobs

        return None if knobs.runtime.interpret else "on a CPU, Triton needs TRITON_INTERPRET=1"
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs an NVIDIA GPU from Ampere on"
    return None if find_spec("triton") else "Triton is not installed"


def enable_kernels(names: Collection[str]) -> None:
    """Make the operators use exactly the kernels in `names`."""
    global _enabled_kernels
    _enabled_kernels = names


def is_kernel_enabled(name: str) -> bool:
    return name in _enabled_kernels


def can_use_avx512_kernel(name: str, tensor: Tensor) -> bool:
    """Return whether CPU kernel `name` is enabled and supports `tensor`.

    These kernels take fp32 input, and rely on AVX-512's mask registers and 32 vector registers.
    """
    is_supported = _HAS_AVX512 and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.numel() > 0
    return is_supported and is_kernel_enabled(name)
