"""Tests that the same rows give the same tokens in every file format."""

import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict
from pyarrow import feather, parquet

from packtrain import UserError
from packtrain.data.readers import json as json_reader
from packtrain.data.readers.rows import MAX_ROW_CHARS
from tests import tiny
from tests.data.decoding import get_tokens_and_masks, get_trained_texts

ROWS = [
    {"instruction": 'Café, "crème"; s\'il\nvous plaît', "input": "", "output": "007"},
    {"instruction": "NA", "input": "None", "output": "1.50"},
    {"instruction": "a\tb", "input": "", "output": "日本語 🙂"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def format_csv(delimiter=",", header=("instruction", "input", "output")):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return buffer.getvalue()


def add_bom_and_crlf(text):
    return "\ufeff" + text.replace("\n", "\r\n")


FILE_CONTENTS = {
    "list.json": json.dumps(ROWS, indent=2),
    "windows.json": add_bom_and_crlf(json.dumps(ROWS, indent=2, ensure_ascii=False)),
    "trailing-comma.json": json.dumps(ROWS)[:-1] + ",]",
    "lines.json": JSONL,
    "pretty-objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1.25, "tags": ["a"], "data": ROWS}, indent=1),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "list.jsonl": json.dumps(ROWS, indent=1),
    "pretty-objects.jsonl": JSONL.replace(', "input"', ',\n  "input"'),
    "windows.jsonl": add_bom_and_crlf(JSONL),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n").rstrip(),
    "nan.jsonl": JSONL.replace('"input": ""', '"input": NaN'),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "UPPER.JSONL": JSONL,
    "name [1].jsonl": JSONL,
    "plain.csv": format_csv(),
    "excel.csv": add_bom_and_crlf("sep=;\n" + format_csv(";")),
    "tabs.tsv": format_csv("\t"),
    "title.csv": "Summary, March,\n,,\n" + format_csv() + ",,\n\n",
    "header-case.csv": format_csv(header=("Instruction", "INPUT ", "Output")),
    "packed.csv.gz": gzip.compress(format_csv().encode()),
}


@pytest.fixture
def expected_tokens(prepare_dataset):
    data = prepare_dataset(ROWS)
    assert [get_trained_texts(data, index)[0].removesuffix("<|endoftext|>") for index in range(3)] == [
        "007",
        "1.50",
        "日本語 🙂",
    ]
    return get_tokens_and_masks(data)


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_text_file_formats_yield_identical_tokens(prepare_dataset, expected_tokens, name):
    assert get_tokens_and_masks(prepare_dataset(FILE_CONTENTS[name], name)) == expected_tokens


def test_json_rows_can_span_read_blocks(prepare_dataset, expected_tokens, monkeypatch):
    monkeypatch.setattr(json_reader, "_BLOCK_CHARS", 7)
    data = prepare_dataset(FILE_CONTENTS["list.json"], "list.json")
    assert get_tokens_and_masks(data) == expected_tokens
    assert [data.train.get_source_location(index) for index in range(3)] == [
        "list.json:2",
        "list.json:7",
        "list.json:12",
    ]


def test_wrapped_json_rows_keep_line_numbers_and_wrapper_can_exceed_row_limit(
    prepare_dataset, expected_tokens, monkeypatch
):
    monkeypatch.setattr(json_reader, "_BLOCK_CHARS", 5)
    monkeypatch.setattr(json_reader, "MAX_ROW_CHARS", 200)
    data = prepare_dataset(FILE_CONTENTS["wrapped.json"], "a.json")
    assert (get_tokens_and_masks(data), data.train.get_source_location(1)) == (expected_tokens, "a.json:12")


CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    "value",
    [
        {"messages": CHAT},
        {"messages": CHAT, "examples": [{"text": "a"}]},
        {"conversations": [{"messages": CHAT}]},
        {"data": [CHAT]},
    ],
)
def test_one_object_is_a_row_unless_it_wraps_rows(prepare_dataset, value):
    expected = get_tokens_and_masks(prepare_dataset([CHAT], chat_template="chatml"))
    assert get_tokens_and_masks(prepare_dataset(json.dumps(value), "a.json", chat_template="chatml")) == expected


WRITERS = {
    "rows.parquet": lambda rows, name: parquet.write_table(pa.Table.from_pylist(rows), name),
    "rows.arrow": lambda rows, name: feather.write_feather(pa.Table.from_pylist(rows), name),
    "saved": lambda rows, name: Dataset.from_list(rows).save_to_disk(name),
    "splits": lambda rows, name: DatasetDict(
        test=Dataset.from_list(rows[:1]), train=Dataset.from_list(rows)
    ).save_to_disk(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_arrow_file_formats_yield_identical_tokens(prepare_dataset, expected_tokens, name):
    WRITERS[name](ROWS, name)
    assert get_tokens_and_masks(prepare_dataset(None, name)) == expected_tokens


@pytest.mark.parametrize("name", WRITERS)
def test_arrow_schema_does_not_merge_tool_call_arguments(prepare_dataset, name):
    def make_tool_call_row(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}]}

    rows = [make_tool_call_row(city="Oslo"), make_tool_call_row(days=3)]
    WRITERS[name](rows, name)
    assert get_tokens_and_masks(prepare_dataset(None, name, chat_template="chatml")) == get_tokens_and_masks(
        prepare_dataset(rows, chat_template="chatml")
    )


@pytest.mark.parametrize(
    "make_container", [list, pd.DataFrame, Dataset.from_list, lambda rows: pd.DataFrame(rows).replace("", np.nan)]
)
def test_in_memory_data_yields_identical_tokens(tiny_llama, expected_tokens, make_container):
    import packtrain

    data = packtrain.preprocess({"base_model": tiny_llama}, make_container(ROWS))
    assert (get_tokens_and_masks(data), data.train.get_source_location(1)) == (expected_tokens, "<data>:2")


@pytest.mark.parametrize(
    ("name", "dataset"),
    [
        ("data", {}),
        ("data/train-*.jsonl", {}),
        ("data", {"data_files": ["train-1.jsonl", "train-2.jsonl"]}),
        ("data/t*.jsonl", {"split": "train"}),
        ("json", {"data_files": "data/train*"}),
    ],
)
def test_directories_and_globs_exclude_other_splits(prepare_dataset, expected_tokens, capsys, name, dataset):
    Path("data").mkdir()
    for file_name, rows in {
        "train-2.jsonl": ROWS[2:],
        "train-1.jsonl": ROWS[:2],
        "test.jsonl": ROWS[:1],
        ".hidden.jsonl": ROWS,
    }.items():
        tiny.write_rows(Path("data", file_name), rows)
    Path("data/README.txt").write_text("About")
    data = prepare_dataset(None, name, dataset, test_datasets=[{"path": "data"}], dataset_exact_deduplication=False)
    assert get_tokens_and_masks(data) == expected_tokens
    assert "a split other than test: train-1.jsonl, train-2.jsonl" in capsys.readouterr().err
    assert (data.train.get_source_location(2), data.evals["data"].get_source_location(0)) == (
        "data/train-2.jsonl:1",
        "data/test.jsonl:1",
    )


@pytest.mark.parametrize(
    "split", ["train[:3]", "train[4:]", "train[25%:75%]", "train[-2:]", "train[:-15%]", "train[5:99]"]
)
def test_split_slices_match_datasets_library(prepare_dataset, split):
    from datasets import ReadInstruction

    rows = [{"input_ids": [1, index]} for index in range(10)]
    tiny.write_rows(Path("a.jsonl"), rows[:4])
    tiny.write_rows(Path("b.jsonl"), rows[4:])
    (expected,) = ReadInstruction.from_spec(split).to_absolute({"train": 10})
    assert [example[0].ids[1] for example in prepare_dataset(None, "?.jsonl", {"split": split}).train] == list(
        range(expected.from_, expected.to)
    )


def test_non_nfc_text_is_preserved_and_logged(prepare_dataset, capsys):
    assert get_trained_texts(prepare_dataset("plain\nxcafe\u0301\n", "a.txt"), 1) == ["cafe\u0301<|endoftext|>"]
    assert "not Unicode NFC), which are tokenized as written (first at line 2)" in capsys.readouterr().err


def test_glob_with_split_includes_files_with_same_name(prepare_dataset, expected_tokens):
    for name, rows in {"a/train.jsonl": ROWS[:2], "b/train.jsonl": ROWS[2:], "b/test.jsonl": ROWS}.items():
        Path("dev", name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(Path("dev", name), rows)
    assert get_tokens_and_masks(prepare_dataset(None, "dev/*/*.jsonl", {"split": "train"})) == expected_tokens


def test_ds_type_overrides_file_extension(prepare_dataset, expected_tokens):
    assert get_tokens_and_masks(prepare_dataset(JSONL, "rows.txt", {"ds_type": "json"})) == expected_tokens


def test_text_file_yields_one_row_per_line(prepare_dataset):
    assert get_tokens_and_masks(prepare_dataset(add_bom_and_crlf("one\n\ntwo\n"), "a.txt")) == get_tokens_and_masks(
        prepare_dataset([{"text": "one"}, {"text": "two"}])
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\nfine\ncafé\n".encode("cp1252"), "a.csv:3: the file is not UTF-8"),
        ("a.json", JSONL.encode("utf-16"), "a.json:1: the file is not UTF-8"),
        ("a.csv", format_csv() + "a,b,c,d\n", "a.csv:6: the row has 4 cells, but the header has 3"),
        ("a.csv", format_csv() + 'a,b,"open\n\n', "a.csv:6: not valid CSV"),
        ("a.csv", "instruction,output,\nq,Hello, world\n", "a.csv:2: the row has 3 cells, but the header has 2"),
        ("a.tsv", 'prompt\tcompletion\nq\t"Open\nq\t6 ft 2"\n', "a.tsv:2: a cell contains tabs and line breaks"),
        ("a.jsonl.xz", "not xz", "a.jsonl.xz: cannot read the file"),
        ("a.csv", "text,Text\na,b\n", 'a.csv:1: the header has "text" twice'),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"\n"x": 1}]', "a.json:4: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "a.json:3: not valid JSON"),
        ("a.jsonl", JSONL + json.dumps(ROWS, indent=1), "a.jsonl:4: .*rename this file to .json"),
        ("a.json", json.dumps({"old": ROWS, "new": ROWS}), "a.json: the object has several lists of rows: old, new"),
        ("a.jsonl", '{"text": "\\ud83d"}', "a.jsonl:1: the text has half of a surrogate pair"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "a.jsonl:1: the row is nested more than 64"),
        ("a.json", "[" * 100_000, "a.json:1: the row is nested more than 64"),
        ("a.txt", "a" * (MAX_ROW_CHARS + 1), "a.txt:1: the row is larger than 16 MiB"),
        ("a.json", '[{"text": "' + "a" * (MAX_ROW_CHARS + 2**21), "a.json:1: the row is larger than 16 MiB"),
        ("a.jsonl", "", "a.jsonl: there are no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "a.jsonl.gz: cannot read the file"),
        ("a.parquet", "not parquet", "a.parquet: cannot read the file"),
        ("a.xlsx", "PK", "a.xlsx: cannot read the workbook"),
        ("a.docx", "PK", "a.docx: unknown file type"),
        ("a.csv.zip", "PK", "a.csv.zip: cannot read the file"),
        ("missing.jsonl", None, "missing.jsonl: no such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_read_error_includes_file_and_line(prepare_dataset, name, content, message):
    with pytest.raises(UserError, match=f"^{message}"):
        prepare_dataset(content, name)
    assert not list(Path().glob("last_run_prepared/*/"))
