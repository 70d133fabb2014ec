"""Tests the counts of dropped and truncated rows, and the limits on them."""

import pytest

from packtrain import UserError

ROWS = [
    {"input_ids": [1, 2, 3]},
    {"input_ids": [1, 2, 3, 4, 5, 6]},
    {"input_ids": [1, 2, 3, 4, 5, 6], "labels": [-100] * 5 + [6]},
    {"input_ids": [1, 2], "labels": [1, -100]},
]


def test_overlong_rows_are_dropped_and_counted(prepare_dataset, capsys):
    assert prepare_dataset(ROWS, sequence_len=4, excess_length_strategy="drop").train.sizes.tolist() == [3]
    report = capsys.readouterr().err
    assert "4 rows read, 1 kept" in report
    assert "2 dropped, longer than sequence_len 4 (first at rows.jsonl:2)" in report
    assert "1 dropped, nothing to train (first at rows.jsonl:4)" in report


def test_truncation_counts_tokens_and_drops_rows_without_labels(prepare_dataset, capsys):
    assert prepare_dataset(ROWS, sequence_len=4, excess_length_strategy="truncate").train.sizes.tolist() == [3, 4]
    report = capsys.readouterr().err
    assert all(phrase in report for phrase in ("1 truncated", "1 dropped, nothing to train after", "8 tokens dropped"))


def test_raise_strategy_error_includes_row_location(prepare_dataset):
    with pytest.raises(UserError, match=r"^rows.jsonl:2: the example has 6 tokens"):
        prepare_dataset(ROWS, sequence_len=4, excess_length_strategy="raise")


def test_dropping_all_rows_is_an_error(prepare_dataset):
    with pytest.raises(UserError, match=r"nothing is left to train on(.|\n)*longer than sequence_len"):
        prepare_dataset(ROWS[1:], sequence_len=3)


def test_malformed_rows_raise_above_max_bad_rows(prepare_dataset, capsys):
    text = '{"input_ids": [1, 2]}\n\n{"input_ids": [1,\n{"input_ids": "x"}\n'
    with pytest.raises(UserError, match=r"^rows.jsonl:3: not valid JSON"):
        prepare_dataset(text)
    with pytest.raises(UserError, match=r"^rows.jsonl:4: .*max_bad_rows \(1\)"):
        prepare_dataset(text, max_bad_rows=1)
    assert len(prepare_dataset(text, max_bad_rows=2).train) == 1
    assert "2 dropped, malformed (first at rows.jsonl:3: not valid JSON" in capsys.readouterr().err
    # The store that the last call cached must not bypass max_bad_rows.
    with pytest.raises(UserError, match=r"rows.jsonl:3"):
        prepare_dataset(text)
