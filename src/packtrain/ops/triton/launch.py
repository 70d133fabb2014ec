"""Launches kernels, and allocates the row-major buffers that they read and write."""

import torch
import triton
from torch import Tensor


def launch_kernel(
    kernel: triton.JITFunction, grid: tuple[int, ...], first_tensor: Tensor, *arguments: object, **options: object
) -> None:
    """Run `kernel(first_tensor, *arguments)` on the device of `first_tensor`, instead of the current device."""
    with torch.cuda.device_of(first_tensor):
        # Triton's default for fused multiply-adds changes between its releases.
        kernel[grid](first_tensor, *arguments, enable_fp_fusion=True, **options)


def get_architecture() -> int | None:
    """Return the compute capability that kernels compile for, such as 90, or None under the interpreter."""
    return None if triton.knobs.runtime.interpret else int(triton.runtime.driver.active.get_current_target().arch)


def ceil_divide(count: int, size: int) -> int:
    """Return `triton.cdiv(count, size)` without the microseconds of host overhead that its wrapper adds."""
    return -(-count // size)


def round_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def flatten_rows(tensor: Tensor, width: int) -> Tensor:
    """View `tensor` as [rows, width] with contiguous columns, copying it only if its strides require that."""
    rows = tensor if tensor.dim() == 2 and tensor.shape[1] == width else tensor.reshape(-1, width)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def allocate_rows(like: Tensor, width: int, reserved_columns: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialized [len(like), width] view of a buffer with `reserved_columns` more, for `extend_rows`."""
    buffer = like.new_empty(like.shape[0], width + reserved_columns, dtype=dtype)
    if not reserved_columns:
        return buffer
    buffer.reserved_columns = reserved_columns  # type: ignore[attr-defined]
    return buffer[:, :width]


def extend_rows(rows: Tensor, reserved_columns: int) -> Tensor:
    """Return `rows` followed by `reserved_columns` writable columns, copying unless `allocate_rows` reserved them."""
    row_count, width = rows.shape
    buffer = rows._base
    if getattr(buffer, "reserved_columns", None) == reserved_columns:
        assert buffer is not None
        if buffer.shape == (row_count, width + reserved_columns):
            # `data` has its own version counter, so a write to the new columns does not invalidate `rows`.
            return buffer.data
    extended = rows.new_empty(row_count, width + reserved_columns)
    extended[:, :width] = rows
    return extended
