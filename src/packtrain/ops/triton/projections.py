"""Holds the operands of linear layers that share an input, and folds their adapters into one matrix.

The folded matrix is [[W, scale * B], [A, unused]], with the layers' W and A stacked and their B on a block diagonal.
Activations have reserved columns for the low-rank products, so each pass is one GEMM that accumulates in fp32:

    y = [x, x A^T] [W, scale * B]^T      dx = [dy, dy (scale * B)] [W; A]
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops.linear import Projection
from packtrain.ops.triton.launch import ceil_divide
from packtrain.ops.triton.lora import RANK_BLOCK, AdapterLayout


class Operands(NamedTuple):
    """A group's matrices in the compute dtype."""

    weights: list[Tensor]
    """Consecutive row ranges of W."""
    down: Tensor | None = None
    """[padded_rank, in_features] The stacked A matrices."""
    up: Tensor | None = None
    """[out_features, padded_rank] The block diagonal of B matrices, multiplied by the LoRA scale."""
    folded_matrix: Tensor | None = None
    """The matrix of which all of the above are views."""


def can_group_projections(members: Sequence[Projection]) -> bool:
    """Return whether all or none of `members` have a bias, and their adapters agree in rank, scale and dropout."""
    adapter_configs = {
        (len(member.lora.down), member.lora.scale, member.lora.dropout) for member in members if member.lora
    }
    return len(adapter_configs) <= 1 and len({member.bias is None for member in members}) == 1


class ProjectionGroup:
    """Linear layers that share an input, such as the query, key and value projections.

    With `fold`, adapted weights are copied into the folded matrix. If they are all frozen and dense, the matrix is
    resident: the weights become views of it. Sharded weights cannot be views, so they need `fold=False`.
    """

    def __init__(self, members: Sequence[Projection], *, fold: bool) -> None:
        self.members = members
        self.in_features = members[0].shape[1]
        self.widths = [member.shape[0] for member in members]
        self.out_features = sum(self.widths)
        self.row_slices = [slice(*bounds) for bounds in pairwise(accumulate(self.widths, initial=0))]
        self.adapters = [
            (member.lora, rows) for member, rows in zip(members, self.row_slices, strict=True) if member.lora
        ]
        self.layout = self._build_adapter_layout() if self.adapters else None
        self.dropout = self.adapters[0][0].dropout if self.adapters else 0.0
        self.padded_rank = ceil_divide(self.layout.total_rank, RANK_BLOCK) * RANK_BLOCK if self.layout else 0
        self.reserved_columns = self.padded_rank if fold else 0
        self.biases = [member.bias for member in members if member.bias is not None]
        downs = [lora.down for lora, _ in self.adapters]
        ups = [lora.up for lora, _ in self.adapters]
        self.parameters = [*(member.weight for member in members), *self.biases, *downs, *ups]
        self._is_resident = not any(member.dequantizer or member.weight.requires_grad for member in members)
        self._weights_version: object = None

    def _build_adapter_layout(self) -> AdapterLayout:
        first_adapter = self.adapters[0][0]
        rank = first_adapter.down.shape[0]
        first_ranks = None
        if len(self.members) > 1:
            # The rows of a member with no adapter get a block that is out of range.
            first_ranks = torch.full((self.out_features,), -rank, dtype=torch.int32, device=first_adapter.down.device)
            for index, (_, rows) in enumerate(self.adapters):
                first_ranks[rows].fill_(index * rank)
        return AdapterLayout(rank, rank * len(self.adapters), float(first_adapter.scale), first_ranks)

    def build_operands(self, dtype: torch.dtype, weights_version: object) -> Operands:
        """Return the group's matrices in `dtype`.

        The adapters are cast into a resident matrix only if `weights_version` is None or differs from the last call's.
        """
        first_weight = self.members[0].weight
        if not self.reserved_columns:
            weights = [_get_dense_weight(member, dtype) for member in self.members]
            if not self.adapters:
                return Operands(weights)
            down = first_weight.new_zeros(self.padded_rank, self.in_features, dtype=dtype)
            up = first_weight.new_zeros(self.out_features, self.padded_rank, dtype=dtype)
            return self._write_adapters(Operands(weights, down, up))

        shape = self.out_features + self.padded_rank, self.in_features + self.padded_rank
        is_resident = self._is_resident and first_weight.dtype == dtype
        # The weights are the only reference to the matrix, so whatever moves them also frees it.
        if is_resident and all(member.weight.stride(0) == shape[1] for member in self.members):
            operands = self._split_matrix(first_weight.data.as_strided(shape, (shape[1], 1), 0))
            if weights_version is not None and weights_version is self._weights_version:
                return operands
        else:
            operands = self._fold_weights(first_weight.new_empty(shape, dtype=dtype), is_resident)
        self._weights_version = weights_version
        return self._write_adapters(operands)

    def _split_matrix(self, matrix: Tensor) -> Operands:
        rows = self.out_features
        columns = self.in_features
        return Operands([matrix[:rows, :columns]], matrix[rows:, :columns], matrix[:rows, columns:], matrix)

    def _fold_weights(self, matrix: Tensor, is_resident: bool) -> Operands:
        matrix[self.out_features :].zero_()
        matrix[:, self.in_features :].zero_()
        for member, rows in zip(self.members, self.row_slices, strict=True):
            block = matrix[rows, : self.in_features]
            if member.dequantizer:
                member.dequantizer.dequantize_into(member.weight, block)
            else:
                block.copy_(member.weight)
            if is_resident:
                member.weight.data = block
        return self._split_matrix(matrix)

    def _write_adapters(self, operands: Operands) -> Operands:
        assert self.layout and operands.down is not None and operands.up is not None
        for index, (lora, rows) in enumerate(self.adapters):
            ranks = slice(index * self.layout.rank, (index + 1) * self.layout.rank)
            operands.down[ranks].copy_(lora.down)
            torch.mul(lora.up, lora.scale, out=operands.up[rows, ranks])
        return operands


def _get_dense_weight(member: Projection, dtype: torch.dtype) -> Tensor:
    if not member.dequantizer:
        return member.weight.to(dtype)
    weight = member.weight.data.new_empty(member.shape, dtype=dtype)
    member.dequantizer.dequantize_into(member.weight, weight)
    return weight
