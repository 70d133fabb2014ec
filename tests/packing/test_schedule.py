"""Tests how the sampler and the batch schedule assign examples to rows and steps."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packtrain
from packtrain.packing.sampler import LOOKAHEAD_SIZE, MultipackBatchSampler
from packtrain.packing.schedule import build_schedule


@st.composite
def draw_sizes_and_limit(draw):
    limit = draw(st.integers(1, 300))
    min_size = draw(st.integers(1, limit))
    example_count = draw(st.integers(1, 600))
    return np.random.default_rng(draw(st.integers(0, 99))).integers(
        min_size, draw(st.integers(min_size, limit)) + 1, example_count
    ), limit


@given(draw_sizes_and_limit(), st.integers(0, 9))
def test_rows_cover_each_example_once_within_limit(data, seed):
    sizes, limit = data
    rows = list(MultipackBatchSampler(sizes, limit, seed))
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    assert all(0 < sizes[row].sum() <= limit for row in rows)


@given(draw_sizes_and_limit(), st.integers(1, 9), st.booleans(), st.integers(1, 3))
def test_epoch_covers_each_example_once(data, rows_per_step, packing, epochs):
    sizes, limit = data
    settings = {"sequence_len": limit, "rows_per_step": rows_per_step, "sample_packing": packing, "seed": 1}
    schedule = build_schedule(sizes, **settings, num_epochs=epochs)
    steps = [schedule.get_step_indices(index) for index in range(schedule.total_steps)]
    assert len(schedule.epoch_bounds) == epochs + 1
    for start, end in zip(schedule.epoch_bounds, schedule.epoch_bounds[1:], strict=False):
        assert sorted(np.concatenate(steps[start:end])) == list(range(len(sizes)))
    assert all(0 < sizes[step].sum() <= rows_per_step * limit for step in steps)
    assert schedule.sum_over_examples(sizes) == epochs * sizes.sum()
    assert schedule.packing_efficiency == pytest.approx(epochs * sizes.sum() / (schedule.row_count * limit))
    if not packing:
        assert schedule.total_steps == epochs * math.ceil(len(sizes) / rows_per_step)

    # A longer run starts with the same steps.
    longer_schedule = build_schedule(sizes, **settings, max_steps=schedule.total_steps + 2)
    assert longer_schedule.total_steps == schedule.total_steps + 2
    assert longer_schedule.example_order[: len(schedule.example_order)].tolist() == schedule.example_order.tolist()


def test_fractional_epoch_sets_boundaries():
    schedule = build_schedule(
        np.ones(10, int), sequence_len=4, rows_per_step=2, sample_packing=False, seed=0, num_epochs=1.4
    )
    assert (schedule.epoch_bounds, schedule.compute_epoch_progress(schedule.total_steps)) == ((0, 5, 7), 1.4)
    assert schedule.get_trigger_steps(None, 2) == {3, 5, 6, 7}


def test_packed_order_stays_near_shuffled_order_and_changes_each_epoch():
    sizes = np.random.default_rng(0).lognormal(5, 0.8, 20_000).astype(int).clip(5, 1024)
    sampler = MultipackBatchSampler(sizes, 1024, seed=3)
    rows = list(sampler)
    order = np.concatenate(rows)
    shuffled_positions = np.argsort(sampler.compute_epoch_order())
    assert np.abs(shuffled_positions[order] - np.arange(len(order))).max() <= 2 * LOOKAHEAD_SIZE
    assert [sizes[decile].mean() for decile in np.array_split(order, 10)] == pytest.approx(
        [sizes.mean()] * 10, rel=0.08
    )
    sampler.set_epoch(1)
    assert len({frozenset(row) for row in rows if len(row) > 1} & set(map(frozenset, sampler))) < 3


@pytest.mark.parametrize(
    "name", ["alpaca/alpaca_en_demo.json", "alpaca/code_alpaca_2k.json", "reasoning/gsm8k_train.jsonl"]
)
def test_packing_efficiency_on_real_datasets(corpus, tmp_path, name):
    import json

    from tests import tiny

    path = corpus / name
    if "gsm8k" in name:
        rows = map(json.loads, path.read_text().splitlines())
        path = tiny.write_rows(
            tmp_path / "rows.jsonl", [{"instruction": row["question"], "output": row["answer"]} for row in rows]
        )
    config = {
        "base_model": "HuggingFaceTB/SmolLM2-135M",
        "datasets": [{"path": str(path), "type": "alpaca"}],
        "sequence_len": 1024,
        "dataset_prepared_path": str(tmp_path),
    }
    sizes = packtrain.preprocess(config).train.sizes
    for seed in range(10):
        schedule = build_schedule(sizes, sequence_len=1024, rows_per_step=1, sample_packing=True, seed=seed)
        assert schedule.packing_efficiency >= 0.995 or schedule.row_count <= math.ceil(sizes.sum() / 1024) + 1
