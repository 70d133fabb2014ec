"""Dequantizes weights, with a Triton kernel or with the quantization library's own function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from packtrain.ops.dispatch import is_kernel_enabled


class QuantState(Protocol):
    """The fields of bitsandbytes' `QuantState` that the Triton kernel reads."""

    code: Tensor
    absmax: Tensor
    blocksize: int
    nested: bool
    """Whether `absmax` is itself quantized. Only then are `state2` and `offset` set."""
    state2: "QuantState"
    offset: Tensor


@dataclass(frozen=True)
class Dequantizer:
    """Converts one layer's quantized weight to floats."""

    reference: Callable[[Tensor], Tensor]
    shape: tuple[int, int]
    """(out_features, in_features)"""
    state_4bit: QuantState | None = None
    """None unless the weight is quantized to 4 bits."""

    def __call__(self, weight: Tensor) -> Tensor:
        return self.reference(weight)

    def dequantize_into(self, weight: Tensor, output: Tensor) -> None:
        """Dequantize `weight` into `output`, [out_features, in_features], which may have any row stride."""
        if self.state_4bit is not None and self.shape[1] % 2 == 0 and is_kernel_enabled("triton.dequantize"):
            from packtrain.ops.triton.dequantize import dequantize_4bit

            dequantize_4bit(weight, self.state_4bit, output)
        else:
            output.copy_(self.reference(weight))
