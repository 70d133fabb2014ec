"""Tests the supervised text formats, pre-tokenized rows and format detection."""

import json
import shutil
from typing import get_args

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from packtrain import UserError
from packtrain.config.schema.data import FormatName
from packtrain.data.export import iter_branch_rows
from packtrain.data.formats.base import FormatKind, get_format_kind
from packtrain.data.formats.registry import FACTORY_BY_TYPE
from tests.data.decoding import render_example

ALPACA = {"type": "alpaca"}
EOS = "<|endoftext|>"


def test_registry_has_every_configurable_type():
    assert FACTORY_BY_TYPE.keys() == {*get_args(FormatName), "input_ids"}


@pytest.mark.parametrize(
    ("row", "overrides", "stored_name", "expected_kind"),
    [
        ({"instruction": "Q", "output": "A"}, {}, "alpaca", FormatKind.ALPACA),
        ({"instruction": "Q", "output": "A"}, {"dataset": {"type": {}}}, "field mapping", FormatKind.FIELD_MAPPING),
        ({"text": "Hello"}, {"dataset": {"type": "pretrain"}}, "completion", FormatKind.RAW_TEXT),
        ({"input_ids": [5, 6]}, {}, "pre-tokenised", FormatKind.PRETOKENIZED),
        ({"instruction": "Q", "chosen": "A", "rejected": "B"}, {"rl": "dpo"}, "alpaca, pairs", FormatKind.ALPACA),
        (
            {"prompt": "Q", "completion": "A", "label": True},
            {"rl": "kto", "chat_template": "chatml"},
            "chat_template, labelled",
            FormatKind.CHAT,
        ),
    ],
)
def test_stored_format_name_maps_to_its_kind(prepare_dataset, row, overrides, stored_name, expected_kind):
    assert prepare_dataset([row], **overrides).describe_datasets()[0]["format"] == stored_name
    assert get_format_kind(stored_name) is expected_kind


def test_alpaca_renders_prompt_and_trains_response(prepare_dataset):
    rows = [{"instruction": "Add.", "input": "1 2", "output": 3}, {"instruction": "Hi", "input": None, "output": "Yo"}]
    data = prepare_dataset(rows, dataset=ALPACA)
    assert render_example(data, 0)[0].endswith(
        f"request.\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n«3{EOS}»"
    )
    assert render_example(data, 1)[0].endswith(f"request.\n\n### Instruction:\nHi\n\n### Response:\n«Yo{EOS}»")
    assert render_example(prepare_dataset(rows, dataset=ALPACA, train_on_inputs=True))[0].startswith("B«elow is an")


def test_alpaca_tokens_match_published_workload(prepare_dataset, corpus):
    data = prepare_dataset(
        None, str(corpus / "alpaca/alpaca_en_demo.json"), ALPACA, base_model="HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    actual = {(tuple(row["input_ids"]), tuple(row["labels"])) for row in iter_branch_rows(data.train)}
    expected_rows = [json.loads(line) for line in (corpus / "workloads/alpaca.jsonl").read_text().splitlines()]
    assert {(tuple(row["input_ids"]), tuple(row["labels"])) for row in expected_rows} <= actual


def test_padding_in_pretokenized_rows_is_removed(prepare_dataset):
    data = prepare_dataset([{"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0]}])
    assert list(iter_branch_rows(data.train)) == [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "source": "rows.jsonl:1"}
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "shifted"),
        ({"input_ids": [1, 2, 3], "labels": [1, 2]}, '"labels" has 2 entries'),
        ({"input_ids": [1, 2.5]}, "a list of integers"),
        ({"input_ids": [1, -2]}, "invalid token id"),
    ],
)
def test_invalid_pretokenized_rows_are_rejected(prepare_dataset, row, message):
    with pytest.raises(UserError, match=f"^rows.jsonl:2: .*{message}"):
        prepare_dataset([{"input_ids": [1, 2]}, row])


QUESTION = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}


@pytest.mark.parametrize(
    ("row", "dataset", "expected"),
    [
        (
            {"system": "S", "history": [["Q0", "A0"]], "instruction": "Q", "response": "A"},
            ALPACA,
            f"S\n\n### Instruction:\nQ0\n\n### Response:\n«A0{EOS}»\n\n### Instruction:\nQ\n\n### Response:\n«A{EOS}»",
        ),
        (
            {"system": "S", "instruction": "Q", "input": "I", "output": "A"},
            {"type": "alpaca:chat"},
            f"SYSTEM: S\nUSER: Q\nI\nASSISTANT:«A{EOS}»",
        ),
        ({"body": "xyz"}, {"type": "completion", "field": "body"}, f"x«yz{EOS}»"),
        (
            {"segments": [{"label": False, "text": "Q"}, {"label": True, "text": "A"}, {"label": False, "text": "."}]},
            {},
            "Q«A».",
        ),
        ({"prompt": "Q {x}", "completion": "A"}, {}, f"Q {{x}}«A{EOS}»"),
        ({"input": "Q", "output": "A"}, {"type": {"field_instruction": "input"}}, f"Q «A{EOS}»"),
        (
            {"q": "{input}", "c": "C", "a": "A"},
            {
                "type": {
                    "system_prompt": "S ",
                    "field_instruction": "q",
                    "field_input": "c",
                    "field_output": "a",
                    "format": "[{input}|{instruction}]",
                }
            },
            f"S [C|{{input}}]«A{EOS}»",
        ),
        (
            {"prompt": [QUESTION, ANSWER, QUESTION], "completion": [ANSWER]},
            {"chat_template": "chatml"},
            "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
            "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n",
        ),
    ],
)
def test_format_renders_expected_text_and_loss_mask(prepare_dataset, row, dataset, expected):
    assert render_example(prepare_dataset([row], dataset=dataset)) == [expected]


