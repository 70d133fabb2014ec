"""A `chat_template` name with no built-in template selects the model's own only if that is of the named family."""

import shutil
from pathlib import Path

import pytest

import packtrain
from packtrain import UserError
from packtrain.data import prepare as prepare_module
from packtrain.data.chat.template_selection import require_template_family
from tests import reference, tiny
from tests.data.decoding import render_example
from tests.data.test_vendor_templates import TEMPLATES

MESSAGES = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
VENDOR_TEMPLATES = {
    "cohere": "cohere",
    "deepseek_v3": "deepseekv3",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "llama3_2_vision": "llama3_2",
    "mistral_v2v3": "mistral_7b_v0_3",
    "phi_35": "phi3_5",
    "phi_4": "phi4",
    "qwen_25": "qwen2_5",
    "qwen2_vl": "qwen2_5_vl",
    "qwen3": "qwen3",
}


@pytest.fixture
def config(config, tmp_path):
    base_model = shutil.copytree(config["base_model"], tmp_path / "base")
    Path(base_model, "chat_template.jinja").write_text(TEMPLATES["qwen2_5"])
    datasets = [{"path": tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": MESSAGES}] * 2)}]
    return config | {"base_model": str(base_model), "datasets": datasets, "sequence_len": 200}


@pytest.mark.parametrize("name", VENDOR_TEMPLATES)
def test_template_name_matches_only_its_model_family(name):
    require_template_family((name, None), TEMPLATES[VENDOR_TEMPLATES[name]])
    for other_template in {*VENDOR_TEMPLATES.values(), "smollm2"} - {VENDOR_TEMPLATES[name]}:
        with pytest.raises(UserError, match=name):
            require_template_family((name, None), TEMPLATES[other_template])


@pytest.mark.parametrize("name", ["vicuna", "gemma3", "qwen3"])
def test_template_name_of_other_family_is_rejected(config, tmp_path, name):
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    preference_overrides = {"rl": "dpo", "datasets": [{"path": tiny.write_rows(tmp_path / "pairs.jsonl", [pair])}]}
    for overrides in ({}, preference_overrides):
        with pytest.raises(UserError, match=f'"{name}" is not built in.* tokenizer_default .* chat_template_jinja'):
            packtrain.preprocess(config | overrides, chat_template=name)


def test_template_name_of_model_family_selects_model_template(config):
    assert render_example(packtrain.preprocess(config, chat_template="qwen_25")) == render_example(
        packtrain.preprocess(config)
    )


def test_legacy_run_with_mismatched_template_name_resumes_without_cache(config, tmp_path, monkeypatch):
    config |= {"chat_template": "gemma3", "batch_size": 1, "max_steps": 2, "save_steps": 1}
    with monkeypatch.context() as legacy_patch:
        legacy_patch.setattr(prepare_module, "RECIPE_VERSION", 2)
        legacy_patch.setattr("packtrain.data.dataset_loading.require_template_family", lambda *_: None)
        output_directory = packtrain.train(config)
    shutil.rmtree(config["dataset_prepared_path"])
    overrides = {"output_dir": tmp_path / "resumed", "resume_from_checkpoint": output_directory / "checkpoint-1"}
    reference.assert_identical_weights(output_directory, packtrain.train(config | overrides))
