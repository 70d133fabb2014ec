"""Runs the quick start, validates every other command and config in the docs, and checks every relative link."""

import importlib
import inspect
import re
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import packtrain
from packtrain.cli.launcher import LaunchArguments
from packtrain.cli.main import main
from packtrain.config.loading import parse_override
from packtrain.config.schema.data import DatasetConfig, FieldMapping
from packtrain.config.schema.sampling import SamplingParams
from tests import tiny

ROOT = Path(__file__).parents[1]
DOC_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BASE_CONFIG = {"base_model": "m", "datasets": [{"path": "d"}]}
MODEL_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
parametrize_page = pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.name)


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def extract_commands(page):
    return [
        argv
        for block in extract_code_blocks(page, "sh")
        for line in block.splitlines()
        if (argv := shlex.split(line, comments=True))
    ]


def check_flags(name, argv):
    command = getattr(importlib.import_module(f"packtrain.cli.{name}"), name)
    functions = [command, getattr(packtrain, name)]
    valid_flags = {key for function in functions for key in inspect.signature(function).parameters}
    valid_flags |= {
        "train": {field.name for field in fields(LaunchArguments)},
        "inference": set(SamplingParams.model_fields),
    }.get(name, set())
    if name == "init":
        valid_flags |= {*DatasetConfig.model_fields, *FieldMapping.model_fields}
    for flag, value in zip(argv, [*argv[1:], ""], strict=True):
        if flag.startswith("--") and flag[2:] not in valid_flags:
            assert inspect.getfullargspec(command).varkw, flag
            packtrain.check(BASE_CONFIG | {"adapter": "lora", flag[2:]: parse_override(flag[2:], value)})


@parametrize_page
def test_documented_commands_and_flags_exist(page):
    for argv in extract_commands(page):
        module_indices = [index for index, argument in enumerate(argv) if argument.startswith("packtrain.cli.")]
        if module_indices or argv[0] == "packtrain":
            index = module_indices[0] if module_indices else 1
            check_flags(argv[index].rpartition(".")[2].replace("-", "_"), argv[index:])
        for argument in argv:
            if re.match(r"(scripts|benchmarks|docker|\.ci)/|constraints", argument):
                assert (ROOT / argument).exists(), argument
        if argv[0] == "python" and argv[1].endswith(".py"):
            source = (ROOT / argv[1]).read_text()
            assert not [argument for argument in argv if argument.startswith("--") and f'"{argument}"' not in source]


@parametrize_page
def test_documented_configs_are_valid(page):
    for block in extract_code_blocks(page, "yaml"):
        overrides = YAML(typ="safe").load(block)
        packtrain.check(({"base_model": "m"} if "pretraining_dataset" in overrides else BASE_CONFIG) | overrides)


@parametrize_page
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link


@pytest.mark.slow
def test_quick_start_runs_on_tiny_model(tiny_llama, tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/quick-start.md"
    monkeypatch.chdir(tmp_path)
    Path("support.csv").write_text(
        "question,answer\n" + "".join(f"order {number}?,on its way\n" for number in range(40))
    )
    tickets = "".join(f"Caf\u00e9 order {number},Tea,billing\n" for number in range(40))
    Path("tickets.csv").write_text("Subject,Product,Team\n" + tickets, encoding="cp1252")
    tiny.write_rows(
        Path("pairs.jsonl"), [{"prompt": f"{number}", "chosen": "yes", "rejected": "no"} for number in range(9)]
    )
    # A real command would replace this process's SIGINT handler and hide packages permanently.
    monkeypatch.setattr("packtrain.cli.arguments.begin_command", bool)
    monkeypatch.setattr("packtrain.cli.train.signal", type("Signal", (), {"signal": lambda *_: None, "SIGINT": 2}))
    for argv in extract_commands(page):
        if argv[0] == "packtrain" and argv[1] != "doctor":
            monkeypatch.setattr(sys, "argv", [tiny_llama if argument == MODEL_ID else argument for argument in argv])
            with pytest.raises(SystemExit) as exit_info:
                main()
            assert not exit_info.value.code, capsys.readouterr().err
    (script,) = extract_code_blocks(page, "python")
    exec(script, {})
    expected_files = [
        "first-run/merged/config.json",
        "first-run/gguf/Modelfile",
        "dpo/report.html",
        "second-run/README.md",
    ]
    assert all(Path("outputs", name).exists() for name in expected_files)
