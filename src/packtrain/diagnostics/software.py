"""Checks library versions, devices and kernels."""

import os
import platform
import shutil
from importlib import import_module, metadata
from importlib.util import find_spec

import numpy as np
import torch
from packaging.requirements import Requirement
from torch.nn.functional import scaled_dot_product_attention

from packtrain.config.normalize import RunSpec
from packtrain.diagnostics.results import DiagnosticReport
from packtrain.ops.attention.metadata import AttentionParams, TrieMetadata
from packtrain.ops.attention.reference import compute_trie_attention
from packtrain.ops.dispatch import enable_kernels, find_triton_blocker, list_kernels
from packtrain.runtime.device import DTYPES, disable_bitsandbytes_downloads

_LIBRARIES = (
    "packtrain",
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "datasets",
    "bitsandbytes",
    "llvmlite",
    "deepspeed",
)


def check_versions(report: DiagnosticReport) -> None:
    """Record the library versions, and report each requirement of those libraries that is not satisfied."""
    installed = {name: version for name in _LIBRARIES if (version := _get_version(name))}
    report.facts["versions"] = ", ".join(map(" ".join, {"python": platform.python_version(), **installed}.items()))
    for name in installed:
        for requirement in map(Requirement, metadata.requires(name) or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                continue
            version = _get_version(requirement.name)
            if not version or not requirement.specifier.contains(version, prereleases=True):
                requirement_text = f"{requirement.name}{requirement.specifier}"
                report.add_problem(
                    f"{name} requires {requirement_text}, but the installed version is {version or 'none'}.",
                    f"pip install '{requirement_text}'",
                )


def check_devices(report: DiagnosticReport, spec: RunSpec) -> None:
    """Record the devices, and report GPUs that torch cannot use, that are of mixed models, or that are in use."""
    topology = spec.topology
    report.facts["native bf16"] = "yes" if topology.has_native_bf16 else f"no, so bf16: auto is {spec.precision}"
    if topology.device_type != "cuda":
        report.facts["devices"] = (
            f"{topology.device_type}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
        )
        if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
            fix = "Install a torch build for the CUDA version that nvidia-smi shows, or for an older version."
            report.add_problem(f"An NVIDIA driver is installed, but torch detects no GPU. This torch {build}.", fix)
        return
    gpus = [torch.cuda.get_device_properties(index) for index in range(topology.device_count)]
    names = [f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus]
    report.facts["devices"] = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    if len(set(names)) > 1:
        report.add_problem(
            "The GPUs are different models, so the slowest limits throughput.",
            "Select identical GPUs with CUDA_VISIBLE_DEVICES.",
        )
    with report.record_errors(
        "the GPU", "Install a torch build that supports this GPU, and check that its memory is free."
    ):
        torch.ones(1, device=spec.device).add_(1).item()
        free_bytes, total_bytes = torch.cuda.mem_get_info(spec.device)
        used_bytes = total_bytes - free_bytes
        if used_bytes > 2 << 30:
            report.add_problem(
                f"{used_bytes / 2**30:.1f} GiB of memory on {spec.device} is in use.",
                "Stop the other processes that nvidia-smi lists.",
            )


def check_kernels(report: DiagnosticReport, spec: RunSpec) -> None:
    """Record whether bitsandbytes, the attention kernel and DeepSpeed work on `spec.device`."""
    with report.record_errors("bitsandbytes", "Upgrade bitsandbytes. For details, run python -m bitsandbytes."):
        report.facts["bitsandbytes"] = _check_bitsandbytes(spec)
    with report.record_errors("fast attention", "Upgrade triton and install a C compiler. On a CPU, upgrade llvmlite."):
        report.facts["fast attention"] = _check_attention(spec)
    with report.record_errors(
        "deepspeed", "Install the CUDA toolkit and set CUDA_HOME, or uninstall deepspeed and use FSDP."
    ):
        report.facts["deepspeed"] = _check_deepspeed(spec)


def _check_bitsandbytes(spec: RunSpec) -> str:
    """Verify an NF4 round trip, and return the status to report."""
    disable_bitsandbytes_downloads()
    functional = import_module("bitsandbytes.functional")
    weight = torch.randn(64, 64, device=spec.device, dtype=DTYPES[spec.precision])
    quantized_weight, quant_state = functional.quantize_4bit(weight, quant_type="nf4")
    _assert_close(functional.dequantize_4bit(quantized_weight, quant_state), weight, tolerance=0.2)
    return "works"


def _check_attention(spec: RunSpec) -> str:
    """Compare trie attention on one causal sequence with PyTorch's attention, and return the status to report."""
    device = torch.device(spec.device)
    kernels = list_kernels(spec.config.kernel_backend, device)
    enable_kernels(kernels)
    token_count = 32
    query = torch.randn(token_count, 2, 64, device=device, dtype=DTYPES[spec.precision])
    node_indices = torch.arange(token_count, device=device)
    trie_metadata = TrieMetadata(
        segment_lengths=(token_count,),
        path_lengths=(token_count,),
        sample_lengths=(token_count,),
        paths=node_indices,
        subtree_ends=torch.full_like(node_indices, token_count),
        positions=node_indices,
        host_subtree_ends=np.full(token_count, token_count),
        host_positions=np.arange(token_count),
    )
    actual = compute_trie_attention(query, query, query, trie_metadata, AttentionParams(0.125))
    reference_input = query.transpose(0, 1).float()
    expected = scaled_dot_product_attention(reference_input, reference_input, reference_input, is_causal=True)
    _assert_close(actual.transpose(0, 1), expected, tolerance=0.02)
    if kernels:
        return "works"
    return f"works with the per-segment PyTorch fallback; {find_triton_blocker(spec.config.kernel_backend, device)}"


def _check_deepspeed(spec: RunSpec) -> str:
    """Import DeepSpeed if it is installed, and return the status to report."""
    if not find_spec("deepspeed"):
        return "not installed; pip install 'packtrain[deepspeed]'"
    import_module("deepspeed.runtime.engine")
    if spec.device == "cpu" or shutil.which("nvcc"):
        return "imports"
    return "imports; nvcc is missing, so its Adam optimizer requires torch_adam"


def _get_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _assert_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Raise ValueError if the relative L2 error of `actual` exceeds `tolerance` or is NaN."""
    relative_error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not relative_error <= tolerance:
        raise ValueError(f"the relative error is {relative_error:.2g}, and the tolerance is {tolerance}")
