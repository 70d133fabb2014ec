"""Computes the LM head in chunks of rows: one GEMM gives the logits, and a kernel overwrites them with their gradient.

With p the softmax, t the target and c the logit transform's derivative, E = d logprob / d logits = (onehot(t) - p) c.
For incoming gradients g, dh = g * (E W) and dW = E^T (g * h). E W does not depend on g, so the forward pass computes
it. It computes dW too if g is known up to a factor. Only otherwise does the backward pass compute the logits again.
"""

from collections.abc import Iterator
from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.logprobs import LogitTransform, count_chunk_rows
from packtrain.ops.triton.launch import ceil_divide, launch_kernel, round_to_power_of_two

_MAX_BLOCK = 8192
# Most probabilities over a large vocabulary would be subnormal in fp16, so E is stored times this.
_FP16_FACTOR = 2.0**14


@triton.jit
def _transform_logits(logits: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the model's final logits, and the cap's slope."""
    x = logits.to(tl.float32) * SCALE
    slope = 1.0
    if SOFTCAP > 0:
        tanh = 2 * tl.sigmoid(x * (2 / SOFTCAP)) - 1
        x = tanh * SOFTCAP
        slope = 1 - tanh * tanh
    return x, slope


@triton.jit(do_not_specialize=["targets", "logprobs", "is_top1", "writes_gradient"])
def _logprobs_kernel(
    logits: tl.tensor, targets: tl.tensor, logprobs: tl.tensor, is_top1: tl.tensor, logit_stride: tl.tensor,
    writes_gradient: tl.tensor, factor: tl.tensor, VOCABULARY_SIZE: tl.constexpr, SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * logit_stride
    target = tl.load(targets + row).to(tl.int32)
    target_logit = _transform_logits(tl.load(logits + target), SCALE, SOFTCAP)[0]
    # Excluding the target from the sum gives 1 - p_t without cancellation, which keeps probable tokens accurate.
    row_max = target_logit
    other_sum = tl.zeros_like(row_max)
    for start in range(0, VOCABULARY_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, _ = _transform_logits(tl.load(logits + columns, columns < VOCABULARY_SIZE, 0.0), SCALE, SOFTCAP)
        x = tl.where((columns < VOCABULARY_SIZE) & (columns != target), x, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(x))
        other_sum = other_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max))
        row_max = new_max
    row_sum = other_sum + tl.exp(target_logit - row_max)
    tl.store(logprobs + row, target_logit - row_max - tl.log(row_sum))
    tl.store(is_top1 + row, (target_logit >= row_max).to(tl.float32))
    if writes_gradient:
        # Every thread has read the target's logit before one of them overwrites it.
        tl.debug_barrier()
        # The end of the row was read last, so it is the most likely part to be in the cache.
        for block in range(tl.cdiv(VOCABULARY_SIZE, BLOCK)):
            columns = (tl.cdiv(VOCABULARY_SIZE, BLOCK) - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            x, slope = _transform_logits(tl.load(logits + columns, columns < VOCABULARY_SIZE, 0.0), SCALE, SOFTCAP)
            grad_logits = tl.where(columns == target, other_sum, -tl.exp(tl.minimum(x - row_max, 0.0)))
            tl.store(logits + columns, grad_logits * slope * (factor / row_sum), columns < VOCABULARY_SIZE)


def compute_triton_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    loss_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and top-1 flags, both [n]. See `compute_chunked_logprobs` for the arguments."""
    # In fp16, dW needs the loss scale, which only the backward pass has.
    known_loss_weights = (
        None if loss_weights is None or hidden.dtype == torch.float16 else loss_weights.to(hidden.device).float()
    )
    return _Logprobs.apply(hidden, weight, bias, targets, transform, known_loss_weights, torch.is_grad_enabled())


class _LogitChunks:
    """Computes the logits chunk by chunk in one reused buffer."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> None:
        self.hidden = hidden
        self.weight = weight.to(hidden.dtype)
        self.bias = None if bias is None else bias.to(hidden.dtype)
        self.targets = targets
        self.transform = transform
        self.factor = _FP16_FACTOR if hidden.dtype == torch.float16 else 1.0
        self.alpha = transform.scale / self.factor
        self.max_rows = count_chunk_rows(weight.shape[0], weight.shape[1], weight.requires_grad)
        self.logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        self.is_top1 = torch.empty_like(self.logprobs)

    def iter_chunks(self, writes_gradient: bool) -> Iterator[tuple[slice, Tensor]]:
        """Fill `logprobs` and `is_top1` for each chunk, and yield its row slice with the buffer, [rows, vocabulary].

        With `writes_gradient` the buffer contains E / `alpha`, and otherwise the logits.
        """
        row_count = len(self.hidden)
        vocabulary_size = len(self.weight)
        chunk_rows = max(min(self.max_rows, row_count), 1)
        # Aligned rows allow vectorized loads in the GEMMs and the kernel for any vocabulary size.
        buffer = self.hidden.new_empty(chunk_rows, ceil_divide(vocabulary_size, 64) * 64)
        block = min(round_to_power_of_two(vocabulary_size), _MAX_BLOCK)
        for start in range(0, row_count, chunk_rows):
            rows = slice(start, min(start + chunk_rows, row_count))
            logits = buffer[: rows.stop - start, :vocabulary_size]
            if self.bias is None:
                torch.mm(self.hidden[rows], self.weight.T, out=logits)
            else:
                torch.addmm(self.bias, self.hidden[rows], self.weight.T, out=logits)
            launch_kernel(
                _logprobs_kernel, (len(logits),), logits, self.targets[rows], self.logprobs[rows], self.is_top1[rows],
                buffer.stride(0), int(writes_gradient), self.factor, vocabulary_size, float(self.transform.scale),
                float(self.transform.softcap or 0), block, num_warps=max(block // 512, 1),
            )  # fmt: skip
            yield rows, logits


class _ParameterGradients:
    """Sums dW and the bias's gradient over the chunks, for incoming gradients `grad`."""

    def __init__(self, chunks: _LogitChunks, weight: Tensor, bias: Tensor | None, grad: Tensor) -> None:
        self.chunks = chunks
        self.grad = grad[:, None]
        self.weight = torch.zeros_like(weight) if weight.requires_grad else None
        self.bias = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and bias.requires_grad else None

    def add_chunk(self, rows: slice, grad_logits: Tensor) -> None:
        alpha = self.chunks.alpha
        if self.weight is not None:
            weighted_hidden = (self.chunks.hidden[rows] * self.grad[rows]).to(grad_logits.dtype)
            if self.weight.dtype == grad_logits.dtype:
                self.weight.addmm_(grad_logits.T, weighted_hidden, alpha=alpha)
            else:
                self.weight += grad_logits.new_empty(self.weight.shape).addmm_(
                    grad_logits.T, weighted_hidden, beta=0, alpha=alpha
                )
        if self.bias is not None:
            row_weights = self.grad[rows].T.to(grad_logits.dtype)
            chunk_gradient = grad_logits.new_empty(1, len(self.bias))
            chunk_gradient.addmm_(row_weights, grad_logits, beta=0, alpha=alpha)
            self.bias += chunk_gradient[0]


class _LogprobsContext(AutogradContext, Protocol):
    transform: LogitTransform
    parameter_grads: list[Tensor | None] | None
    """The weight's and the bias's gradients up to a factor, if the forward pass computed them."""


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _LogprobsContext,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        loss_weights: Tensor | None,
        is_grad_enabled: bool,
    ) -> tuple[Tensor, Tensor]:
        chunks = _LogitChunks(hidden, weight, bias, targets, transform)
        unit_grad = hidden.new_empty(hidden.shape) if is_grad_enabled and ctx.needs_input_grad[0] else None
        gradients = None
        if is_grad_enabled and loss_weights is not None and any(ctx.needs_input_grad[1:3]):
            gradients = _ParameterGradients(chunks, weight, bias, loss_weights)
        for rows, grad_logits in chunks.iter_chunks(writes_gradient=unit_grad is not None or gradients is not None):
            if unit_grad is not None:
                unit_grad[rows].addmm_(grad_logits, chunks.weight, beta=0, alpha=chunks.alpha)
            if gradients:
                gradients.add_chunk(rows, grad_logits)
        ctx.save_for_backward(hidden, weight, bias, targets, unit_grad, loss_weights)
        ctx.transform = transform
        # These are not activations, so they stay out of the saved tensors, which the memory planner counts per token.
        ctx.parameter_grads = [gradients.weight, gradients.bias] if gradients else None
        ctx.mark_non_differentiable(chunks.is_top1)
        return chunks.logprobs, chunks.is_top1

    @staticmethod
    def backward(ctx: _LogprobsContext, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, unit_grad, loss_weights = ctx.saved_tensors
        parameter_grads: list[Tensor | None] = [None, None]
        if ctx.parameter_grads:
            factor = grad.sum() / loss_weights.sum().clamp(min=1)
            parameter_grads = [
                None if gradient is None else _scale_in_place(gradient, factor) for gradient in ctx.parameter_grads
            ]
            ctx.parameter_grads = None
        elif any(ctx.needs_input_grad[1:3]):
            chunks = _LogitChunks(hidden, weight, bias, targets, ctx.transform)
            gradients = _ParameterGradients(chunks, weight, bias, grad)
            for rows, grad_logits in chunks.iter_chunks(writes_gradient=True):
                gradients.add_chunk(rows, grad_logits)
            parameter_grads = [gradients.weight, gradients.bias]
        grad_hidden = None if unit_grad is None else unit_grad * grad[:, None]
        return grad_hidden, *parameter_grads, None, None, None, None


def _scale_in_place(tensor: Tensor, factor: Tensor) -> Tensor:
    """Multiply `tensor` by the scalar `factor`. A zero-dimensional operand would be rounded to the tensor's dtype."""
    return tensor.mul_(factor[None])
