"""Tests that each file of the public corpus is prepared without modification."""

import csv

import pytest

import packtrain

CHATML = {"chat_template": "chatml"}
DATASET_OPTIONS = {
    "alpaca/alpaca_en_demo.json": {},
    "alpaca/alpaca_zh_demo.json": {},
    "alpaca/code_alpaca_2k.json": {},
    "chat/fireact_multitask.jsonl": {},
    "chat/fastchat_dummy_sharegpt.json": {},
    "chat/oasst_zh_history.json": {},
    "tools/glaive_toolcall_en_demo.json": CHATML,
    "tools/reason_tool_use_demo_50.jsonl": CHATML,
    "tools/zava_retail_sft.jsonl": CHATML,
    "tools/stock_toolcall.jsonl": CHATML,
    "shared_prefix/bird_minidev_sql.jsonl": {"type": {"field_instruction": "input"}},
    "shared_prefix/modal_sqlqa.jsonl": {
        "type": {"field_instruction": "question", "field_input": "context", "field_output": "answer"}
    },
    "summarisation/dialogsum_dev.jsonl": {"type": {"field_instruction": "dialogue", "field_output": "summary"}},
    "reasoning/gsm8k_train.jsonl": {"type": {"field_instruction": "question", "field_output": "answer"}},
    "pretrain/wiki_demo.txt": {},
    "pretrain/wikisql_text.jsonl": {},
    "csv/bitext_support.csv": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DATASET_OPTIONS)
def test_retained_and_dropped_counts_sum_to_source_rows(corpus, tmp_path, name):
    with (corpus / "SOURCES.tsv").open() as sources:
        (expected_row_count,) = (
            int(row["rows"]) for row in csv.DictReader(sources, delimiter="\t") if row["file"] == name
        )
    config = {
        "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dataset_prepared_path": tmp_path,
        "sequence_len": 16384,
    }
    data = packtrain.preprocess(config, datasets=[{"path": corpus / name, **DATASET_OPTIONS[name]}])
    stats = data.cached_datasets[0].store.metadata["account"]
    drop_counts = {reason: drop_stats["count"] for reason, drop_stats in stats["dropped"].items()}
    assert stats["read"] == expected_row_count == stats["kept"] + sum(drop_counts.values())
    assert len(set(data.train.get_column("row"))) == stats["kept"]
    assert drop_counts.keys() <= {"empty output", "no reply to train"}
