"""Tests the row layouts that axolotl, TRL, LLaMA-Factory, ms-swift and OpenAI document."""

import json

import pytest

from packtrain import UserError, check
from packtrain.data.formats.prompts import create_prompt_builder
from tests.data.decoding import get_tokens_and_masks, get_trained_texts, render_example
from tests.data.messages import make_assistant_message, make_user_message
from tests.data.test_vendor_templates import TEMPLATES, record_rendered_lengths

EOS = "<|endoftext|>"
END = "<|im_end|>"
TOOL = {"name": "tide", "description": "Time of high tide", "parameters": {"type": "object", "properties": {}}}
HULL_CALL, LEITH_CALL = ({"name": "tide", "arguments": {"port": port}} for port in ("Hull", "Leith"))
TOOL_RESULT = {"role": "tool", "content": "18:00"}
EXCHANGE = [make_user_message("q"), make_assistant_message("a")]
HISTORY = [["q0", "a0"]]


@pytest.fixture
def prepare_row(prepare_dataset):
    def prepare_row(row, dataset=(), template=None, **overrides):
        template_overrides = {"chat_template_jinja": TEMPLATES[template]} if template else {"chat_template": "chatml"}
        return prepare_dataset([row], dataset=dataset, **template_overrides, **overrides)

    return prepare_row


def render_compact(data):
    """Return the branches of the first example on one line each, with | for END and the trained text in «»."""
    return [
        text.replace("<|im_start|>", "").replace(END, "|").replace("\n", " ").strip() for text in render_example(data)
    ]


def make_content_parts(*texts_and_flags, key="train"):
    return [{"type": "text", "text": text, key: flag} for text, flag in texts_and_flags]


def make_train_detail(*ranges):
    return [{"begin_offset": begin, "end_offset": end, "train": flag} for begin, end, flag in ranges]


@pytest.mark.parametrize(
    ("reply", "dataset", "expected"),
    [
        (
            make_assistant_message(make_content_parts(("It is 11.", False), (" Sorry, it is 12.", True))),
            {},
            "It is 11.« Sorry, it is 12.|»",
        ),
        (make_assistant_message(make_content_parts(("x ", 0), ("the end", 1), key="weight")), {}, "x« the end|»"),
        (make_assistant_message(make_content_parts(("x", True), ("x", False), ("x", None))), {}, "«x»x«x|»"),
        (make_assistant_message(make_content_parts(("é", None), ("y", True)), weight=0), {}, "é«y|»"),
        (make_assistant_message(make_content_parts((END, False), ("y", True))), {}, "|«y|»"),
        (
            make_assistant_message(
                "0123456", train_detail=make_train_detail((0, 1, False), (2, 3, True), (6, 6, True))
            ),
            {},
            "01«23»45«6|»",
        ),
        (
            make_assistant_message("0123", ranges=make_train_detail((2, 3, True))),
            {"message_field_training_detail": "ranges", "roles_to_train": []},
            "01«23|»",
        ),
        (
            make_assistant_message(
                "12", reasoning_content=make_content_parts(("Eleven?", False), (" No, twelve.", True))
            ),
            {},
            "«<think> »Eleven?« No, twelve. </think>  12|»",
        ),
        (
            make_assistant_message(make_content_parts(("<think>\n\n</think>\n\n", False), ("12", True))),
            {},
            "<think>  </think>  «12|»",
        ),
    ],
)
def test_masked_parts_of_a_reply_are_not_trained(prepare_row, reply, dataset, expected):
    assert render_compact(prepare_row([make_user_message("q"), reply], dataset)) == [f"user q| assistant {expected}"]


