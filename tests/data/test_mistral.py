"""`tokenizer_use_mistral_common` gives the ids that mistral-common gives."""

import shutil
from importlib.resources import files

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

import packtrain
from tests import tiny

TOOL = {"type": "function", "function": {"name": "weather", "description": "Météo", "parameters": {"type": "object"}}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
CHATS = [
    {"messages": [{"role": "user", "content": "Qu'est-ce que 12345 + 1?"}, {"role": "assistant", "content": "12346"}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "天气如何?\n\n  x"},
            {"role": "assistant", "content": "很好。"},
        ]
    },
    {
        "tools": [TOOL],
        "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
        ],
    },
]


@pytest.mark.slow
def test_chat_and_text_ids_match_mistral_common(config, tmp_path):
    (tmp_path / "mistral").mkdir()
    tekken_path = shutil.copy(files("mistral_common") / "data/tekken_240718.json", tmp_path / "mistral/tekken.json")
    # The model's own template must not be used.
    (tmp_path / "mistral/chat_template.jinja").write_text("{{ messages[-1].content }}")
    rows_by_dataset = {"chats": CHATS, "text": [{"text": "Plain  text, 42."}]}
    data = packtrain.preprocess(
        config,
        tokenizer_config=tmp_path / "mistral",
        tokenizer_use_mistral_common=True,
        sequence_len=200,
        datasets=[
            {"path": tiny.write_rows(tmp_path / f"{name}.jsonl", rows)} for name, rows in rows_by_dataset.items()
        ],
    )
    reference_tokenizer = MistralTokenizer.from_file(tekken_path, mode=ValidationMode.finetuning)
    expected = [
        reference_tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(**chat)).tokens for chat in CHATS
    ]
    expected.append(
        reference_tokenizer.instruct_tokenizer.tokenizer.encode(rows_by_dataset["text"][0]["text"], bos=True, eos=True)
    )
    assert data.to_dataset()["input_ids"] == expected


def test_model_without_tekken_file_is_rejected(config):
    with pytest.raises(packtrain.UserError, match=r"has no tekken\.json"):
        packtrain.train(config, tokenizer_use_mistral_common=True)
