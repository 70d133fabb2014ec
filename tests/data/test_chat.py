"""Tests the rendering and loss masks of chat rows."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import packtrain
from packtrain import UserError
from tests import tiny
from tests.data.decoding import get_tokens_and_masks, get_trained_texts, render_example
from tests.data.messages import make_assistant_message, make_user_message

END = "<|im_end|>"


TWO_TURNS = [
    make_user_message("q1"),
    make_assistant_message("a1"),
    make_user_message("q2"),
    make_assistant_message("a2"),
]


@pytest.fixture
def prepare_chat(prepare_dataset):
    def prepare_chat(row, dataset=(), **overrides):
        overrides = overrides if "chat_template_jinja" in overrides else {"chat_template": "chatml", **overrides}
        return prepare_dataset([row], dataset={"type": "chat_template", **dict(dataset)}, **overrides)

    return prepare_chat


def render_compact(data):
    """Return the branches of the first example on one line each, with | for END and the trained text in «»."""
    return [text.replace("<|im_start|>", "").replace(END, "|").replace("\n", " ") for text in render_example(data)]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ({}, "user q1| assistant «a1|» user q2| assistant «a2|» "),
        ({"train_on_eos": "none"}, "user q1| assistant «a1»| user q2| assistant «a2»| "),
        ({"train_on_eot": "last"}, "user q1| assistant «a1»| user q2| assistant «a2|» "),
        ({"train_on_eos": "all"}, "user q1«|» assistant «a1|» user q2«|» assistant «a2|» "),
        ({"roles_to_train": ["human"]}, "user «q1|» assistant a1| user «q2|» assistant a2| "),
        ({"roles_to_train": ["user", "gpt"]}, "user «q1|» assistant «a1|» user «q2|» assistant «a2|» "),
    ],
    ids=str,
)
def test_dataset_keys_select_loss_mask(prepare_chat, dataset, expected):
    assert render_compact(prepare_chat({"messages": TWO_TURNS}, dataset)) == [expected]


def test_train_on_inputs_trains_all_tokens(prepare_chat):
    assert render_compact(prepare_chat(TWO_TURNS, train_on_inputs=True)) == [
        "«user q1| assistant a1| user q2| assistant a2| »"
    ]


def test_message_weight_overrides_role_mask(prepare_chat):
    messages = [
        make_user_message("q1", weight=1),
        make_assistant_message("a1", weight=0),
        make_user_message("q2"),
        make_assistant_message("a2"),
        make_user_message("bye"),
    ]
    assert render_compact(prepare_chat(messages)) == ["user «q1|» assistant a1| user q2| assistant «a2|» user bye| "]


@pytest.mark.parametrize(
    ("row", "dataset"),
    [
        ([make_user_message("q"), make_assistant_message("a")], {}),
        ({"conversations": [{"from": "Human", "value": "q"}, {"from": "GPT", "value": "a"}]}, {}),
        (
            {
                "messages": [
                    make_user_message([{"type": "text", "text": "q"}]),
                    make_assistant_message("a", tool_calls=None),
                ],
                "tools": None,
            },
            {},
        ),
        ({"messages": '[{"role": "user", "content": "q"}, {"role": "Assistant", "content": "a"}]'}, {}),
        (
            {"log": [{"who": "client", "says": "q"}, {"who": "agent", "says": "a"}]},
            {
                "field_messages": "log",
                "message_property_mappings": {"role": "who", "content": "says"},
                "roles": {"user": ["client"], "assistant": ["agent"]},
            },
        ),
    ],
)
def test_chat_layouts_render_identically(prepare_chat, row, dataset):
    assert render_compact(prepare_chat(row, dataset)) == ["user q| assistant «a|» "]


def test_tool_call_layouts_tokenize_identically(prepare_chat):
    tool = {"name": "add", "parameters": {}}
    call = {"name": "add", "arguments": {"x": 1}}
    serialized_call = {"type": "function", "function": {"name": "add", "arguments": '{"x":1}'}}
    result = {"role": "tool", "content": '{"sum": 1}'}
    rows = [
        {
            "tools": [{"type": "function", "function": tool}],
            "messages": [make_user_message("q"), make_assistant_message(None, tool_calls=[serialized_call]), result],
        },
        {
            "tools": [tool],
            "messages": [
                make_user_message("q"),
                make_assistant_message([{"type": "tool_call", "value": call}]),
                result,
            ],
        },
        {
            "tools": '[{"name": "add", "parameters": {}}]',
            "conversations": [
                {"from": "human", "value": "q"},
                {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
                {"from": "observation", "value": {"sum": 1}},
            ],
        },
    ]
    first, *others = (prepare_chat(row) for row in rows)
    assert get_trained_texts(first) == [f'<tool_call>\n{{"name": "add", "arguments": {{"x": 1}}}}\n</tool_call>{END}']
    assert '"parameters"' in render_example(first)[0]
    assert all(get_tokens_and_masks(other) == get_tokens_and_masks(first) for other in others)


TEXT_STRATEGY = st.lists(
    st.sampled_from(["assistant", "user", "the", " ", "\n", "é", "🙂", "{{ x }}"]), min_size=1, max_size=5
).map("".join)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(TEXT_STRATEGY.filter(str.strip), TEXT_STRATEGY.filter(str.strip)), min_size=1, max_size=16))
def test_loss_mask_covers_responses_that_repeat_template_text(prepare_chat, turns):
    """The template trims the contents, and they consist of words that also occur in the template."""
    messages = [
        message
        for question, answer in turns
        for message in (make_user_message(question), make_assistant_message(answer))
    ]
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content | trim }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant:' if add_generation_prompt }}"
    )
    data = prepare_chat(messages, chat_template_jinja=template)
    (branch,) = data.train[0]
    assert (
        branch.ids.tolist()
        == data.tokenizer.hf_tokenizer.apply_chat_template(messages, chat_template=template)["input_ids"]
    )
    assert get_trained_texts(data) == [answer.strip() + END for _, answer in turns]


def test_chatml_without_special_tokens_trains_eos(prepare_chat, tmp_path):
    tiny.make_tokenizer(()).save_pretrained(tmp_path / "bare")
    data = prepare_chat(TWO_TURNS, base_model="bare")
    assert get_trained_texts(data) == [f"a1{END}<|endoftext|>", f"a2{END}<|endoftext|>"]
    assert data.stop_token_ids == [data.tokenizer.hf_tokenizer.eos_token_id]


def test_template_date_is_independent_of_system_clock(prepare_chat):
    template = "{{ strftime_now('%d %b %Y') }}{% for m in messages %} {{ m.content }}<|im_end|>{% endfor %}"
    assert render_example(prepare_chat(TWO_TURNS, chat_template_jinja=template))[0].startswith("01 Jan 2026")
    dated = prepare_chat(TWO_TURNS, chat_template_jinja=template, chat_template_date="2020-02-03")
    assert render_example(dated)[0].startswith("03 Feb 2020")


CALL = {"type": "function", "function": {"name": "add", "arguments": {}}}


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": TWO_TURNS, "tools": [{"name": "add"}]}, "llama3", "cannot render tools"),
        (
            [make_user_message("q"), make_assistant_message(None, tool_calls=[CALL])],
            "llama3",
            "cannot render tool calls",
        ),
        (
            [make_user_message("q"), make_assistant_message("a", reasoning_content="r")],
            "gemma",
            "cannot render reasoning",
        ),
        ([*TWO_TURNS, {"role": "system", "content": "s"}, *TWO_TURNS], "mistral", "cannot render message 5"),
        (
            [make_user_message("q"), {"role": "narrator", "content": "a"}],
            "chatml",
            'message 2: unknown role "narrator"',
        ),
        ([make_user_message("q"), {"role": "assistant", "text": "a"}], "chatml", 'message 2: no "content"'),
        ([make_user_message("q"), make_assistant_message("a", weight=0.5)], "chatml", "should be 0 or 1"),
        ([make_user_message([{"type": "image"}]), make_assistant_message("a")], "chatml", "a content part is image"),
    ],
)
def test_unrenderable_content_is_rejected(prepare_chat, row, template, message):
    with pytest.raises(UserError, match=f"^rows.jsonl:1: .*{message}"):
        prepare_chat(row, chat_template=template)


def test_template_cannot_escape_sandbox(prepare_chat, tmp_path):
    unsafe_template = (
        "{{ cycler.__init__.__globals__.os.mkdir('escaped') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(UserError, match="template"):
        prepare_chat(TWO_TURNS, chat_template_jinja=unsafe_template)
    assert not (tmp_path / "escaped").exists()


def test_config_role_names_are_normalized_or_rejected(prepare_chat):
    row = [{"role": "customer", "content": "q"}, {"role": "agent", "content": "a"}]
    assert render_compact(prepare_chat(row, {"roles": {"GPT": ["agent"], "User": ["customer"]}})) == [
        "user q| assistant «a|» "
    ]
    for dataset in ({"roles": {"agent": ["assistant"]}}, {"roles_to_train": ["assistant", "usr"]}):
        with pytest.raises(UserError, match=r"^roles"):
            prepare_chat(TWO_TURNS, dataset)


def test_property_mapping_overrides_default_key_and_unused_keys_are_logged(prepare_chat, capsys):
    row = [{"role": "user", "fixed": "q"}, {"role": "assistant", "fixed": "right", "content": "wrong", "mood": "calm"}]
    assert render_compact(prepare_chat(row, {"message_property_mappings": {"content": "fixed"}})) == [
        "user q| assistant «right|» "
    ]
    assert "does not read: mood" in capsys.readouterr().err


def test_train_on_inputs_masks_zero_weight_response(prepare_chat):
    messages = [
        make_user_message("q1"),
        make_assistant_message("a1", weight=0),
        make_user_message("q2"),
        make_assistant_message("a2"),
    ]
    assert render_compact(prepare_chat(messages, train_on_inputs=True)) == [
        "«user q1| assistant »a1|« user q2| assistant a2| »"
    ]


@pytest.mark.parametrize("key", ["args", "input", "parameters"])
def test_argument_key_aliases_and_empty_tool_result_are_rendered(prepare_chat, key):
    row = [
        make_user_message("q"),
        make_assistant_message("", tool_calls=[{"name": "f", key: {"x": 1}}]),
        {"role": "tool", "content": []},
    ]
    assert '"arguments": {"x": 1}} </tool_call>|» tool []|' in render_compact(prepare_chat(row))[0]


def test_unconfigured_mask_field_is_rejected(prepare_chat):
    messages = [
        make_user_message("q1"),
        make_assistant_message("a1", mask=False),
        make_user_message("q2"),
        make_assistant_message("a2", mask=True),
    ]
    with pytest.raises(UserError, match=r'rows.jsonl:1: message 2: "mask" may say whether it is trained'):
        prepare_chat(messages)
    assert get_trained_texts(prepare_chat(messages, {"message_field_training": "mask"})) == [f"a2{END}"]
    assert len(get_trained_texts(prepare_chat(messages, {"message_field_training": "weight"}))) == 2


@pytest.mark.parametrize(
    "name", ["chatlm", "llama-3", "ChatML", "tokenizer_defualt", "tokenizer_default_fallback_chatl"]
)
def test_misspelled_template_name_is_rejected(prepare_chat, name):
    with pytest.raises(UserError, match=r"unknown chat_template .* Did you mean"):
        prepare_chat(TWO_TURNS, chat_template=name)


@pytest.mark.parametrize("name", ["gemma3", "gemma3n", "llama4", "llava", "phi_35", "mistral_v2v3", "pixtral", "qwen3"])
def test_model_family_template_names_are_accepted(config, name):
    assert packtrain.check(config, chat_template=name).chat_template == name


def test_as_chat_mapping_matches_chat_tokens(prepare_chat, prepare_dataset):
    mapping = {"field_instruction": "ask", "field_input": "on", "field_output": "say", "as_chat": True}
    row = {"ask": "{q}", "on": "this", "say": "a", "system": "be brief"}
    mapped = prepare_dataset([row], "mapped.jsonl", {"type": mapping}, chat_template="chatml")
    assert get_tokens_and_masks(mapped) == get_tokens_and_masks(
        prepare_chat(
            [{"role": "system", "content": "be brief"}, make_user_message("{q}\n\nthis"), make_assistant_message("a")]
        )
    )
    assert get_tokens_and_masks(
        prepare_dataset(None, "mapped.jsonl", {"type": mapping}, chat_template="phi")
    ) != get_tokens_and_masks(mapped)


def test_saved_template_defaults_to_trained_thinking_mode(prepare_chat):
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
        "{% elif m.role == 'assistant' %}</think>{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{{ '<think>' if enable_thinking else '</think>' }}{% endif %}"
    )

    def render_prompt(reply):
        data = prepare_chat([make_user_message("q"), reply], chat_template_jinja=template)
        options = {"chat_template": data.chat_template, "add_generation_prompt": True, "tokenize": False}
        return data.tokenizer.hf_tokenizer.apply_chat_template([make_user_message("q")], **options)

    assert render_prompt(make_assistant_message("a", reasoning_content="hm")).endswith("assistant:<think>")
    assert render_prompt(make_assistant_message("a")).endswith("assistant:</think>")
