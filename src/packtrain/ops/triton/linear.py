"""Computes a group of linear layers, with their adapters and an optional GLU on their input, as one autograd function.

`packtrain.ops.linear` derives the gradients, and `projections.py` describes the folded products.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from packtrain.ops.autograd_context import AutogradContext
from packtrain.ops.glu import get_activation_coefficients
from packtrain.ops.linear import Projection
from packtrain.ops.triton.glu import apply_gate
from packtrain.ops.triton.launch import allocate_rows, extend_rows, flatten_rows
from packtrain.ops.triton.lora import (
    DropoutParams,
    add_dropout_gradient,
    compute_adapter_gradients,
    project_with_dropout,
    sample_dropout_params,
)
from packtrain.ops.triton.projections import Operands, ProjectionGroup


class LinearCall(NamedTuple):
    group: ProjectionGroup
    training: bool
    """Whether the adapters' dropout applies."""
    weights_version: object = None
    gate_coefficients: tuple[float, float] | None = None
    """The coefficients of the activation f, if the layers' input is f(gate) * values."""
    grad_reserved_columns: int = 0
    """The number of columns to reserve in the gradient of a gated input."""


def apply_projections(inputs: Tensor, call: LinearCall, values: Tensor | None = None) -> Tensor:
    """Return the members' outputs for `inputs`, [tokens, in_features], concatenated along the columns.

    With `call.gate_coefficients`, `inputs` is the gate. If `values` is None, the values follow it as further columns.
    """
    return _Projections.apply(inputs, values, call, *call.group.parameters)


def apply_triton_linear(rows: Tensor, projection: Projection, gate: Tensor | None, activation: str) -> Tensor:
    """Apply one layer without folding, because its weights may be gathered only while it runs.

    With `gate`, the layer's input is f(gate) * rows.
    """
    group = ProjectionGroup([projection], fold=False)
    rows = flatten_rows(rows, group.in_features)
    if gate is None:
        return apply_projections(rows, LinearCall(group, training=True))
    call = LinearCall(group, training=True, gate_coefficients=get_activation_coefficients(activation))
    return apply_projections(flatten_rows(gate, group.in_features), call, rows)