def test_part_flags_apply_to_other_roles_and_to_train_on_inputs(prepare_row):
    messages = [
        make_user_message(make_content_parts(("x", None), ("y", True))),
        make_assistant_message(make_content_parts(("1", False), ("2", True))),
    ]
    assert render_compact(prepare_row(messages)) == ["user x«y|» assistant 1«2|»"]
    messages[0] = make_user_message("q")
    assert render_compact(prepare_row(messages, train_on_inputs=True)) == ["«user q| assistant »1«2| »"]


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
def test_masked_text_that_also_occurs_in_the_template_is_located(prepare_row, template):
    parts = make_content_parts(("final", False), ("!", True))
    messages = [make_user_message("final"), make_assistant_message(parts, reasoning_content="final")] * 2
    data = prepare_row(messages, template=template)
    unmasked = prepare_row(
        [make_user_message("final"), make_assistant_message("final!", reasoning_content="final")] * 2, template=template
    )
    assert [ids for ids, _ in get_tokens_and_masks(data)[0]] == [ids for ids, _ in get_tokens_and_masks(unmasked)[0]]
    assert get_trained_texts(data) == [
        piece for text in get_trained_texts(unmasked) for piece in text.replace("final!", "\0!").split("\0")
    ]


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_scale": 0.0}, {"train": False}, {"weight": 0}])
def test_message_flag_excludes_message_from_loss(prepare_row, flag):
    messages = [
        make_user_message("q0", loss=True),
        make_assistant_message("a0", **flag),
        make_user_message("q"),
        make_assistant_message("a", loss=None),
    ]
    assert get_trained_texts(prepare_row(messages)) == [f"a{END}"]


def make_call_message(role, call, prefix=""):
    return {"role": role, "content": prefix + json.dumps(call)}


@pytest.mark.parametrize(
    ("messages", "dataset", "expected_reply"),
    [
        ([make_call_message("tool_call", HULL_CALL)], {}, make_assistant_message("", tool_calls=[HULL_CALL])),
        (
            [make_call_message("tool_call", HULL_CALL)],
            {"roles": {"assistant": ["tool_call"], "tool": ["tool_response"]}},
            make_assistant_message("", tool_calls=[HULL_CALL]),
        ),
        (
            [
                make_assistant_message("Checking."),
                make_call_message("tool_call", HULL_CALL),
                make_call_message("tool_call", LEITH_CALL),
            ],
            {},
            make_assistant_message("Checking.", tool_calls=[HULL_CALL, LEITH_CALL]),
        ),
        (
            [make_assistant_message("Checking.", loss=False), make_call_message("tool_call", HULL_CALL)],
            {},
            make_assistant_message(make_content_parts(("Checking.", False)), tool_calls=[HULL_CALL]),
        ),
        (
            [make_call_message("function_call", [HULL_CALL, LEITH_CALL], "<think>\nI need the table.\n</think>\n\n")],
            {},
            make_assistant_message("", reasoning_content="I need the table.", tool_calls=[HULL_CALL, LEITH_CALL]),
        ),
        (
            [{"role": "function_call", "content": f"<tool_call>\n{json.dumps(HULL_CALL)}\n</tool_call>\n" * 2}],
            {},
            make_assistant_message("", tool_calls=[HULL_CALL, HULL_CALL]),
        ),
        (
            [make_assistant_message(None, function_call=HULL_CALL)],
            {},
            make_assistant_message("", tool_calls=[HULL_CALL]),
        ),
    ],
)
def test_tool_call_layouts_equal_the_openai_layout(prepare_row, messages, dataset, expected_reply):
    final_messages = [{"role": "tool_response", "content": "18:00"}, make_assistant_message("At six.")]
    actual = prepare_row(
        {"messages": [make_user_message("q"), *messages, *final_messages], "functions": json.dumps([TOOL])}, dataset
    )
    expected = prepare_row(
        {
            "messages": [make_user_message("q"), expected_reply, TOOL_RESULT, make_assistant_message("At six.")],
            "tools": [TOOL],
        }
    )
    assert render_example(actual) == render_example(expected)
    assert f"<tool_call>\n{json.dumps(HULL_CALL)}\n</tool_call>" in get_trained_texts(actual)[0]


