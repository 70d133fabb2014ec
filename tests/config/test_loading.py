"""YAML parsing, overrides, validation messages and the generated config reference."""

import re
from pathlib import Path

import pytest

from packtrain import UserError, check
from packtrain.config.loading import parse_override
from packtrain.config.schema.data import DatasetConfig, FieldMapping
from packtrain.config.schema.root import Config

BASE_YAML = "base_model: m\ndatasets:\n  - path: d.jsonl\n    type: alpaca\n"


@pytest.fixture
def load_config_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_config_text(text, **overrides):
        Path("config.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return check("config.yml", **overrides)

    return load_config_text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample_paking: true", 'config.yml:5: unknown key "sample_paking". Did you mean "sample_packing"?'),
        ("    tpye: x", 'config.yml:5: unknown key "tpye". Did you mean "type"?'),
        ("\nlora_r: many", "config.yml:6: lora_r is 'many', but should be a valid integer."),
        ("sequence_len: true", "config.yml:5: sequence_len is True, but should be a number."),
        ("learning_rate: .nan", "config.yml:5: learning_rate is nan"),
        ("micro_batch_size: 0", "config.yml:5: micro_batch_size is 0, but should be greater than 0."),
        ("bf16: maybe", "config.yml:5: bf16 is 'maybe', but should be a valid boolean, or should be 'auto'."),
        ("  - path: [a]", "config.yml:5: datasets[1].path is ['a'], but should be a valid string."),
        ("  - type: alpaca", 'config.yml:5: "path" is required.'),
        ("  - path: e\n    type:\n      field_ouput: x", 'config.yml:7: unknown key "field_ouput". Did you'),
        ("  - path: e\n    type: {format: '{input.__class__}'}", "config.yml:6: format may contain only"),
        ("  - path: e\n    type: riddle", "config.yml:6: datasets[1].type is 'riddle', but should be 'alpaca'"),
        ("  - path: e\n    type: sharegpt\n    conversation: vicuna", "config.yml:6: ShareGPT rows are read by"),
        ("  - path: e\n    type: {field_output: 3}", "config.yml:6: datasets[1].type.field_output is 3"),
        ("    split: train[[", "config.yml:5: datasets[0].split is 'train[[', but should be a name"),
        ("streaming: true", "config.yml:5: a streamed dataset has no known length."),
        ("bf16: true\nfp16: true", "config.yml:6: bf16 and fp16 are both true."),
        ("load_in_8bit: true", "config.yml:5: load_in_8bit freezes the weights"),
        ("adapter: qlora\nload_in_4bit: false", "config.yml:5: qlora needs 4-bit weights."),
        ("warmup_steps: 5\nwarmup_ratio: 0.1", "config.yml:6: warmup_steps and warmup_ratio are both set."),
        ("batch_size: 6\nmicro_batch_size: 4", "config.yml:5: batch_size is 6, but"),
        ("batch_size: 2\nmicro_batch_size: 4", "config.yml:5: batch_size is 2, but"),
        ("seed: 1\nseed: 2", 'config.yml:6: not valid YAML: found duplicate key "seed".'),
        ("\tseed: 1", "config.yml:5: not valid YAML"),
        ("seed: " + "[" * 5000, "config.yml:5: not valid YAML"),
        ("seed: !!python/object/apply:os.getcwd []", "config.yml:5: not valid YAML"),
        ("#" * 300_000, "config.yml: the config exceeds the 256 KiB limit."),
    ],
    ids=lambda value: value[:30],
)
def test_config_error_includes_line_number(load_config_text, text, message):
    with pytest.raises(UserError) as exc_info:
        load_config_text(BASE_YAML + text)
    assert str(exc_info.value).startswith(message)
    assert "\n" not in str(exc_info.value)


@pytest.mark.parametrize(
    "text",
    [
        "hf_token: hf_secret",
        "test_datasets: http://u:hf_secret@h",
        "seed: 1\nx: hf_secret\nx: hf_secret",
        'x: "hf_secret',
    ],
)
def test_values_of_unknown_keys_are_not_echoed(load_config_text, text):
    with pytest.raises(UserError) as exc_info:
        load_config_text(BASE_YAML + text)
    assert "hf_secret" not in str(exc_info.value)


def test_null_uses_default_and_scalars_are_coerced(load_config_text):
    config = load_config_text(BASE_YAML + "wandb_project:\nlora_r:\nlearning_rate: 2e-5\nsample_packing: yes\n")
    assert (config.lora_r, config.learning_rate, config.sample_packing) == (8, 2e-5, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_with_bom_and_crlf_loads(load_config_text, encoding):
    text = BASE_YAML + "output_dir: café # résumé\n"
    assert load_config_text(text.replace("\n", "\r\n").encode(encoding)) == load_config_text(text)


def test_overrides_take_precedence_and_errors_name_the_key(load_config_text):
    assert load_config_text(BASE_YAML + "seed: 1\nmax_steps: 4", seed=2, max_steps=None).model_dump(
        include={"seed", "max_steps"}
    ) == {
        "seed": 2,
        "max_steps": None,
    }
    with pytest.raises(UserError, match=r"^seed: seed is 'x'"):
        load_config_text(BASE_YAML + "seed: 1", seed="x")


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("output_dir", "007", "007"),
        ("learning_rate", "2e-5", 2e-5),
        ("lora_target_modules", "[a, b]", ["a", "b"]),
        ("default_system_message", "You are #1.", "You are #1."),
        ("default_system_message", "Rule: be brief.", "Rule: be brief."),
        ("revision_of_model", "1234e56", "1234e56"),
        ("wandb_name", "'007'", "007"),
        ("hub_model_id", "null", None),
    ],
)
def test_parse_override_converts_text_by_key_type(key, text, expected):
    assert parse_override(key, text) == expected


def test_inactive_keys_are_logged(load_config_text, capsys):
    load_config_text(BASE_YAML + "flash_attention: true\nlora_r: 4\nevals_per_epoch: 2")
    assert re.findall(r": (\w+)\.", capsys.readouterr().err) == ["flash_attention", "lora_r", "evals_per_epoch"]


def test_generated_config_reference_is_up_to_date():
    from scripts.config_reference import render_pages

    for path, text in render_pages().items():
        assert path.read_text() == text, "run: python scripts/config_reference.py"
    assert all(
        field.description for model in (Config, DatasetConfig, FieldMapping) for field in model.model_fields.values()
    )
