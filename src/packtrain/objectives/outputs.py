"""The model's per-token output for a pack, and its sums per sequence."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from packtrain.model.packed.causal_lm import PackedBatch


def get_accumulation_dtype(device: torch.device | str) -> torch.dtype:
    """Return float64, as preference losses are small differences of long sums. MPS only has float32."""
    return torch.float32 if torch.device(device).type == "mps" else torch.float64


@dataclass(frozen=True)
class SequenceScores:
    """Sums over the target tokens of each sequence. Every property is [examples, sequences]."""

    values: Tensor
    """[examples, sequences, 2 or 3] All sums in one tensor, so that one collective gathers them."""

    @cached_property
    def logprobs(self) -> Tensor:
        return self.values[..., 0]

    @cached_property
    def lengths(self) -> Tensor:
        """The number of target tokens."""
        return self.values[..., 1]

    @property
    def top1_counts(self) -> Tensor:
        """The number of target tokens that the model ranks first. It requires `ModelOutput.is_top1`."""
        return self.values[..., 2]

    @property
    def mean_logprobs(self) -> Tensor:
        return self.logprobs / self.lengths


@dataclass(frozen=True)
class ModelOutput:
    """One value per target token of a pack, ordered by example, then branch, then position.

    A rank without examples runs a filler pack, whose tensors are empty.
    """

    logprobs: Tensor
    """[targets] The log-probability of each target token."""
    example_indices: Tensor
    """[targets] The index of each target's example within the pack."""
    branch_indices: Tensor
    """[targets] The index of each target's branch, counted over all examples of the pack."""
    example_count: int
    is_top1: Tensor | None = None
    """[targets] 1 where the model ranks the target first, else 0. Only passes without gradients compute it."""

    @classmethod
    def from_pack(cls, pack: PackedBatch, logprobs: Tensor, is_top1: Tensor | None = None) -> Self:
        return cls(logprobs, pack.example_indices, pack.branch_indices, pack.example_count, is_top1)

    def sum_per_sequence(self, sequence_count: int) -> SequenceScores:
        """Sum over the targets of each of an example's `sequence_count` sequences.

        A single sequence covers all branches of its example. With more than one, each sequence is one branch.
        """
        columns = [self.logprobs, torch.ones_like(self.logprobs)]
        if self.is_top1 is not None:
            columns.append(self.is_top1)
        token_values = torch.stack(columns, 1).to(get_accumulation_dtype(self.example_indices.device))
        sequence_indices = self.branch_indices if sequence_count > 1 else self.example_indices
        sums = token_values.new_zeros(self.example_count * sequence_count, len(columns))
        # On a GPU, `index_add` would sum with atomics, in an order that differs from run to run.
        sums = sums.index_put((sequence_indices,), token_values, accumulate=True)
        return SequenceScores(sums.view(-1, sequence_count, len(columns)))