@pytest.mark.parametrize(
    ("row", "dataset"),
    [
        ({"system": "s", "conversation": [{"human": "q0", "assistant": "a0"}, {"assistant": "a", "human": "q"}]}, {}),
        ({"conversation": [{"system": "s", "input": "q0", "output": "a0"}, {"input": "q", "output": "a"}]}, {}),
        ({"messages": [{"my_system": "s", "question": "q0", "answer": "a0"}, {"my_input": "q", "reply": "a"}]}, {}),
        ({"system_prompt": "s", "history": HISTORY, "messages": EXCHANGE}, {}),
        ({"messages": [{"role": "system", "content": "s"}, *EXCHANGE], "history": json.dumps(HISTORY)}, {}),
        (
            {"system": "s", "query": "q", "response": "a", "history": HISTORY},
            {"type": {"field_instruction": "query", "field_output": "response", "as_chat": True}},
        ),
        (
            {
                "System_Prompt": "s",
                "instruction": "q",
                "output": "a",
                "chat_history": [make_user_message("q0"), make_assistant_message("a0")],
            },
            {"type": {"as_chat": True}},
        ),
    ],
)
def test_system_prompt_and_history_fields_become_messages(prepare_row, row, dataset):
    assert render_compact(prepare_row(row, dataset)) == ["system s| user q0| assistant «a0|» user q| assistant «a|»"]


def test_exchange_with_two_prompt_keys_is_an_error(prepare_row):
    with pytest.raises(UserError, match='no "role" among instruction, input, output'):
        prepare_row({"messages": [{"instruction": "q", "input": "c", "output": "a"}]})


def test_loss_weight_selects_the_trained_messages(prepare_row):
    messages = [make_user_message("q0"), make_assistant_message("a0"), *EXCHANGE]
    row = {
        "messages": [
            message | {"loss_weight": weight} for message, weight in zip(messages, (0, 0, 0, 1.0), strict=True)
        ]
    }
    assert render_compact(prepare_row(row)) == ["user q0| assistant a0| user q| assistant «a|»"]
    with pytest.raises(UserError, match=r"loss_weight is 0\.5"):
        prepare_row({"messages": [make_user_message("q"), make_assistant_message("a", loss_weight=0.5)]})


def test_history_in_a_text_mapping_repeats_the_format(prepare_row):
    row = {"system_prompt": "s ", "instruction": "q", "output": "a", "history": HISTORY}
    assert render_example(prepare_row(row, {"type": {"format": "[{instruction}]"}})) == [f"s [q0]«a0{EOS}»[q]«a{EOS}»"]


def test_history_before_a_separate_answer_is_not_trained(prepare_row):
    row = {"prompt": [make_user_message("q")], "completion": [make_assistant_message("a")], "history": HISTORY}
    assert render_compact(prepare_row(row)) == ["user q0| assistant a0| user q| assistant «a|»"]


def test_tools_in_the_system_message_and_a_refusal_are_read(prepare_row):
    system = {"role": "system", "content": "s"}
    actual = prepare_row(
        [system | {"tools": json.dumps([TOOL])}, make_user_message("q"), make_assistant_message(None, refusal="a")]
    )
    assert get_tokens_and_masks(actual) == get_tokens_and_masks(
        prepare_row({"messages": [system, *EXCHANGE], "tools": [TOOL]})
    )


@pytest.mark.parametrize("dataset", [{}, {"type": "chat_template"}, {"type": "completion"}])
def test_rows_of_one_assistant_message_are_raw_text(prepare_dataset, dataset):
    rows = [{"messages": [make_assistant_message(text)]} for text in ("High tide", "Low tide")]
    assert get_tokens_and_masks(prepare_dataset(rows, dataset=dataset)) == get_tokens_and_masks(
        prepare_dataset([{"text": "High tide"}, {"text": "Low tide"}])
    )


