"""Rounds fp32 values to bf16 stochastically."""

import torch
from torch import Tensor

# 2**16 divided by the golden ratio: successive multiples spread evenly over the 16 bits that bf16 drops.
NOISE_STRIDE = 40503


def round_stochastically(values: Tensor, noise_offset: int) -> Tensor:
    """Return `values` in bf16, each rounded up with the probability that preserves its expectation.

    `values` is overwritten. `noise_offset` is a uniform random integer below 2**16. One random number dithers the whole
    tensor, and each element's noise is still uniform. That is much cheaper than one per element, and is identical on
    every rank and device.
    """
    noise = torch.arange(values.numel(), dtype=torch.int32, device=values.device)
    noise.mul_(NOISE_STRIDE).add_(noise_offset).bitwise_and_(0xFFFF)
    values.view(torch.int32).add_(noise.view(values.shape)).bitwise_and_(-0x10000)
    return values.to(torch.bfloat16)
