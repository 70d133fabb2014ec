"""Defines the inputs that all attention kernels share: the trie's structure and a layer's attention parameters."""

from collections import UserDict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.segments import SegmentMetadata


@dataclass(frozen=True, eq=False)
class TrieMetadata(SegmentMetadata[Tensor]):
    """A pack's segment metadata on the device, with the state that its attention layers share."""

    host_subtree_ends: NDArray[np.int64]
    host_positions: NDArray[np.int64]
    """Host copies of the two arrays, so that GPU kernels are scheduled without a device synchronization."""
    output_indices: Tensor | None = None
    """The sorted indices of the only nodes whose output is used. A kernel may leave the other outputs zero."""
    requested_windows: set[int | None] = field(default_factory=set)
    """The window sizes that layers have passed, from which the probe checks that a model forwards its window."""
    schedules: UserDict[Any, Any] = field(default_factory=UserDict)
    """A cache of Triton tile schedules that all layers share. FSDP would copy a plain `dict` for each layer."""

    @classmethod
    def from_host(
        cls, host: SegmentMetadata[NDArray[np.int64]], paths: Tensor, subtree_ends: Tensor, positions: Tensor
    ) -> "TrieMetadata":
        """Combine `host` with the device copies of its three arrays, which the caller transfers with its other data."""
        return cls(
            segment_lengths=host.segment_lengths,
            path_lengths=host.path_lengths,
            sample_lengths=host.sample_lengths,
            paths=paths,
            subtree_ends=subtree_ends,
            positions=positions,
            host_subtree_ends=host.subtree_ends,
            host_positions=host.positions,
        )

    def to_device(self, device: torch.device) -> "TrieMetadata":
        """Return this metadata on `device`, for a layer that `device_map` assigned to another device."""
        if self.positions.device == device:
            return self
        return replace(
            self,
            paths=self.paths.to(device),
            subtree_ends=self.subtree_ends.to(device),
            positions=self.positions.to(device),
            output_indices=None if self.output_indices is None else self.output_indices.to(device),
        )


@dataclass(frozen=True, eq=False)
class AttentionParams:
    """The parameters with which a layer converts query-key products to attention weights."""

    scale: float
    window: int | None = None
    """The sliding window: a query attends to this many keys, including its own."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads] Attention sinks: an extra logit in each softmax that has no value vector."""
    dropout: float = 0.0