def test_row_of_one_assistant_message_among_chats_is_dropped(prepare_dataset):
    assert "1 dropped, no reply to train" in repr(
        prepare_dataset([[make_assistant_message("Hello")], EXCHANGE], chat_template="chatml")
    )


CRITIQUE_ROW = {"instruction": "q", "answer": "x", "scores": {"tone": 1}, "critiques": "c", "revision": "a"}
CRITIQUE = 'Scores: {"tone": 1}\nCritique: c'
INSTRUCTION_ROWS = {
    "oasst": ({"INSTRUCTION": "q", "RESPONSE": "a"}, "alpaca", "", "a"),
    "jeopardy": ({"question": "q", "category": "c", "answer": "a"}, "alpaca", "c", "what is a"),
    "summarizetldr": ({"article": "q", "summary": "a"}, "alpaca", "", "a"),
    "explainchoice": ({"question": "q", "choices": ["x", "y"], "explanation": "a"}, "alpaca", "- x\n- y", "a"),
    "concisechoice": ({"question": "q", "choices": [1], "solution": "a", "explanation": "e"}, "alpaca", "- 1", "a"),
    "reflection": (
        {"instruction": "q", "output": "x", "reflection": "r", "corrected": "a"},
        "alpaca",
        "",
        "x\n\n### Reflection:\nr\n\n### Correction:\na",
    ),
    "alpaca_chat.load_qa": ({"question": "q", "answer": "a"}, "alpaca:chat", "", "a"),
    "alpaca_chat.load_concise": ({"instruction": "q", "input": "c", "response": "a"}, "alpaca:chat", "c", "a"),
    "alpaca_chat.load_camel_ai": ({"message_1": "q", "message_2": "a"}, "alpaca:chat", "", "a"),
    "alpaca_w_system.load_open_orca": ({"question": "q", "response": "a"}, "alpaca", "", "a"),
    "context_qa": ({"article": "c", "question": "q", "answer": "a"}, "alpaca:chat", "c", "a"),
    "context_qa.load_v2": ({"context": "c", "question": "q", "answer": "a"}, "alpaca:chat", "c", "a"),
    "context_qa.load_404": (
        {"article": "c", "unanswerable_question": "q"},
        "alpaca:chat",
        "c",
        "The text does not answer this question.",
    ),
    "creative_acr.load_answer": (CRITIQUE_ROW, "alpaca", "", "a"),
    "creative_acr.load_critique": (CRITIQUE_ROW, "alpaca", "Answer: x", CRITIQUE),
    "creative_acr.load_revise": (CRITIQUE_ROW, "alpaca", f"Answer: x\n{CRITIQUE}", "a"),
}


@pytest.mark.parametrize("name", INSTRUCTION_ROWS)
def test_axolotl_instruction_type_equals_an_alpaca_row(prepare_row, name):
    row, style, context, output = INSTRUCTION_ROWS[name]
    expected = prepare_row({"system": "s", "instruction": "q", "input": context, "output": output}, {"type": style})
    assert render_example(prepare_row(row | {"system_prompt": "s"}, {"type": name})) == render_example(expected)


@pytest.mark.parametrize("name", ["summarizetldr", "alpaca_chat.load_qa"])
def test_configured_instruction_type_selects_its_training_prompt(prepare_row, tiny_llama, name):
    """A model without run.json is prompted by the `type` in its config, and not by a stored format name."""
    data = prepare_row(INSTRUCTION_ROWS[name][0], {"type": name})
    config = check({"base_model": tiny_llama, "datasets": [{"path": "rows.jsonl", "type": name}]})
    prompt_builder = create_prompt_builder(config, config.datasets[0], data.tokenizer, name)
    (branch,) = data.train[0]
    assert prompt_builder.encode_prompt([make_user_message("q")]) == branch.ids[: branch.loss_mask.argmax()].tolist()


