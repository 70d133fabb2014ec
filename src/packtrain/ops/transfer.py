"""Copies index arrays from the host to a device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor


def copy_to_device(arrays: Sequence[NDArray], dtype: DTypeLike, device: torch.device | str) -> tuple[Tensor, ...]:
    """Return each of `arrays`, flattened and cast to `dtype`, on `device`.

    All arrays are transferred in one copy. On CUDA it is from pinned memory, so the host does not block.
    """
    buffer = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=dtype))
    is_pinned = torch.device(device).type == "cuda"
    buffer = (buffer.pin_memory() if is_pinned else buffer).to(device, non_blocking=is_pinned)
    return buffer.split([array.size for array in arrays])
