"""Tests headers, quoting, encodings, workbooks and nested values in tables."""

import datetime
import json
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, Features, Json, List, Value
from pyarrow import parquet

import packtrain
from packtrain import UserError
from tests.data.decoding import get_tokens_and_masks, render_example

EOS = "<|endoftext|>"


def make_mapping_options(prompt, output, **options):
    return {"type": {"field_instruction": prompt, "field_output": output, "format": "{instruction}="}, **options}


def render_examples(data):
    return [render_example(data, index)[0].replace(EOS, "") for index in range(len(data.train))]


def write_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save("a.xlsx")
    return workbook


@pytest.mark.parametrize(
    "preamble",
    ["", "Support tickets\n", "Support tickets,\n,\n", "Tickets, March 2024\n\n", "Exported,2024-03-01\nRows,2\n\n"],
)
@pytest.mark.parametrize("header", ["message,category", "Betreff,Art"])
def test_header_is_found_below_preamble(prepare_dataset, preamble, header):
    content = f"{preamble}{header}\nIt broke,complaint\nHello,question\nThanks,praise\n"
    data = prepare_dataset(content, "a.csv", make_mapping_options(*header.split(",")))
    assert render_examples(data) == ["It broke=«complaint»", "Hello=«question»", "Thanks=«praise»"]
    with pytest.raises(UserError, match=f"no format has the fields {header.replace(',', ', ')}\\."):
        prepare_dataset(content, "a.csv")


@pytest.mark.parametrize(
    "content",
    [
        "Where is my parcel?,It left today.\nCan I pay later?,Yes.\n",
        "It broke,complaint\nToo slow,complaint\n",
        "Hello,question\nHi,question\n",
        "1,Hello\n2,Goodbye\n",
    ],
)
def test_missing_header_is_an_error_and_column_names_reads_every_row(prepare_dataset, content):
    with pytest.raises(UserError, match=r"^a.csv:1: .*no header.*column_names"):
        prepare_dataset(content, "a.csv")
    data = prepare_dataset(content, "a.csv", make_mapping_options("q", "a", column_names=["q", "a"]))
    assert render_examples(data) == [line.replace(",", "=«") + "»" for line in content.splitlines()]


def test_configured_names_may_be_sentences(prepare_dataset):
    data = prepare_dataset(
        "What do you need?,What we said\nHelp,Sure\n",
        "a.csv",
        make_mapping_options("What do you need?", "What we said"),
    )
    assert render_examples(data) == ["Help=«Sure»"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('"Hello" in French?\tBonjour\n"Yes"\t"Oui"\n', ['"Hello" in French?=«Bonjour»', '"Yes"=«"Oui"»']),
        ('a\t"open\nb\tc\n', ['a=«"open»', "b=«c»"]),
        ('a\tb\n"""Hello"" in French?"\t"Bon\njour"\n', ["a=«b»", '"Hello" in French?=«Bon\njour»']),
    ],
)
def test_tsv_quotes_are_text_unless_the_file_is_validly_quoted(prepare_dataset, rows, expected):
    assert render_examples(prepare_dataset("q\ta\n" + rows, "a.tsv", make_mapping_options("q", "a"))) == expected


def test_tsv_that_mixes_quoting_styles_is_an_error(prepare_dataset):
    with pytest.raises(UserError, match=r"^a.tsv:3: this row quotes a cell"):
        prepare_dataset('q\ta\n"Hi" there\tb\n"Say ""hi"""\tb\n', "a.tsv", make_mapping_options("q", "a"))


@pytest.mark.parametrize(
    ("content", "ds_type"),
    [
        ("q\ta\nOne\tTwo\n", "csv"),
        ("question,answer\nOne,Two\n", "csv"),
        ('{"q": "One", "a": "Two"}\n', "json"),
    ],
)
def test_structured_txt_needs_ds_type(prepare_dataset, content, ds_type):
    assert len(prepare_dataset(content, "a.txt", {"ds_type": "text"}).train) == content.count("\n")
    with pytest.raises(UserError, match=f"^a.txt: .*Set ds_type: {ds_type}"):
        prepare_dataset(content, "a.txt")
    names = ("question", "answer") if "question" in content else ("q", "a")
    assert render_examples(prepare_dataset(content, "a.txt", make_mapping_options(*names, ds_type=ds_type))) == [
        "One=«Two»"
    ]


