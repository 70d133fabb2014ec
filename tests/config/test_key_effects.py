"""The effects of axolotl's keys on token ids and trainable weights, compared with unmodified transformers and peft."""

import pytest
import torch
from transformers import AutoTokenizer

import packtrain
from tests import reference, tiny
from tests.parity import ROWS, assert_matches_reference

SYSTEM_MESSAGE = {"role": "system", "content": 'Say "ahoy" {{ always }}.'}
MESSAGES = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
LORA_KEYS = {"adapter": "lora", "lora_target_linear": True, "batch_size": 12, "num_epochs": 2}


def get_token_ids(config):
    return [row["input_ids"] for row in packtrain.preprocess(config).to_dataset()]


def test_min_sample_len_drops_and_counts_short_rows(config, capsys):
    assert len(get_token_ids(config)) == len(ROWS)
    expected = [row["input_ids"] for row in ROWS if len(row["input_ids"]) >= 18]
    assert get_token_ids(config | {"min_sample_len": 18}) == expected
    assert f"{len(ROWS) - len(expected)} dropped, shorter than min_sample_len 18" in capsys.readouterr().err


def test_default_system_message_is_trained_and_saved(config, tmp_path):
    chats = [MESSAGES, [{"role": "system", "content": "own"}, *MESSAGES]]
    tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    config |= {"chat_template": "chatml", "sequence_len": 200}
    tokenizer = AutoTokenizer.from_pretrained(config["base_model"])
    ids_without_default = get_token_ids(config)
    config["default_system_message"] = SYSTEM_MESSAGE["content"]
    default_system_ids, explicit_system_ids = get_token_ids(config)
    expected_prefix = f"<|im_start|>system\n{SYSTEM_MESSAGE['content']}<|im_end|>\n"
    assert tokenizer.decode(default_system_ids) == expected_prefix + tokenizer.decode(ids_without_default[0])
    assert explicit_system_ids == ids_without_default[1]
    saved_tokenizer = AutoTokenizer.from_pretrained(packtrain.train(config, max_steps=1))
    assert saved_tokenizer.apply_chat_template(MESSAGES, tokenize=False).startswith(
        tokenizer.decode(default_system_ids)
    )


def test_default_system_message_needs_a_template_that_renders_it(config, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": MESSAGES}])
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    with pytest.raises(packtrain.UserError, match=r"^default_system_message: "):
        packtrain.preprocess(config, chat_template_jinja=template, default_system_message="ahoy")


def test_added_tokens_overrides_rename_and_train_a_token(config, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "a<plan>b"}])
    assert 1 not in get_token_ids(config)[0]
    config |= LORA_KEYS | {"added_tokens_overrides": {1: "<plan>"}}
    assert 1 in get_token_ids(config)[0]
    output_directory = packtrain.train(config)
    expected = AutoTokenizer.from_pretrained(config["base_model"]).get_vocab()
    expected["<plan>"] = expected.pop("<|im_start|>")
    assert AutoTokenizer.from_pretrained(output_directory).get_vocab() == expected
    base = reference.load_reference_model(config["base_model"])
    merged = reference.load_reference_model(config["base_model"], output_directory).merge_and_unload()
    changed_rows = (merged.model.embed_tokens.weight != base.model.embed_tokens.weight).any(dim=1)
    assert changed_rows.nonzero().flatten().tolist() == [1]


@pytest.mark.parametrize(
    ("overrides", "message"), [({100: "<plan>"}, "id 100 is not among"), ({1: "<|im_end|>"}, ".* is already token 2")]
)
def test_added_tokens_overrides_rejects_a_conflict(config, tmp_path, overrides, message):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "a"}])
    with pytest.raises(packtrain.UserError, match=f"^added_tokens_overrides: {message}"):
        packtrain.preprocess(config, added_tokens_overrides=overrides)


def test_unfrozen_parameters_are_trained_with_adapter(config, tmp_path):
    patterns = ["^lm_head.weight$", "model.layers.1.mlp.down_proj", "base_model.model.model.layers.0.input_layernorm"]
    config |= LORA_KEYS | {"unfrozen_parameters": patterns}
    assert_matches_reference(config, [ROWS] * 2)
    adapter_state, base_state = (
        reference.load_saved_weights(config["output_dir"]),
        reference.load_saved_weights(config["base_model"]),
    )
    unfrozen_weights = {
        name.removeprefix("base_model.model."): weight for name, weight in adapter_state.items() if "lora_" not in name
    }
    assert unfrozen_weights.keys() == {
        "lm_head.weight",
        "model.layers.1.mlp.down_proj.weight",
        "model.layers.0.input_layernorm.weight",
    }
    assert not any(torch.equal(weight, base_state[name]) for name, weight in unfrozen_weights.items())
    assert len(adapter_state) - len(unfrozen_weights) == 2 * 13


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"unfrozen_parameters": ["nothing"]}, "no weight's name starts with"),
        ({"unfrozen_parameters": ["model.layers.0.mlp.up_proj.weight"]}, ".* must match .*up_proj.bias too"),
        ({"unfrozen_parameters": ["model.layers.0.mlp"], "adapter": "qlora"}, ".* is quantized"),
    ],
)
def test_unfrozen_parameters_errors_name_the_key(config, tmp_path, overrides, message):
    config |= LORA_KEYS | overrides | {"base_model": tiny.make_model(tmp_path / "base", mlp_bias=True)}
    with pytest.raises(packtrain.UserError, match=f"^unfrozen_parameters: {message}"):
        packtrain.train(config)


def test_peft_layer_selection_and_initialization_keys_apply(config):
    config |= LORA_KEYS | {"peft_layers_to_transform": [1], "peft_init_lora_weights": False, "learning_rate": 0}
    adapter_state = reference.load_saved_weights(packtrain.train(config))
    assert len(adapter_state) == 2 * 7
    assert all(".layers.1." in name and weight.any() for name, weight in adapter_state.items())
