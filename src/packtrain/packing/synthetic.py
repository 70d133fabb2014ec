"""Creates random packs, for measuring memory and warming up kernels before the first step."""

from dataclasses import dataclass

import numpy as np

from packtrain.branch import Branch
from packtrain.packing.trie import Pack, PackLayout, build_pack


@dataclass(frozen=True)
class SyntheticPackFactory:
    layout: PackLayout
    max_length: int
    """The length of the data's longest sample, which the model is known to support."""
    max_token_id: int

    def create_pack(self, node_count: int, sample_count: int = 1) -> Pack:
        """Return a pack of at least `node_count` nodes and `sample_count` samples.

        The samples are as long as possible, fully supervised, and share one short prefix.
        """
        rng = np.random.default_rng([node_count, sample_count])
        trimmed_tokens = 1 if self.layout.trim_tails else 0
        length = max(min(node_count // sample_count + trimmed_tokens, self.max_length), 2)
        row_count = max(node_count // length, sample_count)
        ids = rng.integers(self.max_token_id + 1, size=(row_count, length), dtype=np.int32)
        ids[:, : length // 16] = ids[0, : length // 16]
        pack = build_pack([[Branch(sample_ids, np.arange(length) > 0)] for sample_ids in ids], self.layout)
        return pack.pad_to_length(max(node_count, len(pack.tokens)))
