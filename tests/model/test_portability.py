"""Tests that merged and fully fine-tuned models keep the keys that transformers 4 reads and have the new stop token."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

import packtrain
from packtrain.model.auto_config import resolve_model
from packtrain.model.saving.portable_config import rewrite_model_config
from tests import tiny

LINEAR = {"rope_type": "linear", "factor": 2.0}
PER_LAYER = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def read_json(directory, name):
    return json.loads(Path(directory, name).read_text())


@pytest.mark.parametrize("adapter", ["lora", None])
def test_saved_model_keeps_base_format_and_new_stop_token(chats, tmp_path, adapter):
    base_directory = Path(tiny.make_model(tmp_path / "base"))
    base_config = read_json(base_directory, "config.json") | {"rope_theta": 100000, "rope_scaling": None}
    del base_config["rope_parameters"]
    (base_directory / "config.json").write_text(json.dumps(base_config))
    (base_directory / "merges.txt").write_text("#version: 0.2\n")
    chats |= {"base_model": base_directory, "adapter": adapter, "max_steps": 1, "chat_template": "llama3"}
    chats["special_tokens"] = {"eos_token": "<|eot_id|>", "additional_special_tokens": ["<|start_header_id|>"]}
    directory = packtrain.train(chats)
    if adapter:
        directory = packtrain.merge_lora(chats).folder

    eos_token_id = len(tiny.make_tokenizer())
    assert read_json(directory, "config.json") == base_config | {"eos_token_id": eos_token_id}
    assert eos_token_id in read_json(directory, "generation_config.json")["eos_token_id"]
    settings = read_json(directory, "tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<|start_header_id|>"] and "extra_special_tokens" not in settings
    assert (settings["add_bos_token"], settings["model_input_names"]) == (False, ["input_ids", "attention_mask"])
    assert (directory / "merges.txt").exists()
    tokenizer = AutoTokenizer.from_pretrained(directory)
    assert (tokenizer.eos_token_id, tokenizer.extra_special_tokens) == (eos_token_id, ["<|start_header_id|>"])


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        ({"model_type": "llama", "rope_theta": 5e5}, {"rope_scaling": LINEAR}, {"rope_scaling": LINEAR}),
        ({"model_type": "qwen3", "rope_theta": 5e5}, {"rope_theta": 1e6}, {"rope_theta": 1e6}),
        ({"model_type": "gpt_neox", "rotary_pct": 0.5}, {"rope_theta": 1e6}, {"rotary_emb_base": 1e6}),
        (
            {"model_type": "gemma3_text", "rope_theta": 5e5, "rope_local_base_freq": 1e3},
            {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 2e3}}},
            {"rope_scaling": LINEAR, "rope_local_base_freq": 2e3},
        ),
        (
            {"model_type": "llama", "rope_parameters": LINEAR | {"rope_theta": 5e5}},
            {},
            {"rope_theta": 5e5, "rope_scaling": LINEAR},
        ),
        ({"model_type": "gemma4_text", "rope_parameters": PER_LAYER}, {}, {}),
        ({"model_type": "bamba", "time_step_limit": [0.0, {"__float__": "Infinity"}]}, {}, {}),
    ],
)
def test_rope_settings_use_transformers_4_keys(config, tmp_path, stored, overrides, expected):
    (tmp_path / "config.json").write_text(json.dumps(stored))
    config = packtrain.check(config, base_model=tmp_path, model_config=overrides)
    model_config, _ = resolve_model(config.base_model, config, apply_overrides=True)
    model_config.save_pretrained(tmp_path / "saved")
    rewrite_model_config(tmp_path / "saved", type(model_config), config)
    assert read_json(tmp_path / "saved", "config.json") == stored | expected
    assert AutoConfig.from_pretrained(tmp_path / "saved").rope_parameters == model_config.rope_parameters
