"""Tests which files of a directory or an archive belong to a split."""

import json
import zipfile
from pathlib import Path

import pytest
from datasets import ClassLabel, Dataset

import packtrain
from packtrain import UserError
from packtrain.data.sources.partitioning import build_read_options, find_partitions, locate_files
from tests import tiny


def write_directory(names):
    for index, name in enumerate(names):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(Path("data", name), [{"input_ids": [1, index]}])


def list_sources(data):
    return sorted(
        data.train.get_source_location(index).partition("/")[2].removesuffix(":1") for index in range(len(data.train))
    )


@pytest.mark.parametrize(
    ("training_names", "test_names"),
    [
        (["billing", "blood_test_faq", "dev_tools"], []),
        (["dog_training_tips", "test_drive_booking", "latest", "contest"], []),
        (["TrainData"], ["TestData"]),
        (["traindata"], ["testdata"]),
        (["TRAINING_SET_v2"], ["Test-Set (1)"]),
        (["train_sft"], ["test_sft"]),
        (["faq"], ["faq_test"]),
        (["alpaca_train", "billing"], ["maths_test"]),
        (["train-00000-of-00001"], ["test-00000-of-00001"]),
        (["train/blood_test_faq", "train/dev_tools"], ["test/training_tips"]),
    ],
)
def test_directory_is_split_by_file_names(prepare_dataset, training_names, test_names):
    training_names = [f"{name}.jsonl" for name in training_names]
    test_names = [f"{name}.jsonl" for name in test_names]
    write_directory(training_names + test_names)
    assert list_sources(prepare_dataset(None, "data")) == sorted(training_names)
    if test_names:
        assert list_sources(prepare_dataset(None, "data", {"split": "test"})) == test_names


@pytest.mark.parametrize("names", [["billing.jsonl", "blood_test.jsonl"], ["train.jsonl", "dev_tools.jsonl"]])
def test_ambiguous_file_name_is_an_error(prepare_dataset, names):
    write_directory(names)
    with pytest.raises(UserError, match=f"cannot tell whether {names[1]} is training data.*data_files"):
        prepare_dataset(None, "data")
    assert list_sources(prepare_dataset(None, "data", {"data_files": "*.jsonl"})) == sorted(names)


def test_glob_over_training_and_test_files_is_an_error(prepare_dataset):
    write_directory(["TrainData.jsonl", "TestData.jsonl"])
    with pytest.raises(UserError, match="named for training and for evaluation"):
        prepare_dataset(None, "data/*.jsonl")


@pytest.mark.parametrize(
    ("archive_name", "members", "expected"),
    [
        ("data.jsonl.zip", ["b.jsonl", "a.jsonl"], ["a.jsonl", "b.jsonl"]),
        ("data.jsonl.zip", ["__MACOSX/._rows", "rows"], ["rows"]),
        ("data.zip", ["README.md", "set/test.jsonl", "set/train.jsonl"], ["set/train.jsonl"]),
    ],
)
def test_zip_archive_is_read_like_a_directory(prepare_dataset, archive_name, members, expected):
    with zipfile.ZipFile(archive_name, "w", zipfile.ZIP_DEFLATED) as archive:
        for index, name in enumerate(members):
            archive.writestr(name, json.dumps({"input_ids": [1, index]}))
    data = prepare_dataset(None, archive_name)
    assert list_sources(data) == expected
    assert [example[0].ids[1] for example in data.train] == list(map(members.index, expected))


@pytest.mark.parametrize(
    ("is_legacy", "expected"), [(True, ["0", "zip 0"]), (False, ["good", "dev", "zip 0", "zip 1"])]
)
def test_legacy_read_options_preserve_previous_rows(tmp_path, is_legacy, expected):
    labeled_dataset = Dataset.from_dict({"text": [0]}).cast_column("text", ClassLabel(names=["good"]))
    labeled_dataset.to_parquet(tmp_path / "a.parquet")
    tiny.write_rows(tmp_path / "dev_tools.jsonl", [{"text": "dev"}])
    with zipfile.ZipFile(tmp_path / "z.txt.zip", "w") as archive:
        for index in range(2):
            archive.writestr(f"{index}.txt", f"zip {index}")
    config = packtrain.check({"base_model": "unused", "datasets": [{"path": tmp_path}]})
    (dataset,) = config.datasets
    options = build_read_options(config, dataset, "train", is_legacy)
    partitions = find_partitions(dataset, locate_files(dataset, options), "train", options, None)
    assert [str(row.value["text"]) for partition in partitions for row in partition.iter_rows()] == expected
