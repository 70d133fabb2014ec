"""Tests the batch schedule with `group_by_prefix`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packtrain
from packtrain.branch import Branch
from packtrain.packing.prefix_groups import find_prefix_groups
from packtrain.packing.schedule import build_schedule
from tests import tiny


def make_document_questions(document_count, questions_per_document, seed=0):
    """Return examples that consist of a common system prompt, a document and a question."""
    rng = np.random.default_rng(seed)
    texts = [[7] * 40 + rng.integers(300, size=rng.integers(60, 120)).tolist() for _ in range(document_count)]
    return [
        text + rng.integers(300, size=rng.integers(2, 14)).tolist()
        for _ in range(questions_per_document)
        for text in texts
    ]


def build_grouped_schedule(samples, **settings):
    examples = [[Branch(np.array(ids, dtype=np.int32), np.arange(len(ids)) > 0)] for ids in samples]
    sizes = np.array(list(map(len, samples)))
    affinity = find_prefix_groups(examples, 256)
    return build_schedule(sizes, sequence_len=256, prefix_groups=affinity, **settings)


@given(st.integers(1, 9), st.integers(1, 30), st.integers(1, 9), st.booleans(), st.integers(0, 99))
def test_grouped_epoch_covers_each_example_once(document_count, questions_per_document, rows_per_step, packing, seed):
    samples = [*make_document_questions(document_count, questions_per_document, seed), [1, 2], [1, 2], [3] * 256]
    schedule = build_grouped_schedule(
        samples, rows_per_step=rows_per_step, sample_packing=packing, seed=seed, num_epochs=2
    )
    for epoch in schedule.example_order.reshape(2, -1):
        assert sorted(epoch) == list(range(len(samples)))


def test_prefix_groups_are_row_sized_and_reshuffled_each_epoch():
    documents = (
        build_grouped_schedule(
            make_document_questions(20, 100), rows_per_step=8, sample_packing=False, seed=0, num_epochs=2
        ).example_order
        % 20
    )
    first_epoch, second_epoch = documents.reshape(2, -1)
    assert 6 < len(first_epoch) / np.count_nonzero(np.diff(first_epoch)) < 16
    assert np.mean(first_epoch == second_epoch) < 0.2
    # Every document occurs in both parts of the epoch.
    assert len(set(first_epoch[:1000]) & set(first_epoch[1000:])) == 20


@pytest.mark.parametrize("packing", [False, True])
def test_group_by_prefix_reduces_computed_tokens(config, tmp_path, packing):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids} for ids in make_document_questions(60, 10)])
    config |= {"sequence_len": 256, "micro_batch_size": 8, "sample_packing": packing}
    ungrouped, grouped = (packtrain.plan(config, group_by_prefix=is_grouped) for is_grouped in (False, True))
    assert (grouped.examples, grouped.tokens) == (ungrouped.examples, ungrouped.tokens)
    assert grouped.computed_tokens < 0.6 * ungrouped.computed_tokens
