"""Tests that an unset `sequence_len` is fitted to the data, and that a configured one cannot drop much of it."""

import json
import shutil
from pathlib import Path

import pytest

import packtrain
from packtrain import UserError
from tests import reference, tiny


@pytest.fixture
def long_model(tmp_path, tiny_llama):
    """Return the path of a copy of the tiny model with max_position_embeddings=2000."""
    directory = Path(shutil.copytree(tiny_llama, tmp_path / "long_model"))
    model_config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(model_config | {"max_position_embeddings": 2000}))
    return str(directory)


def make_rows(*lengths):
    return [{"input_ids": [3 + index % 300] * length} for index, length in enumerate(lengths)]


@pytest.mark.parametrize(("max_length", "expected"), [(20, 512), (512, 512), (513, 576), (1990, 2000)])
def test_unset_sequence_len_keeps_the_last_and_longest_row(prepare_dataset, long_model, max_length, expected):
    lengths = [9] * 30 + [max_length]
    data = prepare_dataset(make_rows(*lengths), base_model=long_model, sequence_len=None)
    assert (data.train.sizes.tolist(), data.sequence_len) == (lengths, expected)


def test_inferred_sequence_len_covers_test_sets_and_chunks_raw_text(prepare_dataset, long_model):
    test_datasets = [{"path": tiny.write_rows(Path("test.jsonl"), make_rows(700))}]
    rows = [{"text": "z" * 1500}]
    assert prepare_dataset(rows, base_model=long_model, sequence_len=None).train.sizes.tolist() == [512, 512, 477]
    data = prepare_dataset(rows, base_model=long_model, sequence_len=None, test_datasets=test_datasets)
    assert (data.train.sizes.tolist(), data.evals["test"].sizes.tolist()) == ([704, 704, 93], [700])


def test_inferred_sequence_len_applies_to_each_preference_branch(prepare_dataset, long_model):
    pairs = [{"prompt_ids": [3] * 100, "chosen_ids": [4] * 500, "rejected_ids": [5] * 400}]
    assert prepare_dataset(pairs, base_model=long_model, sequence_len=None, rl="dpo").sequence_len == 640


def test_packed_stream_read_limit_uses_inferred_sequence_len(prepare_dataset, long_model):
    rows = make_rows(600, *[100] * 5, 900, *[100] * 50)
    overrides = {"base_model": long_model, "streaming": True, "sample_packing": True, "max_steps": 2}
    data = prepare_dataset(rows, sequence_len=None, **overrides)
    assert data.sequence_len == 960
    assert data.compute_digests() == prepare_dataset(rows, sequence_len=960, **overrides).compute_digests()


def test_inferred_sequence_len_is_capped_at_model_context(prepare_dataset, long_model):
    assert prepare_dataset(make_rows(100, 2001), base_model=long_model, sequence_len=None).train.sizes.tolist() == [
        100,
        2000,
    ]
    rows = make_rows(100, 3000)
    with pytest.raises(UserError, match=r"context of 2000 tokens would drop 32% of the supervised.*sequence_len: 3000"):
        prepare_dataset(rows, base_model=long_model, sequence_len=None)
    data = prepare_dataset(rows, base_model=long_model, sequence_len=None, excess_length_strategy="truncate")
    assert data.train.sizes.tolist() == [100, 2000]
    data = prepare_dataset(
        rows, base_model=long_model, sequence_len=None, model_config={"max_position_embeddings": 4096}
    )
    assert data.train.sizes.tolist() == [100, 3000]
    assert prepare_dataset(make_rows(9), sequence_len=None).sequence_len == tiny.MODEL_CONFIG["max_position_embeddings"]


def test_dropping_over_10_percent_of_rows_reports_required_length(prepare_dataset):
    def make_long_row(length):
        return {"input_ids": [5] * length, "labels": [-100] * (length - 1) + [5]}

    assert len(prepare_dataset([*make_rows(*[10] * 9), make_long_row(40)], sequence_len=16).train) == 9
    rows = [*make_rows(*[10] * 9), make_long_row(40), make_long_row(33)]
    with pytest.raises(
        UserError, match=r"^rows.jsonl: sequence_len 16 would drop .* and 2 of 11 rows.*sequence_len: 40 "
    ):
        prepare_dataset(rows, sequence_len=16)
    assert len(prepare_dataset(rows, sequence_len=40).train) == 11
    assert len(prepare_dataset(rows, sequence_len=16, excess_length_strategy="drop").train) == 9
    # The store that the last call cached must not bypass the check.
    with pytest.raises(UserError, match="sequence_len: 40 "):
        prepare_dataset(rows, sequence_len=16)


def test_dropping_over_10_percent_of_supervised_tokens_is_an_error(prepare_dataset):
    assert len(prepare_dataset(make_rows(*[10] * 20, 21), sequence_len=16).train) == 20
    with pytest.raises(UserError, match=r"14% of the supervised tokens and 1 of 21 rows.*sequence_len: 30 "):
        prepare_dataset(make_rows(*[10] * 20, 30), sequence_len=16)


def test_inferred_sequence_len_is_recorded_and_matches_on_rerun(config, long_model, tmp_path, capsys):
    rows = make_rows(600, 300, 300, 30, 20)
    config |= {"base_model": long_model, "sequence_len": None, "sample_packing": True, "val_set_size": 1}
    config["datasets"] = [{"path": tiny.write_rows(tmp_path / "rows.jsonl", rows)}]
    output_directory = packtrain.train(config)
    record = reference.read_run_record(output_directory)
    assert (record["config"]["sequence_len"], record["plan"]["examples"]) == (640, 4)
    for overrides in ({}, {"sequence_len": 640}):
        capsys.readouterr()
        packtrain.train(config, **overrides)
        assert "is finished" in capsys.readouterr().err
    expected = reference.read_metrics(output_directory, "eval_loss")[-1]["eval_loss"]
    assert packtrain.evaluate(config)["result"]["validation"]["loss"] == pytest.approx(expected, rel=1e-4)


def test_oasst_history_loses_no_row_without_sequence_len(corpus, tmp_path):
    path = corpus / "chat/oasst_zh_history.json"
    config = {"base_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "datasets": [{"path": path}]}
    data = packtrain.preprocess(config, dataset_prepared_path=tmp_path, output_dir=tmp_path / "out")
    assert len(data.train) == len(json.loads(path.read_text())) == 686
