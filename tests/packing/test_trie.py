"""Tests trie construction and the partitioning of a step's examples across packs and ranks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.branch import Branch, count_trie_nodes
from packtrain.packing.partition import KEYS_PER_TOKEN, KEYS_PER_TOKEN_COST, PartitionConfig, partition_examples
from packtrain.packing.trie import PackLayout, build_pack


@st.composite
def draw_branch(draw):
    """Draw from three token ids, so that prefixes, forks and duplicates are common. Id 256 exposes a bytewise sort."""
    ids = draw(st.lists(st.sampled_from([1, 2, 256]), min_size=2, max_size=9))
    loss_mask = [False, *draw(st.lists(st.booleans(), min_size=len(ids) - 1, max_size=len(ids) - 1).filter(any))]
    return Branch(np.array(ids, dtype=np.int32), np.array(loss_mask))


STEP_STRATEGY = st.lists(st.lists(draw_branch(), min_size=1, max_size=3), min_size=1, max_size=12)
LAYOUT_STRATEGY = st.builds(PackLayout, st.booleans(), st.booleans())


def list_node_contexts(pack):
    """Return the tokens that each node attends to, derived from the pack's attention paths."""
    node_contexts = []
    for length, path in zip(pack.segment_lengths, np.split(pack.paths, np.cumsum(pack.path_lengths)), strict=False):
        assert path[-length:].tolist() == list(range(len(node_contexts), len(node_contexts) + length))
        node_contexts += [tuple(pack.tokens[path[: len(path) - length + index + 1]]) for index in range(length)]
    return node_contexts


@given(STEP_STRATEGY, LAYOUT_STRATEGY)
def test_each_target_is_predicted_from_its_context(examples, layout):
    pack = build_pack(examples, layout)
    node_contexts = list_node_contexts(pack)
    all_branches = [branch for example in examples for branch in example]
    expected = [
        (branch_index, tuple(branch.ids[:index]), branch.ids[index])
        for branch_index, branch in enumerate(all_branches)
        for index in np.flatnonzero(branch.loss_mask)
    ]
    assert (
        list(zip(pack.branch_indices, [node_contexts[node] for node in pack.source_nodes], pack.targets, strict=True))
        == expected
    )
    for node, context in enumerate(node_contexts):
        assert tuple(pack.tokens[: node + 1][pack.subtree_ends[: node + 1] > node]) == context
    assert pack.positions.tolist() == [len(context) - 1 for context in node_contexts]


@given(STEP_STRATEGY)
def test_each_required_prefix_is_computed_once(examples):
    all_branches = [branch for example in examples for branch in example]
    required_prefixes = {
        tuple(b.ids[:end]) for b in all_branches for end in range(1, np.flatnonzero(b.loss_mask)[-1] + 1)
    }
    assert sorted(list_node_contexts(build_pack(examples, PackLayout()))) == sorted(required_prefixes)
    assert count_trie_nodes([b.ids for b in all_branches]) == len(
        {tuple(b.ids[: end + 1]) for b in all_branches for end in range(len(b.ids))}
    )


@given(STEP_STRATEGY, LAYOUT_STRATEGY, st.integers(1, 40), st.integers(1, 5))
def test_partition_covers_step_within_token_limit(examples, layout, limit, rank_count):
    groups = partition_examples(examples, PartitionConfig(layout, limit, rank_count))
    assert len(groups) == rank_count
    assert len({len(packs) for packs in groups}) == 1
    assert sorted(id(example) for packs in groups for pack in packs for example in pack) == sorted(map(id, examples))
    for pack in (pack for packs in groups for pack in packs):
        assert len(pack) <= 1 or len(build_pack(pack, layout).tokens) <= limit


def test_pack_exceeds_target_size_only_for_prefix_sharing():
    grouping = PartitionConfig(PackLayout(), 2048, optimal_pack_tokens=500)
    assert len(partition_examples(make_shared_prefix_examples(1500, 5), grouping)[0]) == 1
    assert (
        len(
            partition_examples(
                [example for token in range(8) for example in make_shared_prefix_examples(248, 1, token)], grouping
            )[0]
        )
        == 4
    )


def make_shared_prefix_examples(prefix, count, first_token=1):
    ids = [np.array([first_token] * prefix + [10 + fork, 5, 6], dtype=np.int32) for fork in range(count)]
    return [[Branch(sequence, np.arange(len(sequence)) >= prefix)] for sequence in ids]


def test_interleaved_prefixes_are_grouped_into_packs():
    examples = [
        example
        for pair in zip(make_shared_prefix_examples(40, 5), make_shared_prefix_examples(40, 5, 2), strict=True)
        for example in pair
    ]
    (packs,) = partition_examples(examples, PartitionConfig(PackLayout(), 70))
    assert [len(build_pack(pack, PackLayout()).tokens) for pack in packs] == [50, 50]


def test_gathered_key_count_is_bounded():
    (packs,) = partition_examples(make_shared_prefix_examples(400, 200), PartitionConfig(PackLayout(), 1000))
    assert max(len(build_pack(pack, PackLayout()).paths) for pack in packs) <= KEYS_PER_TOKEN * 1000


def test_ranks_are_balanced_without_splitting_prefixes():
    rng = np.random.default_rng(0)
    unshared_sequences = [rng.integers(100, 9999, length, dtype=np.int32) for length in rng.integers(20, 600, 200)]
    examples = [[Branch(ids, np.arange(len(ids)) > 0)] for ids in unshared_sequences]
    examples += [example for group in range(8) for example in make_shared_prefix_examples(500, 6, first_token=group)]
    rank_costs = [
        sum(len(build_pack(pack, PackLayout()).tokens) for pack in packs)
        for packs in partition_examples(examples, PartitionConfig(PackLayout(), 10**6, 8))
    ]
    assert max(rank_costs) < 1.02 * np.mean(rank_costs)
    assert sum(rank_costs) < sum(map(len, unshared_sequences)) + 9 * 512


@pytest.mark.parametrize("rank_count", [8, 64])
def test_long_prefixes_are_split_to_balance_ranks(rank_count):
    """Whole prefix groups cannot be balanced here, and some prefixes leave room for only a few examples per pack."""
    rng = np.random.default_rng(0)
    schemas = [rng.integers(9999, size=length) for length in (150, 250, 300, 450, 600, 900, 1200, 1800)]
    samples = [
        np.append(schemas[index], rng.integers(9999, size=70)) for index in rng.integers(8, size=11 * rank_count)
    ]
    examples = [[Branch(ids.astype(np.int32), np.arange(len(ids)) > 0)] for ids in samples]
    rank_costs = [
        sum((1 + build_pack(pack, PackLayout()).positions / KEYS_PER_TOKEN_COST).sum() for pack in packs)
        for packs in partition_examples(examples, PartitionConfig(PackLayout(), 2048, rank_count))
    ]
    assert max(rank_costs) < 1.06 * np.mean(rank_costs)
    assert sum(rank_costs) < 0.45 * sum(map(len, samples))
