"""Compares the rendering of every vendor chat template that trl ships with transformers' `apply_chat_template`."""

import copy
import re
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from packtrain import UserError, check
from packtrain.config.schema.data import DataConfig
from packtrain.data.cache.store import compute_example_size
from packtrain.data.chat.template import ChatTemplate
from packtrain.data.formats.chat import ChatFormat
from packtrain.data.readers.rows import BadRowError
from packtrain.data.tokenization.encoder import ExampleEncoder
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.data.tokenization.truncation import truncate_branches
from tests import tiny

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {
    path.stem: path.read_text() for path in sorted(TEMPLATE_DIRECTORY.glob("*.jinja")) if "_training" not in path.name
}
CONTROL_TOKEN_PATTERN = re.compile(r"<[^<>\s'\"{}\\]{1,40}>|\[/?[A-Z_]{3,}\]")

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather", "parameters": PARAMETERS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "forecast", "arguments": {"city": "Zürich"}}}


def make_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


CHATS = {
    "multi-turn": {
        "messages": make_messages("Say hello", "hello", "Again, please", "hello again", "Once more", "Hello, café")
    },
    "system": {
        "messages": [{"role": "system", "content": "Be brief"}, *make_messages("One", "First", "Two", "Second")]
    },
    "long": {"messages": make_messages(*(f"Line {index}." for index in range(36)))},
    "tools": {
        "tools": TOOLS,
        "messages": [
            *make_messages("Is it dry?"),
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call00001", "name": "forecast", "content": "rain"},
            {"role": "assistant", "content": "It is wet"},
            *make_messages("Thanks", "Any time"),
        ],
    },
    "reasoning": {
        "messages": [
            message | ({"reasoning_content": f"Pondering {index}"} if index % 2 else {})
            for index, message in enumerate(make_messages("Add 2 and 2", "Four", "Double it", "Eight"))
        ]
    },
}


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def base_tokenizer(request):
    if request.param == "byte-level":
        return tiny.make_tokenizer(())
    return AutoTokenizer.from_pretrained(request.getfixturevalue("corpus") / "tokenizers/phi-3")


