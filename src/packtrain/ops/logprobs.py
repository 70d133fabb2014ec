"""Computes target log-probabilities in blocks of the vocabulary, so that the full logits are never materialized."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.dispatch import is_kernel_enabled
from packtrain.ops.matmul import apply_weight, get_compute_dtype, multiply_matrices

# The number of logits per block. On a CPU a block should fit in the cache, while a GPU needs few, large launches.
CPU_BLOCK_LOGITS = 1 << 20
GPU_BLOCK_LOGITS = 1 << 24
# A multiple of the GEMM tile width on both devices.
_COLUMN_ALIGNMENT = 384
# The Triton kernel processes chunks of full logit rows. The GEMM for the hidden states' gradient saturates a large GPU
# once its output has this many elements.
_CHUNK_OUTPUT_ELEMENTS = 1 << 22
_MAX_CHUNK_ROWS = 4096
_MAX_CHUNK_LOGITS = 5 << 27


@dataclass(frozen=True)
class LogitTransform:
    """A model's final logit transform: multiplication by `scale`, then tanh capping to (-softcap, softcap)."""

    scale: float = 1.0
    softcap: float | None = None


def estimate_head_bytes(device: torch.device, vocabulary_size: int, hidden_size: int, is_trained: bool) -> int:
    """Return the LM head's approximate peak temporary memory, excluding a few values per token."""
    if device.type == "cuda":
        return 2 * vocabulary_size * count_chunk_rows(vocabulary_size, hidden_size, is_trained)
    return 16 * _get_block_logit_count(device)