def test_metharme_and_pygmalion_types_render_expected_text(prepare_row):
    assert render_example(prepare_row({"prompt": "q", "generation": "a"}, {"type": "metharme"})) == [f"q«a{EOS}»"]
    row = {"conversations": [{"role": "human", "value": "q"}, {"role": "bot", "value": "a"}]}
    assert render_compact(prepare_row(row, {"type": "pygmalion"})) == ["user q| assistant «a|»"]


def test_developer_message_is_the_system_message_of_a_template_without_that_role(prepare_row):
    actual, expected = (
        prepare_row([{"role": role, "content": "s"}, *EXCHANGE], template="qwen3") for role in ("developer", "system")
    )
    assert get_tokens_and_masks(actual) == get_tokens_and_masks(expected)


def test_each_row_is_rendered_with_its_template_arguments(prepare_dataset):
    messages = [make_user_message("q"), make_assistant_message("a", thinking="r")]
    rows = [
        {"messages": messages, "reasoning_effort": "high"},
        {"messages": messages, "chat_template_kwargs": {"reasoning_effort": "low", "model_identity": None}},
        {"messages": messages, "chat_template_kwargs": '{"reasoning_effort": "high"}'},
        {"messages": messages, "reasoning_effort": None},
    ]
    template = TEMPLATES["gptoss"].replace('strftime_now("%Y-%m-%d")', '"today"')
    data = prepare_dataset(rows, chat_template_jinja=template, chat_template_kwargs={"reasoning_effort": "minimal"})
    tokenizer = data.tokenizer.hf_tokenizer
    for (branch,), effort in zip(data.train, ("high", "low", "high", "minimal"), strict=True):
        expected = tokenizer.apply_chat_template(messages, chat_template=template, reasoning_effort=effort)
        assert branch.ids.tolist() == expected["input_ids"]


@pytest.mark.parametrize(
    ("row", "dataset", "overrides"),
    [
        ({"messages": EXCHANGE}, {}, {}),
        ({"instruction": "q", "output": "a"}, {"type": {"as_chat": True}}, {}),
        ({"prompt": [make_user_message("q")], "completion": [make_assistant_message("a")]}, {}, {}),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {}, {"rl": "dpo"}),
    ],
)
def test_template_arguments_and_tools_reach_every_chat_format(prepare_row, row, dataset, overrides):
    data = prepare_row(row | {"enable_thinking": "False", "tools": [TOOL]}, dataset, "qwen3", **overrides)
    assert get_trained_texts(data)[0] == f"a{END}"
    assert "Time of high tide" in render_example(data)[0]
    options = {"chat_template": data.chat_template, "add_generation_prompt": True, "tokenize": False}
    assert data.tokenizer.hf_tokenizer.apply_chat_template([make_user_message("q")], **options).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"completion_mask": [0, 0, 0, 1, 1]}, [8, 9]),
        ({"assistant_masks": [0, 1, 1, 0, 1], "completion_mask": [0, 0, 1, 1, 1]}, [7, 9]),
        ({"loss_mask": [False, True, True, True, False], "labels": [-100, -100, 7, 8, 9]}, [7, 8]),
        (
            {"completion_mask": [0, 0, 1, 1, 1], "attention_mask": [1, 1, 1, 1, 0], "position_ids": [0, 1, 2, 3, 0]},
            [7, 8],
        ),
    ],
)
def test_pretokenized_mask_fields_select_trained_tokens(prepare_row, masks, expected):
    (branch,) = prepare_row({"input_ids": [5, 6, 7, 8, 9], "system": "already tokenised", **masks}).train[0]
    assert branch.ids[branch.loss_mask].tolist() == expected


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                make_user_message("q0"),
                make_assistant_message("a0"),
                make_user_message("q"),
                make_assistant_message("good"),
            ],
            "rejected_response": "bad",
        },
        {
            "messages": [make_user_message("q"), make_assistant_message("good")],
            "rejected_response": [make_assistant_message("bad")],
            "history": HISTORY,
        },
        {
            "messages": [
                make_user_message("q0"),
                make_assistant_message("a0"),
                make_user_message("q"),
                make_assistant_message("good"),
            ],
            "rejected_messages": [
                make_user_message("q0"),
                make_assistant_message("a0"),
                make_user_message("q"),
                make_assistant_message("bad"),
            ],
        },
        {"query": "q", "response": "good", "rejected_response": "bad", "history": HISTORY},
        {"instruction": "q", "input": "", "chosen": "good", "rejected": "bad", "history": HISTORY},
        {
            "prompt": [make_user_message("q0"), make_assistant_message("a0"), make_user_message("q")],
            "answers": [{"answer": "bad", "rank": 3}, {"answer": "good", "rank": 1}, {"answer": "fair", "rank": 2}],
        },
    ],
)
def test_preference_layouts_render_identically(prepare_row, row):
    expected = [f"user q0| assistant a0| user q| assistant «{answer}|»" for answer in ("good", "bad")]
    assert render_compact(prepare_row(row, rl="dpo")) == expected
    with pytest.raises(UserError, match="preference data"):
        prepare_row(row)


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [make_user_message("q")], "completion": [make_assistant_message("a")], "label": True},
        {"completion": EXCHANGE, "label": True},
        {"instruction": "q", "output": "a", "kto_tag": True},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "kto_tag": True},
    ],
)
def test_kto_layouts_render_identically(prepare_row, row):
    assert render_compact(prepare_row(row, rl="kto")) == ["user q| assistant «a|»"]


