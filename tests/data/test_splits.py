"""Tests the validation split, deduplication, dataset weights and the export."""

from collections import Counter
from pathlib import Path

import pytest

import packtrain
from packtrain import UserError
from packtrain.data.export import export_jsonl
from tests import reference, tiny

ROWS = [{"input_ids": [1, 2 + index]} for index in range(200)]


def get_sources(examples):
    return {examples.get_source_location(index) for index in range(len(examples))}


@pytest.mark.parametrize(("val_set_size", "expected_count"), [(0.1, 20), (7, 7), (0.0001, 1), (1, 1)])
def test_validation_examples_are_removed_from_training(prepare_dataset, val_set_size, expected_count):
    data = prepare_dataset(ROWS, val_set_size=val_set_size)
    assert len(get_sources(data.evals["validation"])) == expected_count
    assert (
        len(get_sources(data.train) | get_sources(data.evals["validation"])) == len(data.train) + expected_count == 200
    )


def test_split_is_seeded_and_stable_under_appended_rows(prepare_dataset):
    def get_validation_sources(rows, **overrides):
        return get_sources(prepare_dataset(rows, val_set_size=20, **overrides).evals["validation"])

    assert (
        get_validation_sources(ROWS)
        == get_validation_sources(ROWS, sequence_len=77)
        != get_validation_sources(ROWS, seed=1)
    )
    assert len(get_validation_sources(ROWS) & get_validation_sources(ROWS[:190])) >= 16


def test_val_set_size_covering_all_rows_is_rejected(prepare_dataset):
    with pytest.raises(UserError, match="leaves none"):
        prepare_dataset(ROWS, val_set_size=200)


def test_weights_resample_datasets_after_split(prepare_dataset):
    tiny.write_rows(Path("a.jsonl"), ROWS[:100])
    tiny.write_rows(Path("b.jsonl"), ROWS[100:])
    datasets = [{"path": "a.jsonl", "weight": 2.5}, {"path": "b.jsonl", "weight": 0.1}]
    train = prepare_dataset(None, datasets=datasets).train
    repeat_counts = Counter(train.get_source_location(index) for index in range(len(train)))
    assert Counter((source[0], count) for source, count in repeat_counts.items()) == {
        ("a", 2): 50,
        ("a", 3): 50,
        ("b", 1): 10,
    }
    data = prepare_dataset(None, datasets=datasets, val_set_size=30)
    assert not get_sources(data.train) & get_sources(data.evals["validation"])


def test_eval_rows_in_training_are_counted_or_removed(prepare_dataset, capsys):
    test_datasets = [{"path": tiny.write_rows(Path("holdout.jsonl"), ROWS[7:12])}]
    rows = ROWS[:10] + ROWS[:2]
    assert get_sources(prepare_dataset(rows, test_datasets=test_datasets).train) == {
        f"rows.jsonl:{line}" for line in (*range(1, 8), 11, 12)
    }
    assert "3 examples removed from training" in capsys.readouterr().err
    assert len(prepare_dataset(rows, test_datasets=test_datasets, dataset_exact_deduplication=False).train) == 12
    assert "3 of the 5 examples in holdout are also trained on" in capsys.readouterr().err
    data = prepare_dataset(rows, test_datasets=test_datasets, dataset_exact_deduplication=True)
    assert (get_sources(data.train), len(data.evals["holdout"])) == ({f"rows.jsonl:{line}" for line in range(1, 8)}, 5)
    report = capsys.readouterr().err
    assert "2 duplicate examples removed" in report
    assert "3 examples removed from training" in report
    assert "also trained" not in report


def test_each_test_dataset_reports_separate_loss(config, tmp_path):
    rows_by_dataset = {"near": tiny.make_shared_prefix_rows(1)[:3], "far": tiny.make_shared_prefix_rows(2)}
    test_datasets = [
        {"path": tiny.write_rows(tmp_path / f"{name}.jsonl", rows)} for name, rows in rows_by_dataset.items()
    ]
    metrics = reference.read_metrics(packtrain.train(config, test_datasets=test_datasets, max_steps=1), "eval_loss")[0]
    reference_model = reference.load_reference_model(config["base_model"])
    for key, rows in {
        "eval_near_loss": rows_by_dataset["near"],
        "eval_far_loss": rows_by_dataset["far"],
        "eval_loss": rows_by_dataset["near"] + rows_by_dataset["far"],
    }.items():
        assert metrics[key] == pytest.approx(reference.compute_mean_loss(reference_model, rows).item(), rel=1e-5)


def test_validation_duplicates_are_removed_from_training(prepare_dataset):
    def get_token_sequences(examples):
        return [tuple(branch.ids) for (branch,) in examples]

    data = prepare_dataset(ROWS[:40] * 3, val_set_size=10)
    validation_sequences = set(get_token_sequences(data.evals["validation"]))
    assert Counter(get_token_sequences(data.train)) == {
        key: 3 for row in ROWS[:40] if (key := tuple(row["input_ids"])) not in validation_sequences
    }
    assert len(prepare_dataset(None, val_set_size=10, dataset_exact_deduplication=False).train) == 110


def test_glob_over_training_and_test_files_requires_split(prepare_dataset):
    for name, rows in (("train", ROWS[:5]), ("test", ROWS[5:7])):
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
    with pytest.raises(UserError, match="named for training and for evaluation"):
        prepare_dataset(None, "t*.jsonl")
    assert len(prepare_dataset(None, "t*.jsonl", {"split": "train"}).train) == 5
    assert len(prepare_dataset(None, ".", {"data_files": "t*.jsonl"}).train) == 7


def test_export_overwrites_only_previous_export(prepare_dataset):
    train = prepare_dataset(ROWS).train
    other_path = Path(tiny.write_rows(Path("other.jsonl"), ROWS[:1]))
    with pytest.raises(UserError, match="not an earlier export"):
        export_jsonl(train, "other.jsonl", [])
    for _ in range(2):
        export_jsonl(train, "export.jsonl", [])
    assert [len(path.read_text().splitlines()) for path in (other_path, Path("export.jsonl"))] == [1, 200]


@pytest.mark.parametrize("mapping_overrides", [{"format": "Q: {instruction}"}, {"as_chat": True}])
def test_eval_dataset_inherits_training_field_mapping(prepare_dataset, mapping_overrides):
    rows = [{"ask": "q", "say": "a"}]
    mapping = {"field_instruction": "ask", "field_output": "say"}
    overrides = {"test_datasets": [{"path": tiny.write_rows(Path("holdout.jsonl"), rows)}], "chat_template": "chatml"}
    for extra_mapping in ({}, mapping_overrides):
        data = prepare_dataset(
            rows, dataset={"type": mapping | extra_mapping}, dataset_exact_deduplication=False, **overrides
        )
        assert data.evals["holdout"][0][0].ids.tolist() == data.train[0][0].ids.tolist()
