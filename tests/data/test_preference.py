"""Tests the layouts of preference rows."""

import json

import pytest

import packtrain
from packtrain import UserError
from packtrain.data.export import export_jsonl
from tests.data.decoding import get_tokens_and_masks, render_example
from tests.data.messages import make_assistant_message, make_user_message

DPO = {"rl": "dpo", "chat_template": "chatml"}
RENDERED_PROMPT = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
CHAT_PAIR = [f"{RENDERED_PROMPT}«{answer}<|im_end|>»\n" for answer in ("good", "bad")]


def make_sharegpt_response(text):
    return {"from": "gpt", "value": text}


PAIR_LAYOUTS = {
    "text": ({"prompt": "q", "chosen": "good", "rejected": "bad"}, {}),
    "messages": (
        {
            "prompt": [make_user_message("q")],
            "chosen": [make_assistant_message("good")],
            "rejected": [make_assistant_message("bad")],
        },
        {},
    ),
    "sharegpt": (
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": make_sharegpt_response("good"),
            "rejected": make_sharegpt_response("bad"),
        },
        {},
    ),
    "implicit": (
        {
            "chosen": [make_user_message("q"), make_assistant_message("good")],
            "rejected": [make_user_message("q"), make_assistant_message("bad")],
        },
        {},
    ),
    "ultrafeedback": (
        {
            "prompt": "q",
            "chosen": [make_user_message("q"), make_assistant_message("good")],
            "rejected": [make_user_message("q"), make_assistant_message("bad")],
        },
        {"type": "chatml.ultra"},
    ),
    "orca": ({"system": "", "question": "q", "chosen": "good", "rejected": "bad"}, {"type": "chatml.intel"}),
    "argilla": (
        {"instruction": "q", "chosen_response": "good", "rejected_response": "bad"},
        {"type": "chatml.argilla"},
    ),
    "openai": (
        {
            "input": {"messages": [make_user_message("q")], "tools": [], "parallel_tool_calls": True},
            "preferred_output": [make_assistant_message("good")],
            "non_preferred_output": [make_assistant_message("bad")],
        },
        {},
    ),
    "named": (
        {"talk": [{"who": "user", "says": "q"}], "better": {"who": "assistant", "says": "good"}, "worse": "bad"},
        {
            "type": "chat_template.default",
            "field_messages": "talk",
            "field_chosen": "better",
            "field_rejected": "worse",
            "message_property_mappings": {"role": "who", "content": "says"},
        },
    ),
}


@pytest.mark.parametrize("name", PAIR_LAYOUTS)
def test_pair_layouts_render_identically(prepare_dataset, name):
    row, dataset = PAIR_LAYOUTS[name]
    assert render_example(prepare_dataset([row], dataset=dataset, **DPO)) == CHAT_PAIR


def test_csv_cells_with_json_messages_are_parsed(prepare_dataset):
    cells = [
        json.dumps(value).replace('"', '""')
        for value in ([make_user_message("q")], make_assistant_message("good"), make_assistant_message("bad"))
    ]
    content = "Prompt;Chosen;Rejected\r\n" + ";".join(f'"{cell}"' for cell in cells)
    assert render_example(prepare_dataset(content, "rows.csv", **DPO)) == CHAT_PAIR


def test_only_final_response_is_trained_in_multi_turn_chat(prepare_dataset):
    history = [make_user_message("first"), make_assistant_message("earlier"), make_user_message("q")]
    data = prepare_dataset(
        [{"chosen": [*history, make_assistant_message("good")], "rejected": [*history, make_assistant_message("bad")]}],
        **DPO,
    )
    assert [text.count("«") for text in render_example(data)] == [1, 1]
    assert render_example(data)[1].endswith(CHAT_PAIR[1])


@pytest.mark.parametrize(
    ("row", "dataset", "expected_suffix"),
    [
        ({"prompt": "1 + 1 =", "chosen": " 2", "rejected": " 3"}, {}, "1 + 1 =« 2<|endoftext|>»"),
        (
            {"chosen": "Human: hi\n\nAssistant: hello", "rejected": "Human: hi\n\nAssistant: hey"},
            {},
            "Assistant:« hello<|endoftext|>»",
        ),
        (
            {"instruction": "q", "input": "c", "chosen": "a", "rejected": "b"},
            {},
            "### Input:\nc\n\n### Response:\n«a<|endoftext|>»",
        ),
        (
            {"ask": "{x}", "yes": "a", "no": "b"},
            {
                "type": {
                    "field_prompt": "ask",
                    "field_chosen": "yes",
                    "field_rejected": "no",
                    "prompt_format": "[{prompt}]",
                    "chosen_format": "{chosen}!",
                }
            },
            "[{x}]«a!<|endoftext|>»",
        ),
    ],
)
def test_pairs_without_chat_template_render_as_plain_text(prepare_dataset, row, dataset, expected_suffix):
    assert render_example(prepare_dataset([row], dataset=dataset, rl="dpo"))[0].endswith(expected_suffix)


