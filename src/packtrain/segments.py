"""Declares the structure of a token trie, which the packer builds on the host and attention reads on the device."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class SegmentMetadata[IndexArray]:
    """The structure of a token trie. `IndexArray` is an int64 numpy array on the host, or an int64 tensor on a device.

    A node is a computed token, and nodes are in depth-first order. A segment is a range of consecutive nodes that one
    branch adds to the trie. The attention mask is described in two equivalent ways:

    - For kernels that gather keys: segment i has the next `segment_lengths[i]` nodes as queries, and the next
      `path_lengths[i]` entries of `paths` as keys. A path ends with the segment itself, so the causal mask is aligned
      bottom-right.
    - For kernels that mask keys: node i attends to node j if `j <= i < subtree_ends[j]`.
    """

    segment_lengths: tuple[int, ...]
    """The number of nodes in each segment."""
    path_lengths: tuple[int, ...]
    """The number of keys of each segment: its shared prefix and the segment itself."""
    sample_lengths: tuple[int, ...]
    """The full length of the branch that each segment ends, including trailing tokens that are not computed."""
    paths: IndexArray
    """[sum of path_lengths] The node indices of each segment's path from the root, concatenated."""
    subtree_ends: IndexArray
    """[nodes] The exclusive end index of each node's subtree."""
    positions: IndexArray
    """[nodes] The depth of each node, which is its position in every sample that contains it."""
