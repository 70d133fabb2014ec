"""Every example config trains for two steps, with a tiny model of the same family and generated local data."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

import packtrain
from tests import families, forks, processes, reference, tiny

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
EXAMPLE_PATHS = [path for path in sorted(EXAMPLES_DIRECTORY.rglob("*.yml")) if path.parent.name != "demo"]
FAMILY_BY_DIRECTORY = {"mistral": "Mistral", "qwen3": "Qwen3", "gemma-3": "Gemma 3, multimodal", "olmo": "OLMo 2"}
SHARDED_EXAMPLE_PATHS = [path for path in EXAMPLE_PATHS if "fsdp" in path.name or "zero" in path.name]


def make_tiny_config(example_path, directory):
    config = YAML(typ="safe").load(example_path)
    base_model = families.make_family_model(
        directory / "base", FAMILY_BY_DIRECTORY.get(example_path.parent.name, "Llama")
    )
    Path(base_model, "chat_template.jinja").write_text(
        (files("packtrain.data.chat") / "templates/chatml.jinja").read_text()
    )
    for dataset_index, dataset in enumerate(config.get("datasets") or config["pretraining_dataset"]):
        if dataset["path"].endswith(".npy"):
            dataset["path"] = str(directory / f"{dataset_index}.npy")
            np.save(dataset["path"], np.random.default_rng(dataset_index).integers(300, size=9000, dtype=np.uint16))
            continue
        chats = [
            [{"role": "user", "content": f"q{index}"}, {"role": "assistant", "content": "a"}] for index in range(40)
        ]
        tools = {"tools": [{"type": "function", "function": {"name": "f"}}]} if "tool" in example_path.name else {}
        alpaca_rows = [{"instruction": f"q{index}", "output": "a"} for index in range(40)]
        rows = (
            alpaca_rows if dataset.get("type") == "alpaca" else [{"messages": messages, **tools} for messages in chats]
        )
        if "rl" in config:
            completions = {"chosen": chats[0][1], "rejected": chats[0][1] | {"content": "b"}}
            rows = [{"messages": messages[:1], **completions} for messages in chats]
        dataset["path"] = tiny.write_rows(directory / "rows.jsonl", rows)
    size_overrides = {"sequence_len": 32 if "max_tokens" in config else 600, "max_tokens": None, "max_steps": 2}
    return (
        config
        | size_overrides
        | {"base_model": base_model, "output_dir": str(directory / "out"), "dataset_prepared_path": str(directory)}
    )


def assert_trained_two_steps(directory):
    assert [line["step"] for line in reference.read_metrics(directory / "out")] == [1, 2]
    assert reference.read_run_record(directory / "out")["fast_paths"]["shared_prefixes"]["used"]


@pytest.mark.parametrize("example_path", EXAMPLE_PATHS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_example_config_validates_and_trains(example_path, tmp_path):
    packtrain.check(example_path)
    assert "# Needs" in example_path.read_text()
    if example_path not in SHARDED_EXAMPLE_PATHS:
        packtrain.train(make_tiny_config(example_path, tmp_path))
        assert_trained_two_steps(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("example_path", SHARDED_EXAMPLE_PATHS, ids=lambda path: path.name)
def test_sharded_example_trains_on_two_ranks(example_path, tmp_path):
    config = make_tiny_config(example_path, tmp_path)
    if "tokens" in config:
        # As in the real model, the embedding matrix has no unused rows for the added tokens.
        tiny.make_model(tmp_path / "base", "mistral", vocab_size=len(tiny.make_tokenizer()))
        tiny.make_tokenizer(special_tokens=("<a>", "<b>")).save_pretrained(tmp_path / "base")
    config_path = processes.write_config(tmp_path / "config.yml", config)
    forks.launch_ranks(2, config_path).wait_for_exit()
    assert_trained_two_steps(tmp_path)
    if "tokens" in config:
        assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] == len(tiny.make_tokenizer()) + 2