ALPACA_ROW = {"instruction": "q", "output": "a"}
TEXT_PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}


@pytest.mark.parametrize(
    ("row", "dataset", "overrides", "name", "value"),
    [
        ({"text": "Hello"}, {}, {}, "system", "Be brief."),
        ({"text": "Hello"}, {}, {}, "completion_mask", [0, 1]),
        ({"prompt": "q", "completion": "a"}, {}, {}, "history", HISTORY),
        ({"segments": [{"label": True, "text": "Hello"}]}, {}, {}, "system_prompt", "Be brief."),
        (ALPACA_ROW, {}, {}, "tools", [TOOL]),
        (ALPACA_ROW, {}, {}, "chat_template_kwargs", {"enable_thinking": False}),
        (ALPACA_ROW, {"type": {}}, {}, "reasoning_effort", "high"),
        (ALPACA_ROW, {"type": {"as_chat": True}}, {}, "history", "Smoker since 1990"),
        (ALPACA_ROW, {"type": {"as_chat": True}}, {}, "weight", 0),
        ({"messages": EXCHANGE}, {}, {}, "loss_mask", [0, 1]),
        ({"messages": EXCHANGE}, {}, {}, "images", ["cat.png"]),
        ({"messages": EXCHANGE}, {}, {}, "documents", [{"text": "Tides"}]),
        ({"messages": EXCHANGE}, {}, {}, "reasoning_effort", "high"),
        (TEXT_PAIR, {"type": "prompt_completion"}, {"rl": "dpo"}, "history", HISTORY),
        (TEXT_PAIR, {"type": {"prompt_format": "[{prompt}]"}}, {"rl": "dpo"}, "system", "Be brief."),
    ],
)
def test_unread_field_is_an_error_unless_ignored(prepare_dataset, row, dataset, overrides, name, value):
    overrides = {"chat_template": "chatml", **overrides}
    rows = [row | {name: None}, row | {name: value}]
    with pytest.raises(UserError, match=rf'^rows.jsonl:2: .*"{name}".*ignored_fields: \[{name}'):
        prepare_dataset(rows, dataset=dataset, **overrides)
    without_field, ignored = get_tokens_and_masks(
        prepare_dataset(rows, dataset=dataset | {"ignored_fields": [name]}, **overrides)
    )
    assert ignored == without_field


