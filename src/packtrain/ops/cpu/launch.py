"""Runs a kernel's tasks on torch's own OpenMP threads.

A second thread pool would be slower, because each pool's idle threads spin on the cores that the other needs.
"""

import ctypes
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from packtrain.ops.cpu.jit import compile_kernel

_KernelFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# GNU's, LLVM's and Intel's runtimes all have this entry point, and a lookup in torch's library finds the one it uses.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_tasks(kernel: Callable[..., None], task_count: int, *arguments: Tensor | int, **constants: object) -> None:
    """Call `kernel(task, *arguments, **constants)` for each task in `range(task_count)`, in parallel.

    The kernel is compiled once for each combination of `constants` and of the tensors' dtypes and ranks.
    """
    words = [0, task_count]
    argument_types: list[tuple[torch.dtype | None, int]] = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            if argument.numel() and not (
                argument.is_cpu and argument.data_ptr() and 1 in (argument.stride(-1), argument.shape[-1])
            ):
                raise ValueError(
                    f"{kernel.__name__} needs CPU tensors with a contiguous last axis, "
                    f"but got strides {argument.stride()} on {argument.device}"
                )
            words += argument.data_ptr(), *argument.shape, *argument.stride()[:-1]
            argument_types.append((argument.dtype, argument.dim()))
        else:
            words.append(argument)
            argument_types.append((None, 0))
    function_address, _engine = compile_kernel(kernel, tuple(argument_types), **constants)
    function = _KernelFunction(function_address)
    argument_block = array("q", words)
    block_address = ctypes.c_void_p(argument_block.buffer_info()[0])
    if _gomp_parallel and task_count > 1:
        _gomp_parallel(function, block_address, torch.get_num_threads(), 0)
    else:
        function(block_address)


def require_shape(tensor: Tensor, *shape: int) -> None:
    """Raise ValueError unless `tensor` has `shape`.

    A kernel would read out of bounds in a smaller tensor, such as a sharded weight that has not been gathered.
    """
    if tensor.shape != shape:
        raise ValueError(f"the kernel needs a tensor of shape {shape}, but got {tuple(tensor.shape)}")


def ensure_contiguous_rows(tensor: Tensor) -> Tensor:
    """Return `tensor` with a contiguous last axis, copying it only if necessary."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
