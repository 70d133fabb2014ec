"""Starter configs train, and the wheel includes the package's data files."""

import json
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import packtrain
from tests import processes, reference, tiny
from tests.data.decoding import render_example

ROOT = Path(__file__).parents[2]
PROMPT_MESSAGES = [{"role": "user", "content": "q"}]
ROW_BY_FORMAT = {
    "chat": {"messages": [*PROMPT_MESSAGES, {"role": "assistant", "content": "a"}]},
    "alpaca": {"instruction": "q", "output": "a"},
    "text": {"text": "the user asks"},
    "other fields": {"Question": "q", "context": "c", 'the "answer": #1': "a"},
    "pairs": {"prompt": "q", "chosen": "a", "rejected": "b"},
    "labels": {"prompt": "q", "completion": "a", "label": True},
}


def make_numbered_rows(row):
    return [json.loads(re.sub('"q"|"the user asks"', f'"q{index}"', json.dumps(row))) for index in range(50)]


@pytest.mark.parametrize("name", ROW_BY_FORMAT)
def test_starter_config_trains(tiny_llama, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    config_path = packtrain.init(
        tiny_llama, tiny.write_rows(Path("my: rows #1.jsonl"), make_numbered_rows(ROW_BY_FORMAT[name]))
    )
    config = packtrain.check(config_path)
    assert config.rl == {"pairs": "dpo", "labels": "kto"}.get(name)
    assert len(reference.read_metrics(packtrain.train(config_path, max_steps=1), "eval_loss")) == 2
    with pytest.raises(packtrain.UserError, match="this file exists"):
        packtrain.init(tiny_llama, "my: rows #1.jsonl")


@pytest.mark.parametrize("has_chat_template", [True, False])
def test_second_stage_uses_separate_directory_and_inherits_prompt_format(tmp_path, monkeypatch, has_chat_template):
    monkeypatch.chdir(tmp_path)
    model = tiny.make_model(Path("model"))
    if has_chat_template:
        shutil.copy(ROOT / "src/packtrain/data/chat/templates/chatml.jinja", "model/chat_template.jinja")
    config_path = packtrain.init(
        model, tiny.write_rows(Path("rows.jsonl"), make_numbered_rows(ROW_BY_FORMAT["alpaca"]))
    )
    sft_directory = packtrain.train(config_path, max_steps=1, adapter="qlora")
    dpo_config_path = packtrain.init(
        sft_directory,
        tiny.write_rows(Path("pairs.jsonl"), make_numbered_rows(ROW_BY_FORMAT["pairs"])),
        output="dpo.yml",
    )
    assert packtrain.train(dpo_config_path, max_steps=1) == Path("outputs/dpo")
    assert (packtrain.check(dpo_config_path).quantization, packtrain.check(dpo_config_path).lora_model_dir) == (
        "nf4",
        str(sft_directory),
    )

    (sft_text,), (chosen_text, _) = (
        render_example(packtrain.preprocess(path, val_set_size=0)) for path in (config_path, dpo_config_path)
    )
    assert sft_text.rstrip() == chosen_text.rstrip()
    assert ("<|im_start|>user\nq0<|im_end|>" if has_chat_template else "### Instruction:\nq0") in sft_text
    messages = [*PROMPT_MESSAGES, {"role": "assistant", "content": "a"}, *PROMPT_MESSAGES]
    assert packtrain.inference(dpo_config_path, max_new_tokens=2).continue_chat(messages).tokens
    if not has_chat_template:
        with pytest.raises(packtrain.UserError, match="cannot render more than one question"):
            packtrain.preprocess(dpo_config_path, [{"prompt": messages, "chosen": "a", "rejected": "b"}])


def test_missing_extra_error_includes_install_command(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(packtrain.UserError, match=r"pip install 'packtrain\[export\]'"):
        packtrain.export(config)


@pytest.mark.slow
def test_wheel_includes_templates_examples_and_deepspeed_configs(config, tmp_path):
    processes.run_command(
        sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=ROOT
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = f"""
import packtrain
assert packtrain.__file__.startswith({str(tmp_path)!r})
packtrain.examples("copied")
packtrain.check("copied/examples/mistral/full-zero3.yml")
packtrain.train({config!r}, max_steps=1)
"""
    processes.run_command(
        sys.executable, "-c", script, cwd=tmp_path, env=processes.ENVIRONMENT | {"PYTHONPATH": "site"}
    )
    assert (tmp_path / "copied/deepspeed_configs/zero2.json").exists() and (tmp_path / "out/report.html").exists()