def test_kto_labels_and_pairs_yield_same_examples(prepare_dataset):
    overrides = DPO | {"rl": "kto"}
    pairs = prepare_dataset([PAIR_LAYOUTS["messages"][0]], **overrides)
    assert [render_example(pairs, index) for index in (0, 1)] == [[rendered] for rendered in CHAT_PAIR]
    labeled_rows = [
        {"messages": [make_user_message("q"), make_assistant_message(text)], "label": text == "good"}
        for text in ("good", "bad")
    ]
    for data in (
        prepare_dataset(labeled_rows, **overrides),
        prepare_dataset("prompt,completion,label\nq,good,TRUE\nq,bad,0\n", "a.csv", **overrides),
    ):
        assert (get_tokens_and_masks(data), data.to_dataset()["label"]) == (get_tokens_and_masks(pairs), [True, False])
    flipped = prepare_dataset([row | {"label": not row["label"]} for row in labeled_rows], **overrides)
    assert flipped.compute_digests() != pairs.compute_digests()


def test_identical_and_empty_answers_are_reported(prepare_dataset):
    answers = [
        ("good", "bad"),
        ("same", "same"),
        ("good", " "),
        (None, "bad"),
        ([make_assistant_message("")], "bad"),
        ([make_assistant_message("a")], "a"),
    ]
    report = repr(
        prepare_dataset(
            [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers], **DPO
        )
    )
    assert "6 rows read, 1 kept" in report
    assert "2 dropped, identical answers (first at rows.jsonl:2)" in report
    assert "3 dropped, empty answer (first at rows.jsonl:3)" in report


def test_sequence_len_limits_each_branch(prepare_dataset):
    def make_row(prompt_length, chosen_length, rejected_length):
        return {
            "prompt_ids": [5] * prompt_length,
            "chosen_ids": [6] * chosen_length,
            "rejected_ids": [7] * rejected_length,
        }

    rows = [make_row(2, 8, 8), make_row(2, 3, 9), make_row(10, 1, 1)]
    assert prepare_dataset(rows, rl="dpo", sequence_len=10, excess_length_strategy="drop").train.sizes.tolist() == [18]
    truncated = prepare_dataset(rows, rl="dpo", sequence_len=10, excess_length_strategy="truncate")
    assert [[len(branch.ids) for branch in pair] for pair in truncated.train] == [[10, 10], [5, 10]]


def test_export_writes_chosen_before_rejected(prepare_dataset, tmp_path):
    export_jsonl(
        prepare_dataset([{"prompt_ids": [1], "chosen_ids": [9], "rejected_ids": [2]}], rl="orpo").train, "out.jsonl", []
    )
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [line["labels"] for line in lines] == [[-100, 9], [-100, 2]]


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (
            [{"messages": [make_user_message("q"), make_assistant_message("a")]}],
            {},
            'rows.jsonl:1: rl: dpo needs "chosen" and "rejected"',
        ),
        ([{"prompt": "q", "completion": "a", "label": True}], {}, "Labelled answers need rl: kto"),
        ([{"prompt": "q", "completion": "a", "label": 4}], {"rl": "kto"}, '"label" should be true or false'),
        ([PAIR_LAYOUTS["text"][0], {"prompt": "q", "chosen": "a"}], {}, 'rows.jsonl:2: no field "rejected"'),
        (
            [
                {
                    "chosen": [make_user_message("q"), make_assistant_message("a")],
                    "rejected": [make_user_message("other"), make_assistant_message("a")],
                }
            ],
            {},
            "no prompt",
        ),
        (
            [PAIR_LAYOUTS["text"][0] | {"messages": [make_user_message("q"), make_assistant_message("good")]}],
            {},
            "already ends with a reply",
        ),
        ([PAIR_LAYOUTS["text"][0]], {"train_on_inputs": True}, "trains only on completions, not on prompts"),
        ([PAIR_LAYOUTS["text"][0]], {"dataset": {"type": {"field_instruction": "prompt"}}}, "Use field_prompt"),
    ],
)
def test_invalid_preference_data_is_rejected(prepare_dataset, rows, overrides, message):
    with pytest.raises(packtrain.UserError, match=message):
        prepare_dataset(rows, **DPO | overrides)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_public_demo_dataset_formats_are_detected(prepare_dataset, corpus, name):
    path = corpus / f"preference/{name}_en_demo.json"
    data = prepare_dataset(
        None, str(path), rl=name, base_model="HuggingFaceTB/SmolLM2-135M-Instruct", sequence_len=8192
    )
    assert len(data.train) >= 0.97 * len(json.loads(path.read_text()))


def test_system_prompt_with_plain_text_is_rejected_unless_ignored(prepare_dataset):
    rows = [{"system": "S", "prompt": "Q", "chosen": "A", "rejected": "B"}]
    with pytest.raises(UserError, match=r"rows.jsonl:1: the rows have a system prompt"):
        prepare_dataset(rows, rl="dpo")
    assert render_example(prepare_dataset(rows, dataset={"ignored_fields": ["system"]}, rl="dpo"))[0].startswith("Q«A")
