"""Tests that an existing run keeps its tokens, its `sequence_len` and its split after an upgrade."""

import shutil
from pathlib import Path

import pytest

import packtrain
from packtrain import UserError
from packtrain.data import prepare
from packtrain.data.prepared import RECIPE_KEY
from packtrain.data.tokenization.encoder import ExampleEncoder
from tests import reference, tiny

RELEASED_RECIPE_VERSION = 2
EOS = "<|endoftext|>"


def patch_tokenization(monkeypatch):
    """Simulate a release that tokenizes the same rows differently."""
    original_label = ExampleEncoder.build_sequences

    def label(self, *arguments):
        branches = original_label(self, *arguments)
        branches[0].ids[-1] = 7
        return branches

    monkeypatch.setattr(ExampleEncoder, "build_sequences", label)


@pytest.fixture(params=[RELEASED_RECIPE_VERSION, prepare.RECIPE_VERSION])
def original_data(request, config, tmp_path, monkeypatch):
    """Train two steps under one recipe, increase RECIPE_VERSION, and return the data that the run began with."""
    rows = [{"prompt": f"Question {index % 4}", "completion": f"Answer {index}"} for index in range(12)]
    config |= {"sequence_len": None, "val_set_size": 3, "max_steps": 2, "save_steps": 1}
    if request.param == RELEASED_RECIPE_VERSION:
        rows += [{"prompt": "z" * 600, "completion": "z" * 100}]
        config["excess_length_strategy"] = "drop"
    config["datasets"] = [{"path": tiny.write_rows(tmp_path / "rows.jsonl", rows)}]
    next_version = max(request.param + 1, prepare.RECIPE_VERSION)
    monkeypatch.setattr(prepare, "RECIPE_VERSION", request.param)
    data = packtrain.preprocess(config)
    packtrain.train(config)
    config.pop("excess_length_strategy", None)
    monkeypatch.setattr(prepare, "RECIPE_VERSION", next_version)
    return data


def test_existing_run_keeps_original_tokenization(config, original_data, tmp_path, monkeypatch):
    patch_tokenization(monkeypatch)
    output_directory = Path(config["output_dir"])
    data = packtrain.preprocess(config)
    assert (data.compute_digests(), data.sequence_len) == (original_data.compute_digests(), original_data.sequence_len)

    expected_loss = reference.read_metrics(output_directory, "eval_loss")[-1]["eval_loss"]
    metrics = packtrain.evaluate(config, checkpoints=["result"])
    assert metrics["result"]["validation"]["loss"] == pytest.approx(expected_loss, rel=1e-4)

    # A checkpoint records its recipe version even without its run.json.
    checkpoint = shutil.copytree(output_directory / "checkpoint-1", tmp_path / "moved" / "checkpoint-1")
    resumed_directory = packtrain.train(config, output_dir=tmp_path / "resumed", resume_from_checkpoint=checkpoint)
    reference.assert_identical_weights(output_directory, resumed_directory)

    new_data = packtrain.preprocess(config, output_dir=tmp_path / "new", excess_length_strategy="drop")
    assert {int(branch.ids[-1]) for (branch,) in new_data.train} == {7}


def test_missing_cache_is_rebuilt_or_rejected_without_data_loss(config, original_data, monkeypatch, capsys):
    def read_files():
        return {path: path.read_bytes() for path in Path(config["output_dir"]).rglob("*") if path.is_file()}

    expected_files = read_files()
    shutil.rmtree(config["dataset_prepared_path"])
    packtrain.train(config)
    assert "is finished" in capsys.readouterr().err

    shutil.rmtree(config["dataset_prepared_path"])
    patch_tokenization(monkeypatch)
    with pytest.raises(
        UserError, match=r"earlier version of packtrain, and its tokens are not in .*cache.* training data"
    ):
        packtrain.train(config)
    assert read_files() == expected_files


QUESTION = {"role": "user", "content": "q"}
MASKED_PARTS = [{"type": "text", "text": "1", "train": False}, {"type": "text", "text": "2"}]


@pytest.mark.parametrize(
    ("row", "dataset", "expected"),
    [
        ({"instruction": "", "output": "<|im_end|>", "history": [["q", "a"]]}, {"type": {}}, ["<|im_end|>", EOS]),
        ({"text": f"ab{EOS}\n", "system": "s"}, {}, ["b", EOS, "Ċ", EOS]),
        ({"input_ids": [0, 1, 2], "completion_mask": [0, 0, 1]}, {}, ["<|im_start|>", "<|im_end|>"]),
        (
            {"messages": [QUESTION, {"role": "assistant", "content": MASKED_PARTS}], "reasoning_effort": "high"},
            {"chat_template": "chatml"},
            ["1", "2", "<|im_end|>"],
        ),
    ],
)
def test_released_run_rebuilds_cache_with_original_recipe(config, tmp_path, row, dataset, expected):
    config["datasets"] = [{"path": tiny.write_rows(tmp_path / "rows.jsonl", [row]), **dataset}]
    identity = {RECIPE_KEY: RELEASED_RECIPE_VERSION}
    data = prepare._DatasetBuilder(packtrain.check(config), None, identity).build_data(world_size=1)
    (branch,) = data.train[0]
    assert data.tokenizer.hf_tokenizer.convert_ids_to_tokens(branch.ids[branch.loss_mask].tolist()) == expected