def test_txt_may_be_indented_with_tabs(prepare_dataset):
    assert len(prepare_dataset("\tOne\n\tTwo\n\tThree\n", "a.txt").train) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "text\r\ncafé\r\n"),
        ("a.txt", "café\r\n"),
        ("a.jsonl", '{"text": "café"}\n'),
        ("a.json", '[{"text": "café"}]'),
    ],
)
@pytest.mark.parametrize(("encoding", "prefix"), [("cp1252", ""), ("utf-16", ""), ("utf-16-be", "\ufeff")])
def test_non_utf8_file_is_rejected_unless_encoding_is_set(prepare_dataset, name, text, encoding, prefix):
    content = (prefix + text).encode(encoding)
    with pytest.raises(UserError, match=rf"^{name}:\d: .*dataset key encoding"):
        prepare_dataset(content, name)
    assert get_tokens_and_masks(prepare_dataset(content, name, {"encoding": encoding})) == get_tokens_and_masks(
        prepare_dataset([{"text": "café"}])
    )


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("one\ntwo\n".encode("utf-16-le"), None, "a.txt:1: the file is not UTF-8 text"),
        ("one\ntwo\n".encode("utf-16"), "latin-1", "a.txt:1: the file is not latin-1 text"),
        (b"one", "utf-16", "a.txt: the file is not utf-16 text"),
        (b"one", "base64", "encoding is 'base64', but should be a text encoding"),
    ],
)
def test_wrong_encoding_is_an_error(prepare_dataset, content, encoding, message):
    with pytest.raises(UserError, match=message):
        prepare_dataset(content, "a.txt", {"encoding": encoding})


def test_workbook_cells_become_text(prepare_dataset):
    rows = [
        ["007", 12],
        ["Sum", 0.1 + 0.2],
        ["Day", datetime.date(2024, 3, 1)],
        ["Two\nlines", True],
        ["x", "y"],
        ["z"],
    ]
    workbook = write_workbook(Empty=[], Data=[[], ["My examples"], [], ["Frage", "Antwort"], *rows], Lookup=[["a"]])
    workbook["Lookup"].sheet_state = "hidden"
    workbook["Data"].merge_cells("B9:B10")
    workbook.save("a.xlsx")
    data = prepare_dataset(None, "a.xlsx", make_mapping_options("Frage", "Antwort"))
    expected = ["007=«12»", "Sum=«0.3»", "Day=«2024-03-01»", "Two\nlines=«TRUE»", "x=«y»", "z=«y»"]
    assert (render_examples(data), data.train.get_source_location(0)) == (expected, "a.xlsx:5")


def test_workbook_with_several_sheets_needs_sheet_name(prepare_dataset):
    write_workbook(Notes=[["text"], ["Read me"]], Data=[["text"], ["One"]])
    for options in ({}, {"sheet_name": "Dat"}):
        with pytest.raises(UserError, match=r"sheet_name .*Notes, Data"):
            prepare_dataset(None, "a.xlsx", options)
    assert get_tokens_and_masks(prepare_dataset(None, "a.xlsx", {"sheet_name": "Data"})) == get_tokens_and_masks(
        prepare_dataset([{"text": "One"}])
    )


def test_workbook_error_value_is_rejected_only_where_it_is_read(prepare_dataset):
    write_workbook(Data=[["q", "a", "lookup"], ["One", "Two", "#N/A"]])
    assert render_examples(prepare_dataset(None, "a.xlsx", make_mapping_options("q", "a"))) == ["One=«Two»"]
    with pytest.raises(UserError, match=r'^a.xlsx:2: "lookup" is the spreadsheet error #N/A'):
        prepare_dataset(None, "a.xlsx", make_mapping_options("q", "lookup"))


