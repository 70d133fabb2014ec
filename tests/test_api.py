"""The Python API accepts in-memory data, restores the process's state, and names arguments instead of flags."""

import json
import logging
import os
import pickle
import sys
import warnings

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from transformers.utils.logging import enable_progress_bar, is_progress_bar_enabled

import packtrain
from packtrain import UserError
from packtrain.errors import redact_secrets
from tests import processes, reference, tiny

TRAIN_ROWS = tiny.make_shared_prefix_rows()
TEST_ROWS = tiny.make_shared_prefix_rows(1)[:4]


@pytest.fixture
def memory_config(config):
    return {key: value for key, value in config.items() if key != "datasets"} | {"max_steps": 2}


def test_train_accepts_prepared_data(config, memory_config, tmp_path):
    dataframe = pd.DataFrame(TRAIN_ROWS)
    prepared = pickle.loads(pickle.dumps(packtrain.preprocess(memory_config, dataframe.assign(features="unused"))))
    assert prepared.compute_digests() == packtrain.preprocess(memory_config, dataframe).compute_digests()
    prepared = packtrain.preprocess(memory_config, dataframe)
    dataframe.at[0, "input_ids"] = [3, 4]
    actual_directory = packtrain.train(memory_config, prepared)
    reference.assert_identical_weights(
        actual_directory, packtrain.train(config, max_steps=2, output_dir=tmp_path / "file")
    )


def test_train_rejects_data_prepared_with_different_config(config):
    prepared = packtrain.preprocess(config, val_set_size=3)
    with pytest.raises(UserError, match=r"^data: the data was prepared with a different value of val_set_size "):
        packtrain.train(config, prepared)
    assert packtrain.preprocess(config, prepared, val_set_size=3).compute_digests() == prepared.compute_digests()


def test_non_train_splits_become_evaluation_sets(memory_config):
    splits = {"train": TRAIN_ROWS + TEST_ROWS[:1], "validation": TEST_ROWS, "test": tiny.make_shared_prefix_rows(2)[:2]}
    data = DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()})
    prepared = packtrain.preprocess(memory_config | {"early_stopping_patience": 2}, data)
    assert len(prepared.train) == len(TRAIN_ROWS)

    initial_metrics = reference.read_metrics(packtrain.train(memory_config, prepared), "eval_loss")[0]
    metrics = packtrain.evaluate(memory_config, data)
    model = reference.load_reference_model(memory_config["base_model"])
    for name in ("validation", "test"):
        expected_loss = pytest.approx(reference.compute_mean_loss(model, splits[name]).item(), rel=1e-4)
        assert initial_metrics[f"eval_{name}_loss"] == expected_loss
        assert metrics["base"][name]["loss"] == expected_loss


def test_evaluation_splits_use_training_format(memory_config):
    config = memory_config | {"datasets": [{"type": "completion", "field": "body", "weight": 2}]}
    prepared = packtrain.preprocess(config, {"train": [{"body": "a b"}], "dev": [{"body": "c d"}]})
    assert len(prepared.train) == 2
    assert prepared.tokenizer.hf_tokenizer.decode(prepared.evals["dev"][0][0].ids) == "c d<|endoftext|>"


@pytest.mark.parametrize(
    ("test_datasets", "name"),
    [(pd.DataFrame(TEST_ROWS), "test"), ([TEST_ROWS], "test"), ([{"path": TEST_ROWS, "name": "hard"}], "hard")],
)
def test_test_datasets_accepts_objects(config, test_datasets, name):
    prepared = packtrain.preprocess(config, test_datasets=test_datasets)
    for data in (prepared, packtrain.preprocess(config, prepared)):
        assert [branch.ids.tolist() for (branch,) in data.evals[name]] == [row["input_ids"] for row in TEST_ROWS]


def test_mapping_without_train_split_is_rejected(memory_config):
    with pytest.raises(UserError, match='needs the split "train", but has: prompt, completion'):
        packtrain.preprocess(memory_config, {"prompt": ["a"], "completion": ["b"]})


def get_process_state():
    names = ("packtrain", "transformers", "huggingface_hub", "accelerate", "datasets")
    loggers = [(logger.level, logger.propagate, [*logger.handlers]) for logger in map(logging.getLogger, names)]
    return loggers, dict(os.environ), [*warnings.filters], is_progress_bar_enabled()


def test_api_calls_restore_process_state(config, caplog):
    caplog.set_level(logging.INFO, "transformers")
    enable_progress_bar()
    expected = get_process_state()
    packtrain.train(config, max_steps=1)
    assert get_process_state() == expected
    packtrain.inference(config, max_new_tokens=1).ask("Why?")
    assert get_process_state() == expected
    with pytest.raises(UserError):
        packtrain.check(config, seed=-1)
    assert get_process_state() == expected


@pytest.mark.slow
def test_lazily_imported_libraries_keep_default_log_level():
    script = (
        "import logging, packtrain.utils.logging\n"
        "with packtrain.utils.logging.configure_logging():\n"
        "    import transformers.utils.logging, huggingface_hub.utils.logging\n"
        "print([logging.getLogger(name).level for name in ('transformers', 'huggingface_hub')])"
    )
    assert json.loads(processes.run_command(sys.executable, "-c", script).stdout) == [logging.WARNING] * 2


def test_messages_name_python_arguments_instead_of_flags(config, capsys):
    packtrain.train(config, max_steps=1)
    packtrain.train(config, max_steps=1)
    assert "Pass overwrite=True to train it again" in capsys.readouterr().err
    for call, expected in (
        (lambda: packtrain.check(config, bf16="x"), "^bf16: "),
        (lambda: packtrain.train(config, seed=1), "pass overwrite=True"),
        (lambda: packtrain.plan(config, gpus=2), "needs gpu_memory"),
        (lambda: packtrain.evaluate(config, checkpoints=[9], val_set_size=1), r"\. checkpoints can be one of 1"),
        (lambda: packtrain.inference(config, samples=2), "^samples needs a temperature"),
    ):
        with pytest.raises(UserError, match=expected) as exc_info:
            call()
        assert " --" not in str(exc_info.value)


@pytest.mark.parametrize("escape", ["\x1b]0;title\x07", "\x9b2J", "\r"])
def test_terminal_escapes_in_field_names_and_roles_are_escaped(memory_config, capsys, escape):
    config = memory_config | {"chat_template": "chatml", "sequence_len": 200}
    prepared = packtrain.preprocess(config, [{"text": "abc", f"a{escape}b": 1}])
    outputs = [capsys.readouterr().err, repr(prepared)]
    for row in ({f"a{escape}b": "x"}, {"messages": [{"role": f"a{escape}b", "content": "x"}]}):
        with pytest.raises(UserError) as exc_info:
            packtrain.preprocess(config, [row])
        outputs.append(str(exc_info.value))
    for output in outputs:
        assert escape[0] not in output
        assert ascii(escape[0])[1:-1] in output


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://example.com/d.jsonl?TOKEN", "https://example.com/d.jsonl"),
        ("HTTP://example.com/d.jsonl#TOKEN", "HTTP://example.com/d.jsonl"),
        ("403, url='https://example.com/d.jsonl?TO'KEN' failed", "403, url='https://example.com/d.jsonl' failed"),
        ("s3://bucket/d.jsonl?versionId=TOKEN", "s3://bucket/d.jsonl"),
        ("s3://bucket/part-?.jsonl", "s3://bucket/part-?.jsonl"),
    ],
)
def test_url_queries_are_removed(text, expected):
    assert redact_secrets(text) == expected