class _ProjectionsContext(AutogradContext, Protocol):
    call: LinearCall
    dropout: DropoutParams | None


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _ProjectionsContext, inputs: Tensor, values: Tensor | None, call: LinearCall, *parameters: Tensor
    ) -> Tensor:
        group = call.group
        operands = group.build_operands(inputs.dtype, call.weights_version)
        x = inputs
        if call.gate_coefficients:
            x = allocate_rows(inputs, group.in_features, group.reserved_columns)
            apply_gate(*_split_gate(inputs, values), call.gate_coefficients, x)
        dropout = sample_dropout_params(group.dropout) if call.training and group.dropout else None
        output, lora_hidden = _compute_output(x, group, operands, dropout)
        if call.gate_coefficients and lora_hidden is not None:
            # As a view it would keep the gated input alive, which the backward pass computes again.
            lora_hidden = lora_hidden.contiguous()
        needs_inputs = lora_hidden is not None or call.gate_coefficients or any(ctx.needs_input_grad[3:])
        ctx.save_for_backward(inputs if needs_inputs else None, values, lora_hidden)
        ctx.call = call
        ctx.dropout = dropout
        return output

    @staticmethod
    def backward(ctx: _ProjectionsContext, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, values, lora_hidden = ctx.saved_tensors
        call = ctx.call
        group = call.group
        grad = flatten_rows(grad, group.out_features)
        operands = group.build_operands(grad.dtype, call.weights_version)
        needs_grad = bool(call.gate_coefficients) or ctx.needs_input_grad[0]
        grad_inputs, grad_lora_hidden = _compute_input_gradient(grad, group, operands, ctx.dropout, needs_grad)
        del operands
        x = inputs
        grad_values = None
        if call.gate_coefficients:
            assert grad_inputs is not None
            x = grad_inputs
            grad_inputs = allocate_rows(x, 2 * group.in_features, call.grad_reserved_columns)
            apply_gate(*_split_gate(inputs, values), call.gate_coefficients, x, grad_inputs)
            if values is not None:
                grad_inputs, grad_values = grad_inputs.chunk(2, 1)

        grads = [
            torch.mm(grad[:, rows].T, x) if is_trained else None
            for rows, is_trained in zip(group.row_slices, ctx.needs_input_grad[3:], strict=False)
        ]
        if any(bias.requires_grad for bias in group.biases):
            grads += grad.sum(0, dtype=torch.float32).split(group.widths)
        else:
            grads += [None] * len(group.biases)
        if grad_lora_hidden is not None:
            assert group.layout
            grad_down, grad_up = compute_adapter_gradients(
                x, grad_lora_hidden, grad, lora_hidden, group.layout, ctx.dropout
            )
            grads += grad_down.split(group.layout.rank)
            grads += [grad_up[rows] for _, rows in group.adapters]
        return grad_inputs, grad_values, None, *grads


def _split_gate(inputs: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor]:
    gate, values = inputs.chunk(2, 1) if values is None else (inputs, values)
    return gate, values


def _compute_output(
    x: Tensor, group: ProjectionGroup, operands: Operands, dropout: DropoutParams | None
) -> tuple[Tensor, Tensor | None]:
    """Return the output, and the adapters' hidden values dropout(x) A^T."""
    products = [(x, weight) for weight in operands.weights]
    lora_hidden = None
    if operands.down is not None:
        if operands.folded_matrix is None:
            lora_hidden = allocate_rows(x, group.padded_rank, 0)
        else:
            extended = extend_rows(x, group.reserved_columns)
            lora_hidden = extended[:, group.in_features :]
            products = [(extended, operands.folded_matrix[: group.out_features])]
        if dropout:
            project_with_dropout(x, operands.down, lora_hidden, dropout)
        else:
            torch.mm(x, operands.down.T, out=lora_hidden)

    output = allocate_rows(x, group.out_features, 0)
    if len(products) == 1:
        targets = [output]
        biases = [torch.cat(group.biases)] if len(group.biases) > 1 else group.biases
    else:
        targets = list(output.split(group.widths, 1))
        biases = group.biases
    for index, ((left, weight), target) in enumerate(zip(products, targets, strict=True)):
        if biases:
            torch.addmm(biases[index].to(x.dtype), left, weight.T, out=target)
        else:
            torch.mm(left, weight.T, out=target)
    if lora_hidden is not None and operands.up is not None and operands.folded_matrix is None:
        output.addmm_(lora_hidden, operands.up.T)
    return output, lora_hidden


def _compute_input_gradient(
    grad: Tensor, group: ProjectionGroup, operands: Operands, dropout: DropoutParams | None, needs_grad: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of x, if `needs_grad`, and of the adapters' hidden values."""
    grad_lora_hidden = None
    if operands.up is not None:
        if operands.folded_matrix is not None and not dropout:
            extended = extend_rows(grad, group.reserved_columns)
            grad_lora_hidden = torch.mm(grad, operands.up, out=extended[:, group.out_features :])
            if not needs_grad:
                return None, grad_lora_hidden
            return torch.mm(extended, operands.folded_matrix[:, : group.in_features]), grad_lora_hidden
        grad_lora_hidden = torch.mm(grad, operands.up)
    if not needs_grad:
        return None, grad_lora_hidden

    grad_chunks = grad.split([weight.shape[0] for weight in operands.weights], 1)
    grad_x = torch.mm(grad_chunks[0], operands.weights[0])
    for grad_chunk, weight in zip(grad_chunks[1:], operands.weights[1:], strict=True):
        grad_x.addmm_(grad_chunk, weight)
    if grad_lora_hidden is not None and operands.down is not None:
        if dropout:
            add_dropout_gradient(grad_x, grad_lora_hidden, operands.down, dropout)
        else:
            grad_x.addmm_(grad_lora_hidden, operands.down)
    return grad_x, grad_lora_hidden