def test_metadata_and_columns_contained_in_text_are_accepted(prepare_dataset):
    row = {"text": "Be brief. q0 a0", "system": "Be brief.", "history": HISTORY, "weight": 70, "image": "cat.png"}
    assert len(prepare_dataset([row]).train) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([make_user_message("q"), make_assistant_message("a", loss_scale=2)], "loss_scale is 2"),
        (
            [make_user_message("q"), make_assistant_message(make_content_parts(("a", 0), key="mask"))],
            '"mask" may say whether',
        ),
        (
            [make_user_message("q"), make_assistant_message("abc", train_detail=make_train_detail((0, 9, True)))],
            "outside the content's 3",
        ),
        ([*EXCHANGE, make_call_message("tool_call", HULL_CALL) | {"loss": False}], "a tool call cannot be masked"),
        ({"input_ids": [5, 6], "completion_mask": [0, 0.5]}, "a list of integers"),
        ({"input_ids": [5, 6], "completion_mask": [1]}, "has 1 entries"),
        ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, "packs several sequences"),
        ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, "packs several sequences"),
        ([make_user_message("q", images=["cat.png"]), make_assistant_message("a")], "only text can be trained"),
        (
            [make_user_message("q"), make_assistant_message("r", channel="analysis"), make_assistant_message("a")],
            '"channel" is analysis',
        ),
    ],
)
def test_unsupported_masks_and_keys_are_rejected(prepare_row, row, message):
    with pytest.raises(UserError, match=f"^rows.jsonl:1: .*{message}"):
        prepare_row(row)


@pytest.mark.parametrize(
    ("make_row", "dataset", "overrides"),
    [
        (lambda question: {"instruction": question, "output": "a"}, {}, {}),
        (lambda question: {"instruction": "", "input": question, "output": "a"}, {"type": {}}, {}),
        (
            lambda question: {"instruction": question, "output": "a"},
            {"type": {"as_chat": True, "format": "Q: {instruction}"}},
            {},
        ),
        (lambda question: {"prompt": question, "completion": "a"}, {}, {}),
        (
            lambda question: {"system": "s", "messages": [make_user_message(question), make_assistant_message("a")]},
            {},
            {},
        ),
        (lambda question: [make_user_message(question), make_assistant_message("a")], {}, {"train_on_inputs": True}),
        (lambda question: TEXT_PAIR | {"prompt": question}, {}, {"rl": "dpo"}),
        (lambda question: TEXT_PAIR | {"prompt": question}, {"type": "prompt_completion"}, {"rl": "dpo"}),
    ],
)
def test_row_with_an_empty_question_is_dropped_and_counted(prepare_dataset, make_row, dataset, overrides):
    data = prepare_dataset(
        list(map(make_row, ["q", "", " \n", None])), dataset=dataset, chat_template="chatml", **overrides
    )
    assert len(data.train) == 1
    assert "3 dropped, empty question (first at rows.jsonl:2)" in repr(data)


def test_overlong_reasoning_chat_is_dropped_in_linear_time(prepare_dataset, monkeypatch):
    rendered_lengths = record_rendered_lengths(monkeypatch)
    rows = [EXCHANGE, [make_user_message("q"), make_assistant_message("a", reasoning_content="r")] * 1000]
    data = prepare_dataset(rows, chat_template_jinja=TEMPLATES["qwen3"], excess_length_strategy="drop")
    assert "1 dropped, longer than sequence_len 4096 (first at rows.jsonl:2)" in repr(data)
    assert sum(rendered_lengths) < 20 * len(rows[1])


def test_reply_to_an_empty_question_within_a_chat_is_not_trained(prepare_row):
    data = prepare_row(
        [
            make_user_message(""),
            make_assistant_message("a0"),
            make_user_message("q"),
            make_user_message(""),
            make_assistant_message("a"),
        ]
    )
    assert get_trained_texts(data) == [f"a{END}"]
    assert "1 replies are empty or follow no question" in repr(data)