@pytest.mark.parametrize("source", ["memory", "saved", "a.parquet"])
def test_class_labels_are_trained_by_name(prepare_dataset, tiny_llama, source):
    features = Features({"text": Value("string"), "label": ClassLabel(names=["bad", "good"])})
    dataset = Dataset.from_dict({"text": ["One", "Two", "Unlabelled"], "label": [1, 0, -1]}, features)
    dataset.save_to_disk("saved")
    dataset.to_parquet("a.parquet")
    if source == "memory":
        data = packtrain.preprocess(
            {"base_model": tiny_llama, "datasets": [make_mapping_options("text", "label")]}, dataset
        )
    else:
        data = prepare_dataset(None, source, make_mapping_options("text", "label"))
    assert render_examples(data) == ["One=«good»", "Two=«bad»"]


def test_kto_reads_class_labels_by_index(prepare_dataset):
    dataset = Dataset.from_dict({"prompt": ["a", "b"], "completion": ["c", "d"], "label": [1, 0]})
    dataset.cast_column("label", ClassLabel(names=["bad", "good"])).save_to_disk("saved")
    assert prepare_dataset(None, "saved", rl="kto").train.desirable_mask.tolist() == [True, False]


QUESTION = [{"role": "system", "content": "} {"}, {"role": "user", "content": 'It\'s "2"\n+ 2?'}]
ANSWER = [{"role": "assistant", "content": "4"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {"x": 2}}}]}
NESTED_ROWS = {
    "messages": {"messages": QUESTION + ANSWER},
    "tools": {"messages": [*QUESTION, CALL], "tools": [{"name": "add", "strict": True}]},
    "prompt": {"prompt": QUESTION, "completion": ANSWER},
    "pairs": {"prompt": QUESTION, "chosen": ANSWER, "rejected": [{"role": "assistant", "content": "5"}]},
    "history": {"instruction": "And now?", "output": "5", "history": [["One?", "1"], ["Two?", "2"]]},
}


@pytest.mark.parametrize("writer", ["pandas", "datasets"])
@pytest.mark.parametrize("name", NESTED_ROWS)
def test_nested_values_saved_by_to_csv_are_parsed(prepare_dataset, name, writer):
    rows = [NESTED_ROWS[name]]
    options = {"chat_template": "chatml", "rl": "dpo" if name == "pairs" else None}
    (pd.DataFrame(rows) if writer == "pandas" else Dataset.from_list(rows)).to_csv("a.csv")
    assert get_tokens_and_masks(prepare_dataset(None, "a.csv", **options)) == get_tokens_and_masks(
        prepare_dataset(rows, **options)
    )


def test_message_repr_in_a_data_frame_is_parsed(prepare_dataset, tiny_llama):
    rows = [NESTED_ROWS["prompt"]]
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    data = packtrain.preprocess({"base_model": tiny_llama, "chat_template": "chatml"}, pd.read_csv("a.csv"))
    assert get_tokens_and_masks(data) == get_tokens_and_masks(prepare_dataset(rows, chat_template="chatml"))


def test_repr_is_not_executed_and_other_objects_stay_text(prepare_dataset):
    pd.DataFrame([{"q": "Who?", "a": {"name": "Ann", "role": "cook"}}]).to_csv("a.csv")
    assert render_examples(prepare_dataset(None, "a.csv", make_mapping_options("q", "a"))) == [
        "Who?=«{'name': 'Ann', 'role': 'cook'}»"
    ]
    pd.DataFrame([{"messages": "[{'role': 'user', 'content': open('created', 'w')}]"}]).to_csv("a.csv")
    with pytest.raises(
        UserError, match=r'^a.csv:2: "messages" contains messages, but is not a complete Python literal'
    ):
        prepare_dataset(None, "a.csv")
    assert not Path("created").exists()


def test_labelled_text_is_not_recognised_as_raw_text(prepare_dataset):
    with pytest.raises(UserError, match='field_instruction: "text"\n      field_output: "label"'):
        prepare_dataset(json.dumps({"id": 1, "text": "Fine", "label": "good", "date": "2024-03-01"}))


