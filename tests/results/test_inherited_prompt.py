"""Tests that a model's training prompt format is applied wherever the model is used."""

import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import packtrain
from tests import tiny
from tests.exporters.test_gguf import needs_server, run_llama_server

CHATML = (Path(packtrain.__file__).parent / "data/chat/templates/chatml.jinja").read_text()
MAPPING = {"as_chat": True, "system_prompt": "Be 'brief'.", "format": 'Label "{instruction}" {{now}}\n'}
SYSTEM_TURN = "<|im_start|>system\nBe 'brief'.<|im_end|>\n"
USER_TURN = '<|im_start|>user\nLabel "q" {now}\n<|im_end|>\n<|im_start|>assistant\n'
QUESTION = [{"role": "user", "content": "q"}]
SYSTEM = [{"role": "system", "content": "Other."}]
# Each entry has a conversation and its expected prompt.
CASES = [
    (QUESTION, SYSTEM_TURN + USER_TURN),
    ([{"role": "user", "content": 'Label "q" {now}\n'}], SYSTEM_TURN + USER_TURN),
    ([{"role": "user", "content": [{"type": "text", "text": "q"}]}], SYSTEM_TURN + USER_TURN),
    (
        [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in SYSTEM + QUESTION],
        "<|im_start|>system\nOther.<|im_end|>\n" + USER_TURN,
    ),
    (SYSTEM + QUESTION, "<|im_start|>system\nOther.<|im_end|>\n" + USER_TURN),
    (
        [*QUESTION, {"role": "assistant", "content": "a"}, *QUESTION],
        f"{SYSTEM_TURN}{USER_TURN}a<|im_end|>\n{USER_TURN}",
    ),
]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first_run")
    base_model = tiny.make_model(directory / "base")
    Path(base_model, "chat_template.jinja").write_text(CHATML)
    data_file = tiny.write_rows(directory / "rows.jsonl", [{"instruction": "q", "output": "a"}])
    config = {
        "base_model": base_model,
        "datasets": [{"path": data_file, "type": MAPPING}],
        "dataset_prepared_path": str(directory / "cache"),
        "output_dir": str(directory / "out"),
        "adapter": "lora",
        "sequence_len": 200,
        "bf16": False,
    }
    packtrain.train(config)
    return config


def render_prompt(directory, messages, **options):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def decode_first_prompt(data):
    branch = data.train[0][0]
    return data.tokenizer.hf_tokenizer.decode(branch.ids[: branch.loss_mask.argmax()])


def test_saved_template_and_inference_apply_the_prompt(first_run):
    assert decode_first_prompt(packtrain.preprocess(first_run)) == SYSTEM_TURN + USER_TURN
    output_directory, prompts = Path(first_run["output_dir"]), packtrain.inference(first_run).prompt_builder
    directories = [output_directory, output_directory / "checkpoint-1", packtrain.merge_lora(first_run).folder]
    for messages, expected in CASES:
        assert [render_prompt(directory, messages) for directory in directories] == [expected] * 3
        assert prompts.tokenizer.decode(prompts.encode_prompt({"messages": messages})) == expected


@needs_server
def test_llama_server_applies_the_prompt(first_run):
    with run_llama_server(packtrain.export(first_run)) as post:
        for messages, expected in CASES:
            assert post("apply-template", messages=messages)["prompt"] == expected


def test_modelfile_applies_the_prompt(first_run):
    text = packtrain.export(first_run).with_name("Modelfile").read_text()
    without_system = text.partition("{{ end }}{{ else }}")[2]
    prefix, *_, suffix, _ = map(json.loads, re.findall(r'\{\{ ("(?:[^"\\]|\\.)*") \}\}', without_system))
    assert f"{prefix}q{suffix}" == SYSTEM_TURN + USER_TURN


@pytest.mark.parametrize("start", ["init", "init on a template without the prompt", "lora_model_dir"])
def test_following_dpo_run_uses_the_prompt(first_run, tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    adapter_directory = shutil.copytree(first_run["output_dir"], tmp_path / "first")
    data_file = tiny.write_rows(Path("pairs.jsonl"), [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    if start == "init on a template without the prompt":
        (adapter_directory / "chat_template.jinja").write_text(CHATML)
    if start == "lora_model_dir":
        config = first_run | {"rl": "dpo", "lora_model_dir": adapter_directory, "output_dir": "second"}
        config["datasets"] = [{"path": data_file, "type": "chat_template"}]
    else:
        config = packtrain.init(adapter_directory, data_file)
    assert decode_first_prompt(packtrain.preprocess(config)) == SYSTEM_TURN + USER_TURN
    if start == "lora_model_dir":
        packtrain.train(config)
        packtrain.train(config)
        shutil.rmtree(adapter_directory)
        assert render_prompt(packtrain.merge_lora(config).folder, QUESTION) == SYSTEM_TURN + USER_TURN


@pytest.mark.parametrize(
    ("dataset_type", "expected"),
    [
        ({"as_chat": True, "format": "{system}: {input}", "system_prompt": "S"}, "<|im_start|>user\nS: q<|im_end|>\n"),
        ({"as_chat": True, "format": "{instruction}"}, SYSTEM_TURN + USER_TURN),
        ("prompt_completion", "q"),
    ],
)
def test_second_run_saves_the_prompt_that_it_trained_with(first_run, config, tmp_path, dataset_type, expected):
    row = dict.fromkeys(["instruction", "input", "prompt"], "q") | dict.fromkeys(["output", "completion"], "a")
    config["datasets"] = [{"path": tiny.write_rows(tmp_path / "second.jsonl", [row]), "type": dataset_type}]
    config |= {"tokenizer_config": first_run["output_dir"], "sequence_len": 200}
    trained_prompt = decode_first_prompt(packtrain.preprocess(config))
    assert trained_prompt.startswith(expected)
    assert render_prompt(packtrain.train(config), QUESTION) == trained_prompt


def test_every_named_template_applies_the_prompt(first_run, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = {"default": CHATML, "tool_use": "{{ 'tools' }}" + CHATML}
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    config = first_run | {"tokenizer_config": str(tmp_path / "tokenizer"), "output_dir": tmp_path / "out"}
    for directory in (packtrain.train(config), packtrain.merge_lora(config).folder):
        assert render_prompt(directory, QUESTION) == SYSTEM_TURN + USER_TURN
        assert render_prompt(directory, QUESTION, chat_template="tool_use") == "tools" + SYSTEM_TURN + USER_TURN