def count_chunk_rows(vocabulary_size: int, hidden_size: int, is_trained: bool) -> int:
    """Return the number of logit rows per chunk of the Triton head.

    If the weight `is_trained`, each chunk rewrites its full gradient, so chunks are as large as possible.
    """
    preferred_rows = _MAX_CHUNK_ROWS if is_trained else _CHUNK_OUTPUT_ELEMENTS // hidden_size
    row_count = min(preferred_rows, _MAX_CHUNK_LOGITS // vocabulary_size, _MAX_CHUNK_ROWS)
    return max(row_count // 128, 1) * 128


def _get_block_logit_count(device: torch.device) -> int:
    return CPU_BLOCK_LOGITS if device.type == "cpu" else GPU_BLOCK_LOGITS


def compute_logprobs_from_logits(logits: Tensor, targets: Tensor, return_top1: bool = False) -> Tensor:
    """Return the log-probabilities of `targets`, [n], from `logits`, [n, vocabulary].

    The result has the same form as that of `compute_chunked_logprobs`.
    """
    all_logprobs = logits.float().log_softmax(-1)
    logprobs = all_logprobs.gather(1, targets[:, None])[:, 0]
    return torch.stack([logprobs, logprobs >= all_logprobs.amax(1)], 1) if return_top1 else logprobs


def compute_chunked_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    return_top1: bool = False,
    loss_weights: Tensor | None = None,
) -> Tensor:
    """Return `log_softmax(hidden @ weight.T + bias)[targets]`, [n] in fp32, for `hidden` [n, hidden_size].

    With `return_top1` the result is [n, 2], and the second column is 1 where no token is more probable than the target.
    If `loss_weights`, [n] positive integers, is given, the loss's gradient with respect to the result must be a
    multiple of it.
    """
    hidden = hidden.to(get_compute_dtype(hidden))
    if is_kernel_enabled("triton.logprobs"):
        from packtrain.ops.triton.logprobs import compute_triton_logprobs

        logprobs, is_top1 = compute_triton_logprobs(hidden, weight, bias, targets, transform, loss_weights)
    else:
        logprobs, is_top1 = _Logprobs.apply(hidden, weight, bias, targets, transform, torch.is_grad_enabled())
    return torch.stack([logprobs, is_top1], 1) if return_top1 else logprobs


@dataclass(frozen=True)
class _LogitBlock:
    columns: slice
    weight: Tensor
    logits: Tensor
    """[n, block] in fp32. The consumer may overwrite it."""
    softcap_slope: Tensor | None
    """The derivative of the soft cap."""
    has_target: Tensor
    """[n, 1] Whether each row's target is in this block."""
    target_column: Tensor
    """[n, 1] The target's column in this block, or an arbitrary valid column where `has_target` is false."""


def _iter_logit_blocks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Iterator[_LogitBlock]:
    max_columns = _get_block_logit_count(hidden.device) // max(len(hidden), 1)
    block_size = max(max_columns // _COLUMN_ALIGNMENT, 1) * _COLUMN_ALIGNMENT
    for start in range(0, len(weight), block_size):
        columns = slice(start, start + block_size)
        block_weight = weight[columns].to(hidden.dtype)
        logits = apply_weight(hidden, block_weight.T)[0].float()
        if bias is not None:
            logits += bias[columns]
        if transform.scale != 1:
            logits *= transform.scale
        softcap_slope = None
        if transform.softcap:
            softcap_slope = 1 - logits.div_(transform.softcap).tanh_().square()
            logits *= transform.softcap
        offset = targets[:, None] - start
        column = offset.clamp(0, len(block_weight) - 1)
        yield _LogitBlock(columns, block_weight, logits, softcap_slope, offset == column, column)


class _LogprobsContext(AutogradContext, Protocol):
    transform: LogitTransform


class _Logprobs(torch.autograd.Function):
    """With p the softmax and t the target, d logprob / d logit_v is 1 - p_t at v = t and -p_v elsewhere.

    So d logprob / d hidden = (1 - p_t) W_t - sum over v != t of p_v W_v. The forward pass accumulates that sum with the
    online softmax, so a frozen head needs no logits in the backward pass. Excluding the target from the sums gives
    1 - p_t without cancellation, which keeps high-probability tokens accurate in 16 bits.
    """

    @staticmethod
    def forward(
        ctx: _LogprobsContext,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        is_grad_enabled: bool,
    ) -> tuple[Tensor, Tensor]:
        zeros = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        row_max = zeros - torch.inf
        target_logit = zeros
        target_slope = zeros + 1
        other_sum = zeros
        unit_grad = torch.zeros_like(hidden, dtype=torch.float32) if is_grad_enabled and hidden.requires_grad else None
        for block in _iter_logit_blocks(hidden, weight, bias, targets, transform):
            target_column = block.target_column
            has_target = block.has_target
            target_logit = torch.where(has_target, block.logits.gather(1, target_column), target_logit)
            new_max = torch.maximum(row_max, block.logits.amax(1, keepdim=True))
            rescale = (row_max - new_max).exp_()
            row_max = new_max
            other_exps = block.logits.sub_(row_max).exp_()
            other_exps.scatter_(1, target_column, other_exps.gather(1, target_column).masked_fill_(has_target, 0))
            other_sum = other_sum * rescale + other_exps.sum(1, keepdim=True)
            if unit_grad is not None:
                if block.softcap_slope is not None:
                    target_slope = torch.where(has_target, block.softcap_slope.gather(1, target_column), target_slope)
                    other_exps *= block.softcap_slope
                unit_grad.mul_(rescale).add_(apply_weight(other_exps.to(hidden.dtype), block.weight)[0])
        row_sum = other_sum + (target_logit - row_max).exp()
        logsumexp = row_max + row_sum.log()
        if unit_grad is not None:
            unit_grad = (other_sum * target_slope * weight[targets] - unit_grad).mul_(transform.scale / row_sum)
        ctx.save_for_backward(hidden, weight, bias, targets, unit_grad, logsumexp, other_sum / row_sum)
        ctx.transform = transform
        logprobs = target_logit - row_max - row_sum.log()
        is_top1 = target_logit >= row_max
        return logprobs[:, 0], is_top1[:, 0]

    @staticmethod
    def backward(ctx: _LogprobsContext, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, unit_grad, logsumexp, other_probability = ctx.saved_tensors
        grad = grad[:, None]
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        if grad_weight is not None or grad_bias is not None:
            for block in _iter_logit_blocks(hidden, weight, bias, targets, ctx.transform):
                target_column = block.target_column
                grad_logits = block.logits.sub_(logsumexp).exp_()
                target_entries = torch.where(block.has_target, -other_probability, grad_logits.gather(1, target_column))
                grad_logits.scatter_(1, target_column, target_entries)
                grad_logits *= -ctx.transform.scale * grad
                if block.softcap_slope is not None:
                    grad_logits *= block.softcap_slope
                if grad_weight is not None:
                    grad_weight[block.columns] = multiply_matrices(grad_logits.to(hidden.dtype).T, hidden)
                if grad_bias is not None:
                    grad_bias[block.columns] = grad_logits.sum(0)
        grad_hidden = None if unit_grad is None else unit_grad * grad
        return grad_hidden, grad_weight, grad_bias, None, None, None