def copy_with_control_tokens(base, template):
    """Return a copy of the tokenizer `base` with `template` and its control tokens, like the vendor's tokenizer."""
    tokenizer = copy.deepcopy(base)
    tokenizer.add_tokens(sorted(set(CONTROL_TOKEN_PATTERN.findall(template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def tokenize_chat(tokenizer, chat, **overrides):
    """Return the annotated branches of `chat`, its tokenized branches, and the format's metadata."""
    config = check({"base_model": "unused", "datasets": [{"path": "unused"}], "sequence_len": 100_000, **overrides})
    row_format = ChatFormat(config, config.datasets[0], tokenizer)
    model_tokenizer = ModelTokenizer(DataConfig(base_model="unused", datasets=[{"path": "unused"}]))
    model_tokenizer.hf_tokenizer = tokenizer
    encoder = ExampleEncoder(model_tokenizer)
    parsed_example = row_format.parse_row(chat)
    encode_texts = encoder.create_encoding_task(encoder.extract_texts(parsed_example), return_offsets=True)
    return parsed_example, encoder.build_sequences(parsed_example, iter(encode_texts())), row_format.get_metadata()


def render_reference(tokenizer, chat, message_count, **options):
    text = tokenizer.apply_chat_template(
        chat["messages"][:message_count], tools=chat.get("tools"), tokenize=False, **options
    )
    return mask_dates(text)


def mask_dates(text):
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d [A-Z][a-z]+ \d{4}", "DATE", text)


def classify_rendering(tokenizer, chat):
    """Check the spans and tokens of `chat`, and return how its rendering compares with `apply_chat_template`.

    The result is "same", "realigned" if only the prompts match, "restyled" if a prompt differs too, or "refused: "
    followed by the error.
    """
    try:
        parsed_example, branches, metadata = tokenize_chat(tokenizer, chat)
    except (UserError, BadRowError) as error:
        return "refused: " + re.sub(r"^.*?template (failed: )?|\. .*|\.$", "", str(error))

    response_spans = [(branch.text, span) for branch in parsed_example for span in branch.spans]
    assistant_indices = [index for index, message in enumerate(chat["messages"]) if message["role"] == "assistant"]
    assert len(response_spans) == len(assistant_indices)
    status = "same"
    for index, (text, (start, end)) in zip(assistant_indices, response_spans, strict=True):
        message = chat["messages"][index]
        response = text[start:end]
        has_reasoning = "reasoning_content" in message
        modes = [{}, {"enable_thinking": has_reasoning, "thinking": has_reasoning}]
        expected_parts = [
            message.get("content"),
            message.get("reasoning_content"),
            "tool_calls" in message and "Zürich",
        ]
        assert all(part in response for part in expected_parts if part)
        assert not any(
            other_message["content"] in response
            for other_message in chat["messages"]
            if other_message["role"] == "user"
        )
        assert "None" not in text
        try:
            prompts = [render_reference(tokenizer, chat, index, add_generation_prompt=True, **mode) for mode in modes]
            completed_texts = [render_reference(tokenizer, chat, index + 1, **mode) for mode in modes]
        except Exception:
            prompts = completed_texts = []
        if mask_dates(text[:start]) not in prompts:
            status = "restyled"
        elif not any(
            completed_text.startswith(mask_dates(text[:end])) or mask_dates(text[:end]).startswith(completed_text)
            for completed_text in completed_texts
        ):
            status = "realigned" if status == "same" else status

    for annotated, (ids, loss_mask, _) in zip(parsed_example, branches, strict=True):
        assert ids.tolist() == tokenizer(annotated.text, add_special_tokens=False)["input_ids"]
        end_indices = [
            index for index in range(len(ids)) if loss_mask[index] and loss_mask[index + 1 : index + 2] != b"\1"
        ]
        assert len(end_indices) == len(annotated.spans)
        assert {ids[index] for index in end_indices} <= set(metadata["stop_tokens"])
        decoded = tokenizer.decode([token for token, flag in zip(ids, loss_mask, strict=True) if flag])
        # SentencePiece puts a space after a control token, and writes its own space sign as a space.
        assert re.sub(r"[\s▁]", "", decoded) == re.sub(
            r"[\s▁]", "", "".join(annotated.text[span_start:span_end] for span_start, span_end in annotated.spans)
        )
    return status


def match_template_names(*patterns):
    return {name for name in TEMPLATES if any(fnmatch(name, pattern) for pattern in patterns)}


MULTIMODAL_ONLY_TEMPLATES = {"idefics2", "idefics3", "llava_next", "smolvlm"}
# These templates end the prompt with a thinking block that a finished reply lacks, so no text can match both.
PROMPT_MISMATCH_TEMPLATES = match_template_names(
    "deepseek_r1_distill", "deepseekv3", "gemma4_v[6-9]", "gemma4_v10", "lfm2_2_5_v[35]", "olmo3_think*"
)
# These templates have no field for reasoning, and expect it in tags in the content.
INLINE_REASONING_TEMPLATES = match_template_names(
    "deepseek_r1*", "deepseekv3", "deepseekv3_v[256]", "lfm2_v3", "olmo3_think*", "smollm3*"
)
EXPECTED_DEVIATIONS = {
    "multi-turn": {"realigned": PROMPT_MISMATCH_TEMPLATES},
    "long": {"realigned": PROMPT_MISMATCH_TEMPLATES},
    "system": {
        "realigned": PROMPT_MISMATCH_TEMPLATES | {"mistral_7b_v0_3", "mistral_nemo"},
        'refused: cannot render message 1, with role "system"': {"gemma", "mistral_v3"},
    },
    "tools": {
        "realigned": PROMPT_MISMATCH_TEMPLATES & match_template_names("gemma4*", "lfm2*"),
        # apply_chat_template fails on a call with no content.
        "restyled": {"qwen3_v2"},
    },
    "reasoning": {"realigned": {"lfm2_2_5_v4", "lfm2_2_5_vl_v2"}, "restyled": INLINE_REASONING_TEMPLATES},
}


def can_render(tokenizer, chat, *substrings):
    """Return whether the rendering of `chat` by `apply_chat_template` contains all `substrings`."""
    try:
        text = render_reference(tokenizer, chat, len(chat["messages"]), enable_thinking=True)
    except Exception:
        return False
    return all(substring in text for substring in substrings)


@pytest.mark.parametrize("name", TEMPLATES)
def test_responses_follow_inference_prompt(base_tokenizer, name):
    tokenizer = copy_with_control_tokens(base_tokenizer, TEMPLATES[name])
    for scenario, chat in CHATS.items():
        expected = next((status for status, names in EXPECTED_DEVIATIONS[scenario].items() if name in names), "same")
        if name in MULTIMODAL_ONLY_TEMPLATES:
            expected = "refused: cannot render a plain text chat"
        elif expected == "same" and scenario == "tools" and not can_render(tokenizer, chat, "The weather", "Zürich"):
            expected = "refused: cannot render tool"
        elif expected == "same" and scenario == "reasoning" and not can_render(tokenizer, chat, "Pondering 3"):
            expected = "refused: cannot render reasoning"
        assert classify_rendering(tokenizer, chat).startswith(expected), scenario


@pytest.mark.parametrize(
    ("name", "scenario", "expected"),
    [
        ("llama3_1", "multi-turn", [["hello<|eot_id|>", "hello again<|eot_id|>", "Hello, café<|eot_id|>"]]),
        ("qwen2_5", "system", [["First<|im_end|>", "Second<|im_end|>"]]),
        ("gemma3", "system", [["First<end_of_turn>", "Second<end_of_turn>"]]),
        ("phi3", "system", [["First<|end|>", "Second<|end|>"]]),
        ("mistral_7b_v0_3", "system", [[" First<|endoftext|>"], [" Second<|endoftext|>"]]),
        ("glm5_2", "system", [["</think>First<|user|>", "</think>Second<|user|>"]]),
        (
            "qwen3",
            "reasoning",
            [
                ["<think>\nPondering 1\n</think>\n\nFour<|im_end|>"],
                ["<think>\nPondering 3\n</think>\n\nEight<|im_end|>"],
            ],
        ),
        (
            "deepseek_r1_distill",
            "reasoning",
            [
                [f"Pondering {index}\n</think>\n\n{answer}<\uff5cend▁of▁sentence\uff5c>"]
                for index, answer in ((1, "Four"), (3, "Eight"))
            ],
        ),
        (
            "gptoss",
            "tools",
            [
                [
                    ' to=functions.forecast<|channel|>commentary json<|message|>{"city": "Zürich"}<|call|>',
                    "<|channel|>final<|message|>It is wet<|return|>",
                ],
                ["<|channel|>final<|message|>Any time<|return|>"],
            ],
        ),
    ],
)
def test_trained_text_matches_expected_for_model_family(name, scenario, expected):
    parsed_example, _, _ = tokenize_chat(
        copy_with_control_tokens(tiny.make_tokenizer(()), TEMPLATES[name]), CHATS[scenario]
    )
    assert [[text[start:end] for start, end in spans] for text, spans, *_ in parsed_example] == expected


@pytest.mark.parametrize(
    ("builtin_name", "vendor_name"),
    [("llama3", "llama3"), ("gemma", "gemma3"), ("phi", "phi3"), ("mistral", "mistral")],
)
@pytest.mark.parametrize("scenario", ["multi-turn", "system"])
def test_builtin_template_matches_vendor_template(builtin_name, vendor_name, scenario):
    tokenizer = copy_with_control_tokens(tiny.make_tokenizer(()), TEMPLATES[vendor_name])
    assert tokenize_chat(tokenizer, CHATS[scenario], chat_template=builtin_name)[0][-1].text == render_reference(
        tokenizer, CHATS[scenario], 99
    )


def record_rendered_lengths(monkeypatch):
    """Return a list to which every later rendering appends its number of messages."""
    rendered_lengths = []
    render_messages = ChatTemplate.render_messages

    def record_and_render(template, messages, *args, **kwargs):
        rendered_lengths.append(len(messages))
        return render_messages(template, messages, *args, **kwargs)

    monkeypatch.setattr(ChatTemplate, "render_messages", record_and_render)
    return rendered_lengths


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
@pytest.mark.parametrize("scenario", ["plain", "agent"])
def test_long_chat_renders_linear_number_of_messages(monkeypatch, name, scenario):
    tokenizer = copy_with_control_tokens(tiny.make_tokenizer(()), TEMPLATES[name])
    rendered_lengths = record_rendered_lengths(monkeypatch)
    question, call, result, *_ = CHATS["tools"]["messages"]
    agent_chat = {"tools": TOOLS, "messages": [question, *[call, result] * 200]}
    (branch,), _, _ = tokenize_chat(
        tokenizer,
        agent_chat if scenario == "agent" else {"messages": make_messages(*(f"Line {index}." for index in range(400)))},
    )
    assert len(branch.spans) == 200
    assert {branch.text[start:end].count("Zürich") for start, end in branch.spans} == {scenario == "agent"}
    assert sum(rendered_lengths) < 15 * 400


def make_long_chat(scenario, exchange_count):
    _, call, result, *_ = CHATS["tools"]["messages"]
    messages = [{"role": "system", "content": "Be brief"}]
    for index in range(exchange_count):
        question, reply = make_messages(f"Question {index}?", f"Answer {index}.")
        reasoning = {"reasoning_content": f"Pondering {index}"} if scenario != "plain" else {}
        messages += [
            question,
            *[call | reasoning, result] * (index % 3 if scenario == "agent" else 0),
            reply | reasoning,
        ]
    return {"messages": messages, "tools": TOOLS if scenario == "agent" else None}


@pytest.mark.parametrize(
    ("name", "scenario"),
    [("qwen3", "plain"), ("qwen3", "reasoning"), ("qwen3", "agent"), ("gptoss", "agent"), ("mistral_nemo", "plain")],
)
def test_windowed_rendering_equals_per_response_rendering(monkeypatch, name, scenario):
    tokenizer = copy_with_control_tokens(tiny.make_tokenizer(()), TEMPLATES[name])
    chat = make_long_chat(scenario, 18)
    rendered_lengths = record_rendered_lengths(monkeypatch)
    actual, _, _ = tokenize_chat(tokenizer, chat)
    # Only the last reply needs the whole chat: its prompt and its text, in at most three thinking modes.
    assert sum(length > 25 for length in rendered_lengths) <= 6
    monkeypatch.setattr("packtrain.data.chat.rendering._LONG_CHAT_REPLY_COUNT", 1000)
    expected, _, _ = tokenize_chat(tokenizer, chat)
    assert len(expected) > 12
    assert actual == expected


@pytest.mark.parametrize("scenario", ["plain", "reasoning", "agent"])
def test_overlong_chat_is_measured_without_building_branches(scenario):
    tokenizer = copy_with_control_tokens(tiny.make_tokenizer(()), TEMPLATES["qwen3"])
    chat = make_long_chat(scenario, 40)
    _, all_branches, _ = tokenize_chat(tokenizer, chat)
    dropped, _, _ = tokenize_chat(tokenizer, chat, sequence_len=900, excess_length_strategy="drop")
    assert (dropped, dropped.length) == ([], compute_example_size(all_branches))
    assert dropped.supervised_token_count == sum(branch.loss_mask.count(1) for branch in all_branches)
    _, first_branches, _ = tokenize_chat(tokenizer, chat, sequence_len=900, excess_length_strategy="truncate")
    assert len(first_branches) < len(all_branches)
    assert truncate_branches(first_branches, 900) == truncate_branches(all_branches, 900)


def test_template_without_parallel_tool_calls_is_rejected():
    chat = {"tools": TOOLS, "messages": [*make_messages("Both?"), {"role": "assistant", "tool_calls": [CALL, CALL]}]}
    assert classify_rendering(copy_with_control_tokens(tiny.make_tokenizer(()), TEMPLATES["gptoss"]), chat).startswith(
        "refused: cannot render several tool calls"
    )