@pytest.mark.parametrize("name", ["phi-3", "mistral_v1"])
def test_sentencepiece_bos_is_not_duplicated(prepare_dataset, corpus, tmp_path, name):
    directory = shutil.copytree(corpus / "tokenizers" / name, tmp_path / "tokenizer", copy_function=shutil.copyfile)
    directory.chmod(0o755)
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    overrides = {"base_model": str(directory), "chat_template": "mistral"}
    for row in (
        {"text": "Hello there"},
        {"text": "<s>Hello there"},
        {"prompt": "Hi", "completion": "there"},
        [QUESTION, ANSWER],
    ):
        data = prepare_dataset([row], **overrides)
        ids = data.train[0][0].ids.tolist()
        # Phi-3's tokenizer adds no BOS of its own.
        has_bos = name == "mistral_v1" or isinstance(row, list) or "<s>" in str(row)
        assert (ids[0] == 1, ids.count(1), ids[-1], ids.count(2)) == (has_bos, has_bos, 2, 1)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 60), st.integers(3, 12))
def test_long_text_is_split_losslessly(prepare_dataset, length, sequence_len):
    text = ("xyz0123456" * 6)[:length]
    data = prepare_dataset([{"text": text}], sequence_len=sequence_len)
    assert data.tokenizer.hf_tokenizer.decode([token for (branch,) in data.train for token in branch.ids]) == text + EOS
    assert 2 <= data.train.sizes.min() <= data.train.sizes.max() <= sequence_len
    assert (data.train.supervised_counts == data.train.sizes - 1).all()


def test_context_field_only_in_later_rows_requires_mapping(prepare_dataset):
    with pytest.raises(UserError, match='field_input: "context"'):
        prepare_dataset([{"instruction": "Q", "context": context, "response": "A"} for context in ("", "", "C")])


def test_detected_format_and_unused_fields_are_logged(prepare_dataset, capsys):
    prepare_dataset([{"instruction": instruction, "context": "support", "response": "A"} for instruction in "QR"])
    report = capsys.readouterr().err
    assert "the rows look like alpaca" in report
    assert "fields not used: context" in report


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"instruction": "Q", "context": "C", "response": "A"}, 'field_input: "context"'),
        ({"id": 1, "text": "T", "summary": "S"}, 'field_instruction: "text"\n      field_output: "summary"'),
        ({"instruction": "Q", "output": "A", "text": "QA"}, "type: alpaca\n    type: completion"),
        ({"messages": [QUESTION], "chosen": ANSWER, "rejected": ANSWER}, "preference data"),
        ({"messages": [QUESTION, ANSWER], "label": False}, "preference data"),
    ],
)
def test_ambiguous_rows_are_rejected(prepare_dataset, row, message):
    with pytest.raises(UserError, match=message):
        prepare_dataset([row])


def test_suggested_field_mapping_is_usable(prepare_dataset):
    rows = [{"id": 1, "Question": "Q", "Answer": "A", "source": "x"}]
    with pytest.raises(UserError) as exc_info:
        prepare_dataset(rows)
    suggested_dataset = YAML(typ="safe").load(str(exc_info.value).partition("\n")[2])
    assert render_example(prepare_dataset(rows, dataset=suggested_dataset)) == [f"Q\n«A{EOS}»"]


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [({"field_instruction": "Input"}, "Q «A"), ({"field_instruction": "output", "field_output": "input"}, "A «Q")],
)
def test_default_input_field_does_not_duplicate_mapped_field(prepare_dataset, mapping, expected):
    assert render_example(prepare_dataset("Input,Output\nQ,A\n", "a.csv", {"type": mapping})) == [f"{expected}{EOS}»"]


def test_mapped_field_missing_from_all_rows_is_rejected(prepare_dataset):
    rows = [{"instruction": "Q", "output": "A"}, {"instruction": "Q", "context": "C", "output": "A"}]
    assert render_example(prepare_dataset(rows, dataset={"type": {"field_input": "context"}}), 1) == [f"Q C «A{EOS}»"]
    with pytest.raises(UserError, match='no row has the field "contxt"'):
        prepare_dataset(rows, dataset={"type": {"field_input": "contxt"}})


def test_sentencepiece_adds_no_space_before_completion(prepare_dataset, corpus):
    data = prepare_dataset([{"prompt": "def f(", "completion": "x):"}], base_model=corpus / "tokenizers/phi-3")
    assert data.tokenizer.hf_tokenizer.decode(data.train[0][0].ids) == f"def f(x):{EOS}"