@pytest.mark.parametrize("source", ["a.parquet", "saved"])
def test_json_features_in_files_are_decoded(prepare_dataset, source):
    calls = [{"function": {"name": "add", "arguments": {"x": None}}}]
    replies = [{"content": [{"type": "text", "text": "4"}]}, {"content": "", "tool_calls": calls}]
    rows = [{"messages": [QUESTION[1], {"role": "assistant", **reply}]} for reply in replies]
    message = {"role": Value("string"), "content": Json(), "tool_calls": List(Json())}
    dataset = Dataset.from_list(rows, Features({"messages": List(message)}))
    dataset.save_to_disk("saved")
    dataset.to_parquet("a.parquet")
    assert get_tokens_and_masks(prepare_dataset(None, source, chat_template="chatml")) == get_tokens_and_masks(
        prepare_dataset(rows, chat_template="chatml")
    )


def test_json_column_without_features_is_trained_as_text(prepare_dataset):
    parquet.write_table(pa.table({"text": ["One"], "fields": pa.array(['{"n": 1}'], pa.json_())}), "a.parquet")
    assert render_examples(prepare_dataset(None, "a.parquet", make_mapping_options("text", "fields"))) == [
        'One=«{"n": 1}»'
    ]


def test_float32_is_trained_without_spurious_digits(prepare_dataset):
    parquet.write_table(pa.table({"text": ["One"], "score": pa.array([4.7], pa.float32())}), "a.parquet")
    assert render_examples(prepare_dataset(None, "a.parquet", make_mapping_options("text", "score"))) == ["One=«4.7»"]


def test_stale_class_label_metadata_is_ignored_or_rejected(prepare_dataset):
    dataset = Dataset.from_dict({"text": ["One"], "label": [1]})
    dataset.cast_column("label", ClassLabel(names=["bad", "good"])).to_parquet("a.parquet")
    table = parquet.read_table("a.parquet")
    parquet.write_table(table.set_column(1, "label", [["fine"]]), "names.parquet")
    assert render_examples(prepare_dataset(None, "names.parquet", make_mapping_options("text", "label"))) == [
        "One=«fine»"
    ]
    parquet.write_table(table.set_column(1, "label", [[2]]), "indices.parquet")
    with pytest.raises(UserError, match=r'indices.parquet:1: "label" is 2, but its ClassLabel has only 2 names'):
        prepare_dataset(None, "indices.parquet", make_mapping_options("text", "label"))


def test_parquet_page_checksums_are_verified(prepare_dataset):
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    parquet.write_table(pa.table({"text": ["Pay 100 now"]}), "a.parquet", **options)
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes().replace(b"Pay 100", b"Pay 900"))
    with pytest.raises(UserError, match="checksum"):
        prepare_dataset(None, "a.parquet")


@pytest.mark.parametrize(
    ("names", "stream_count", "expected"),
    [(["text", "text"], 1, 'has "text" twice'), (["text", "id"], 2, "data follows the end of the Arrow stream")],
)
def test_duplicate_arrow_columns_and_trailing_streams_are_rejected(prepare_dataset, names, stream_count, expected):
    table = pa.table([["One"], ["Two"]], names)
    with pa.ipc.new_stream("a.arrow", table.schema) as writer:
        writer.write_table(table)
    Path("a.arrow").write_bytes(Path("a.arrow").read_bytes() * stream_count)
    with pytest.raises(UserError, match=expected):
        prepare_dataset(None, "a.arrow")


def test_sample_by_selects_the_rows_of_a_text_file(prepare_dataset):
    content = "One\r\nTwo\r\n \r\n\r\nThree\r\n"
    texts = {"line": ["One", "Two", "Three"], "paragraph": ["One\nTwo", "Three"], "document": ["One\nTwo\n \n\nThree"]}
    for sample_by, expected in texts.items():
        data = prepare_dataset(content, "a.txt", {"sample_by": sample_by})
        assert get_tokens_and_masks(data) == get_tokens_and_masks(
            prepare_dataset([{"text": text} for text in expected])
        )
    with pytest.raises(UserError, match="sample_by applies only to text files"):
        prepare_dataset([{"text": "One"}], dataset={"sample_by": "paragraph"})
