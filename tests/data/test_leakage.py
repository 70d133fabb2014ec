"""Tests that no prompt of an evaluation dataset is trained on."""

import json
from pathlib import Path

import pytest

from packtrain import UserError
from tests import tiny

PROMPT_COUNT = 20
ANSWER_COUNT = 3


def make_chat(*contents):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[index % 2], "content": text} for index, text in enumerate(contents)]}


LAYOUTS = {
    "chat": (make_chat, {}),
    "multi_turn": (lambda prompt, answer: make_chat(prompt, answer, f"Why {answer}?", "Because."), {}),
    "greeting": (lambda prompt, answer: make_chat("Hi", f"Hello, {answer}", prompt, answer), {}),
    "train_on_inputs": (make_chat, {"train_on_inputs": True}),
    "all_roles": (make_chat, {"dataset": {"roles_to_train": ["user", "assistant"]}}),
    "alpaca": (lambda prompt, answer: {"instruction": prompt, "output": answer}, {}),
    "user_role": (make_chat, {"dataset": {"roles_to_train": ["user"]}}),
    "greeting_train_on_inputs": (
        lambda prompt, answer: make_chat("Grüß dich", f"Hello, {answer}", prompt, answer),
        {"train_on_inputs": True},
    ),
    "alpaca_train_on_inputs": (
        lambda prompt, answer: {"instruction": prompt, "output": answer},
        {"train_on_inputs": True},
    ),
    "segments_train_on_inputs": (
        lambda prompt, answer: {"segments": [{"label": False, "text": prompt}, {"label": True, "text": answer}]},
        {"train_on_inputs": True},
    ),
    "dpo": (lambda prompt, answer: {"prompt": prompt, "chosen": answer, "rejected": "No."}, {"rl": "dpo"}),
    "kto": (lambda prompt, answer: {"prompt": prompt, "completion": answer, "label": "1" in answer}, {"rl": "kto"}),
}


def get_row_indices(examples):
    return [int(examples.get_source_location(index).rpartition(":")[2]) - 1 for index in range(len(examples))]


def make_rows(make_row):
    """Return ANSWER_COUNT rows for each prompt. Row `index` has prompt number `index % PROMPT_COUNT`."""
    indices = range(PROMPT_COUNT * ANSWER_COUNT)
    return [make_row(f"Question {index % PROMPT_COUNT}?", f"Answer {index}.") for index in indices]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_examples_with_same_prompt_share_a_split(prepare_dataset, layout):
    make_row, overrides = LAYOUTS[layout]
    data = prepare_dataset(make_rows(make_row), val_set_size=0.2, chat_template="chatml", **overrides)
    train = get_row_indices(data.train)
    validation = get_row_indices(data.evals["validation"])
    assert (len(train), len(validation)) == (48, 12)
    assert {index % PROMPT_COUNT for index in train}.isdisjoint(index % PROMPT_COUNT for index in validation)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_prompts_of_a_test_set_are_removed_from_training(prepare_dataset, layout):
    make_row, overrides = LAYOUTS[layout]
    rows = make_rows(make_row)
    test_rows = [rows[4], make_row("Question 7?", "Another answer."), make_row("A new question?", "Answer 0.")]
    test_datasets = [{"path": tiny.write_rows(Path("test.jsonl"), test_rows), **overrides.get("dataset", {})}]
    data = prepare_dataset(rows, test_datasets=test_datasets, chat_template="chatml", **overrides)
    assert get_row_indices(data.train) == [index for index in range(len(rows)) if index % PROMPT_COUNT not in (4, 7)]
    assert len(data.evals["test"]) == 3


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "train_on_inputs" in name or "role" in name])
def test_reply_mask_equals_default_loss_mask_without_second_pass(prepare_dataset, layout):
    make_row, overrides = LAYOUTS[layout]
    rows = make_rows(make_row)
    data = prepare_dataset(rows, val_set_size=0.2, chat_template="chatml", **overrides)
    assert len(list(Path("last_run_prepared").glob("*/tokens.bin"))) == 1
    expected = prepare_dataset(rows, chat_template="chatml")
    for actual_array, expected_array in zip(
        *(prepared.cached_datasets[0].store.get_flat_arrays() for prepared in (data, expected)), strict=True
    ):
        assert actual_array.tolist() == expected_array.tolist()


def test_truncated_examples_keep_their_prompt_under_train_on_inputs(prepare_dataset):
    rows = make_rows(lambda prompt, answer: {"prompt": prompt, "completion": answer * 20})
    data = prepare_dataset(
        rows, val_set_size=0.2, train_on_inputs=True, sequence_len=40, excess_length_strategy="truncate"
    )
    train = get_row_indices(data.train)
    validation = get_row_indices(data.evals["validation"])
    assert (len(train), len(validation), data.train.sizes.max()) == (48, 12, 40)
    assert {index % PROMPT_COUNT for index in train}.isdisjoint(index % PROMPT_COUNT for index in validation)


def test_store_without_reply_mask_yields_same_split(prepare_dataset):
    overrides = {"val_set_size": 0.2, "chat_template": "chatml", "train_on_inputs": True}
    expected = prepare_dataset(make_rows(make_chat), **overrides).compute_digests()
    (path,) = Path("last_run_prepared").glob("*/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"has_reply_mask": False}))
    assert prepare_dataset(None, **overrides).compute_digests() == expected


def test_validation_skips_a_prompt_that_would_exceed_its_size(prepare_dataset):
    rows = [{"prompt": "Common" if index < 45 else f"Rare {index}", "completion": f"{index}"} for index in range(50)]
    assert get_row_indices(prepare_dataset(rows, val_set_size=5).evals["validation"]) == [45, 46, 47, 48, 49]


def test_validation_takes_one_prompt_if_all_exceed_its_size(prepare_dataset):
    rows = [{"prompt": f"Question {index % 2}", "completion": f"{index}"} for index in range(10)]
    assert get_row_indices(prepare_dataset(rows, val_set_size=1).evals["validation"]) in (
        [0, 2, 4, 6, 8],
        [1, 3, 5, 7, 9],
    )


def test_data_with_a_single_prompt_is_split_by_text(prepare_dataset):
    data = prepare_dataset(
        [{"prompt": "Write a poem.", "completion": f"{index % 10}"} for index in range(20)], val_set_size=4
    )
    train = get_row_indices(data.train)
    validation = get_row_indices(data.evals["validation"])
    assert (len(train), len(validation)) == (16, 4)
    assert {index % 10 for index in train}.isdisjoint(index % 10 for index in validation)


def test_training_data_contained_in_test_set_is_rejected(prepare_dataset):
    with pytest.raises(UserError, match=r"every training example .* dataset_exact_deduplication: false"):
        prepare_dataset(make_rows(make_chat), test_datasets=[{"path": "rows.jsonl"}], chat_template="chatml")


def test_fireact_validation_prompts_are_not_trained_on(prepare_dataset, corpus):
    path = corpus / "chat/fireact_multitask.jsonl"
    prompts = [
        next(message["content"] for message in json.loads(line)["messages"] if message["role"] == "user")
        for line in path.read_text().splitlines()
    ]
    data = prepare_dataset(None, str(path), val_set_size=0.05, chat_template="chatml", sequence_len=16384)
    validation = [prompts[index] for index in get_row_indices(data.evals["validation"])]
    assert len(validation) == round(0.05 * len(prompts))
    assert set(validation).isdisjoint(prompts[index] for index in get_row_indices(data.train))
