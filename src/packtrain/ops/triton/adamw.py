"""Updates many bf16 weights with AdamW in one launch, with the stochastic rounding of `packtrain.ops.rounding`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from packtrain.ops.rounding import NOISE_STRIDE
from packtrain.ops.transfer import copy_to_device
from packtrain.ops.triton.launch import launch_kernel

ALIGNMENT_BYTES = 16
_CHUNK = 1 << 15
_BLOCK = 1 << 11


@triton.jit
def _get_pointer(address: tl.tensor) -> tl.tensor:
    # The elements are typed as 16-bit integers, because loads and stores convert bf16 with bit operations.
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.int16)), 16)


@triton.jit
def _load_bf16(pointers: tl.tensor, in_range: tl.tensor) -> tl.tensor:
    return (tl.load(pointers, in_range, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _store_rounded(pointers: tl.tensor, values: tl.tensor, noise: tl.tensor, in_range: tl.tensor) -> None:
    tl.store(pointers, ((values.to(tl.int32, bitcast=True) + (noise & 0xFFFF)) >> 16).to(tl.int16), in_range)


@triton.jit(do_not_specialize=["records", "tensor_indices", "corrections"])
def _adamw_kernel(
    records: tl.tensor, tensor_indices: tl.tensor, corrections: tl.tensor, decay: tl.tensor, first_rate: tl.tensor,
    second_rate: tl.tensor, epsilon: tl.tensor, NOISE_STRIDE: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tensor_index = tl.load(tensor_indices + tl.program_id(0))
    # A record has four addresses, the element count, the index of the first chunk and three noise offsets.
    record = records + 9 * tensor_index
    weight, grad = _get_pointer(record), _get_pointer(record + 1)
    first_moment, second_moment = _get_pointer(record + 2), _get_pointer(record + 3)
    element_count = tl.multiple_of(tl.load(record + 4), 8)
    chunk_start = (tl.program_id(0) - tl.load(record + 5)) * CHUNK
    weight_noise_offset = tl.load(record + 6).to(tl.int32)
    first_noise_offset = tl.load(record + 7).to(tl.int32)
    second_noise_offset = tl.load(record + 8).to(tl.int32)
    step_size = tl.load(corrections + 2 * tensor_index)
    second_correction = tl.load(corrections + 2 * tensor_index + 1)
    for start in range(0, tl.minimum(element_count - chunk_start, CHUNK).to(tl.int32), BLOCK):
        offsets = chunk_start + start + tl.arange(0, BLOCK)
        in_range = offsets < element_count
        w = _load_bf16(weight + offsets, in_range)
        g = _load_bf16(grad + offsets, in_range)
        m = _load_bf16(first_moment + offsets, in_range)
        v = _load_bf16(second_moment + offsets, in_range)
        m += first_rate * (g - m)
        v += second_rate * (g * g - v)
        w -= decay * w + step_size * m / (tl.sqrt_rn(v) * second_correction + epsilon)
        noise = offsets.to(tl.int32) * NOISE_STRIDE
        _store_rounded(weight + offsets, w, noise + weight_noise_offset, in_range)
        _store_rounded(first_moment + offsets, m, noise + first_noise_offset, in_range)
        _store_rounded(second_moment + offsets, v, noise + second_noise_offset, in_range)


def can_use_adamw_kernel(tensor: Tensor) -> bool:
    """Return whether `tensor` is contiguous bf16 and is aligned for the kernel's 16-byte loads and stores."""
    is_aligned = tensor.numel() % 8 == 0 and tensor.data_ptr() % ALIGNMENT_BYTES == 0
    return tensor.dtype == torch.bfloat16 and tensor.is_contiguous() and is_aligned


def step_adamw(
    tensors: Sequence[Sequence[Tensor]],
    steps: NDArray[np.float64],
    noise_offsets: NDArray[np.int64],
    group: Mapping[str, Any],
) -> None:
    """Update each (weight, gradient, first moment, second moment) of `tensors` in place. All must be on one device.

    `steps`, [weights], counts each weight's updates including this one. `noise_offsets`, [weights, 3], has uniform
    random integers below 2**16. `group` is a parameter group of `torch.optim.AdamW`.
    """
    first_beta, second_beta = group["betas"]
    learning_rate = float(group["lr"])
    element_counts = np.array([parameter_tensors[0].numel() for parameter_tensors in tensors])
    chunk_counts = -(-element_counts // _CHUNK)
    addresses = np.array([[tensor.data_ptr() for tensor in parameter_tensors] for parameter_tensors in tensors])
    records = np.column_stack([addresses, element_counts, chunk_counts.cumsum() - chunk_counts, noise_offsets])
    tensor_indices = np.repeat(np.arange(len(tensors)), chunk_counts)
    corrections = np.column_stack([learning_rate / (1 - first_beta**steps), (1 - second_beta**steps) ** -0.5])
    device = tensors[0][0].device
    launch_kernel(
        _adamw_kernel, (len(tensor_indices),),
        *copy_to_device([records, tensor_indices], np.int64, device),
        *copy_to_device([corrections], np.float32, device),
        learning_rate * group["weight_decay"], 1.0 - first_beta, 1.0 - second_beta, float(group["eps"]),
        NOISE_STRIDE, _CHUNK, _BLOCK, num_warps=8,
    )  # fmt: skip
