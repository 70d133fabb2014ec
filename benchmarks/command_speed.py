"""Times every command from a shell and from Python, on a small input and on one ten times as large.

docs/benchmarks.md describes the method.
"""

import argparse
import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import torch
from harness import NO_TELEMETRY, interleave_runs, print_table, run_process
from race import BASE_CONFIG
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import packtrain

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
PACKTRAIN = Path(sys.executable).with_name("packtrain")
CONFIG = BASE_CONFIG | {"dataset_prepared_path": "prepared", "learning_rate": 0.0001}
ROW_COUNT = 2000
SCALES = (1, 10)
Command = list[Any]


@dataclass(frozen=True)
class Case:
    name: str
    command: Command
    call: Callable[[], object]
    peer_name: str = ""
    peer_command: Command | None = None
    cache_directory: str | None = None
    """A directory that is removed before each measurement."""


def write_jsonl(name: str, content: Any) -> str:
    """Write `content`, a list of rows or a single row, to the file `name`, and return `name`."""
    Path(name).write_text(
        "".join(json.dumps(row) + "\n" for row in (content if isinstance(content, list) else [content]))
    )
    return name


def to_messages(row: dict[str, str]) -> list[dict[str, str]]:
    return [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["response"]}]


def iter_data_cases(rows: list[dict[str, str]], scale: int, axolotl: str) -> Iterator[Case]:
    rows = [
        row | {"instruction": f"{index}. {row['instruction']}"}
        for index, row in enumerate(islice(cycle(rows), ROW_COUNT * scale))
    ]
    shifted_rows = rows[1:] + rows[:1]
    pairs = [
        {"messages": to_messages(row)[:1], "chosen": to_messages(row)[1], "rejected": to_messages(other_row)[1]}
        for row, other_row in zip(rows, shifted_rows, strict=True)
    ]
    with Path("table.csv").open("w", newline="") as csv_file:
        csv.writer(csv_file).writerows(
            [("instruction", "response"), *((row["instruction"], row["response"]) for row in rows)]
        )
    formats = {
        "alpaca": (
            write_jsonl(
                "alpaca.jsonl", [{"instruction": row["instruction"], "output": row["response"]} for row in rows]
            ),
            "alpaca",
        ),
        "chats": (write_jsonl("chats.jsonl", [{"messages": to_messages(row)} for row in rows]), "chat_template"),
        "raw text": (write_jsonl("text.jsonl", [{"text": row["response"]} for row in rows]), "completion"),
        "a mapped CSV": (
            "table.csv",
            {"field_instruction": "instruction", "field_output": "response", "format": "{instruction}\n"},
        ),
        "pairs": (write_jsonl("pairs.jsonl", pairs), "chat_template.default"),
    }
    for name, (path, dataset_type) in formats.items():
        overrides = {"rl": "dpo", "sample_packing": False} if name == "pairs" else {}
        config_path = write_jsonl("data.yml", CONFIG | overrides | {"datasets": [{"path": path, "type": dataset_type}]})
        peer_command = [axolotl, "-m", "axolotl.cli.preprocess", config_path, "--download=False"] if axolotl else None
        yield Case(
            f"preprocess {name}",
            ["preprocess", config_path],
            lambda: packtrain.preprocess("data.yml"),
            "axolotl",
            peer_command,
            "prepared",
        )
    yield Case("plan", ["plan", config_path], lambda: packtrain.plan(config_path))


def iter_model_cases(rows: list[dict[str, str]], scale: int) -> Iterator[Case]:
    baseline_command = [sys.executable, SCRIPT_DIRECTORY / "stock_peer.py"]
    chats = [{"messages": to_messages(row)} for row in rows[::53]]
    config = CONFIG | {"datasets": [{"path": write_jsonl("train.jsonl", chats[:1])}], "output_dir": "small"}
    packtrain.train(config)
    prompts_path = write_jsonl("held_out.jsonl", chats[: 4 * scale])
    eval_overrides = {"test_datasets": [{"path": prompts_path}], "dataset_exact_deduplication": False}
    write_jsonl("ids.jsonl", list(packtrain.preprocess(config | eval_overrides).to_dataset("held_out")))
    config_path = write_jsonl("model.yml", config | eval_overrides)
    command = ["evaluate", config_path, "--checkpoint=result"]
    peer_command = [*baseline_command, "evaluate", "small", "ids.jsonl"]
    yield Case(
        "evaluate", command, lambda: packtrain.evaluate(config_path, checkpoints=["result"]), "stock", peer_command
    )
    yield Case(
        "inference",
        ["inference", config_path, "--input", prompts_path, "--max_new_tokens=32"],
        lambda: list(
            packtrain.inference(config_path, max_new_tokens=32).iter_completions(
                ("", row) for row in chats[: 4 * scale]
            )
        ),
        "stock",
        [*baseline_command, "generate", "small", prompts_path],
    )

    (line,) = map(json.loads, Path("small/metrics.jsonl").read_text().splitlines()[:1])
    write_jsonl(
        "small/metrics.jsonl", [line | {"step": step + 1, "loss": 1 + 1 / (step + 1)} for step in range(5000 * scale)]
    )
    yield Case("report", ["report", "small"], lambda: packtrain.report("small"))

    if scale > 1:
        config |= {"base_model": save_large_model(), "output_dir": "large", "bf16": True}
        packtrain.train(config)
    config_path = write_jsonl("model.yml", config)
    peer_command = [*baseline_command, "merge", config["output_dir"]]
    yield Case(
        "merge-lora",
        ["merge-lora", config_path, "--dtype=bf16"],
        lambda: packtrain.merge_lora(config_path, dtype="bf16"),
        "stock",
        peer_command,
    )
    merged_bytes = sum(path.stat().st_size for path in Path(config["output_dir"], "merged").iterdir())
    disk_write_command = ["dd", "if=/dev/zero", "of=zeros", "bs=1M", f"count={merged_bytes >> 20}", "conv=fsync"]
    yield Case(
        "export",
        ["export", config_path],
        lambda: packtrain.export(config_path),
        "writing as many bytes",
        disk_write_command,
    )


def save_large_model() -> str:
    """Save a model with random weights and ten times the base model's parameters, and return its directory."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 20, "head_dim": 64}
    model_config = AutoConfig.from_pretrained(
        CONFIG["base_model"], **shape, num_attention_heads=32, num_key_value_heads=8
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(model_config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 27).mul_(0.02).bfloat16()
    for weight in model.parameters():
        weight.data.copy_(noise[: weight.numel()].view_as(weight) if weight.dim() > 1 else torch.ones(()))
    model.save_pretrained("large_base", max_shard_size="1GB")
    AutoTokenizer.from_pretrained(CONFIG["base_model"]).save_pretrained("large_base")
    return "large_base"


def time_case(case: Case) -> list[float | None]:
    """Return the seconds of the shell command, the Python call and the peer command (None if there is no peer)."""

    def time_call(function: Callable[[], object]) -> float:
        if case.cache_directory:
            shutil.rmtree(case.cache_directory, ignore_errors=True)
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time

    peer_seconds = case.peer_command and time_call(lambda: run_process(case.peer_command, Path()))
    seconds = [
        time_call(lambda: run_process([PACKTRAIN, *case.command], Path())),
        time_call(case.call),
        peer_seconds or None,
    ]
    print(case.name, seconds, file=sys.stderr, flush=True)
    return seconds


def time_first_step(command: Command) -> float:
    """Run `command` to completion, and return the seconds until it first printed a step's loss."""
    start_time = time.perf_counter()
    seconds = 0.0
    environment = os.environ | NO_TELEMETRY | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            if not seconds and re.search(r"^step \d.* loss|'loss':", line):
                seconds = time.perf_counter() - start_time
    if process.returncode or not seconds:
        sys.exit(f"{command} failed: {line}")
    return seconds


def time_launches(rows: list[dict[str, str]], command: Command, name: str) -> Generator[int, None, list[float]]:
    """Return the minimum seconds to the first step over three new runs and over three resumed runs.

    An untimed first run prepares the data. The generator yields the run count after each run.
    """
    datasets = [
        {
            "path": write_jsonl(
                "short_chats.jsonl", [{"messages": to_messages(row | {"response": "Yes."})} for row in rows[:8]]
            ),
            "type": "chat_template",
        }
    ]
    overrides = {
        "sample_packing": False,
        "gradient_accumulation_steps": 1,
        "max_steps": 2,
        "save_steps": 1,
        "saves_per_epoch": None,
    }
    config_path = write_jsonl(
        f"{name}.yml",
        CONFIG | overrides | {"datasets": datasets, "output_dir": name, "auto_resume_from_checkpoints": True},
    )
    fresh_start_paths = [name]
    resume_paths = [f"{name}/checkpoint-2", f"{name}/packtrain_result.json"]
    seconds = []
    for removed_paths in (fresh_start_paths, *(fresh_start_paths, resume_paths) * 3):
        run_process(["rm", "-rf", *removed_paths], Path())
        seconds.append(time_first_step([*command, config_path]))
        print(name, seconds[-1], file=sys.stderr, flush=True)
        yield len(seconds)
    return [min(seconds[1::2]), min(seconds[2::2])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file with the columns instruction and response")
    parser.add_argument("--axolotl", default="", metavar="PYTHON", help="the interpreter that has axolotl")
    parser.add_argument("--only", nargs="+", default=["start", "data", "model"], choices=["start", "data", "model"])
    options = parser.parse_args()
    with options.table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        if "start" in options.only:
            config = write_jsonl("check.yml", CONFIG | {"datasets": [{"path": "none"}]})
            startup_commands = [
                [PACKTRAIN, "--help"],
                [PACKTRAIN, "check", config],
                [sys.executable, "-c", "from transformers import Trainer"],
            ]
            help_seconds, check_seconds, import_seconds = (
                min(run_process(command, Path()).seconds for _ in range(3)) for command in startup_commands
            )
            runs = [time_launches(rows, [PACKTRAIN, "train"], "packtrain_output")]
            if options.axolotl:
                runs.append(time_launches(rows, [options.axolotl, "-m", "axolotl.cli.train"], "axolotl_output"))
            launch_seconds, *peer_launch_seconds = interleave_runs(runs)
            packtrain_timings = [help_seconds, check_seconds, *launch_seconds]
            peer_timings = [import_seconds, import_seconds, *chain(*peer_launch_seconds)]
            names = ["--help", "check", "launch to step 1", "resume to its first step"]
            cells = zip(names, packtrain_timings, peer_timings, strict=False)
            print_table(
                ["", "seconds", "peer", "ratio"],
                [
                    [name, f"{packtrain_seconds:.2f}", f"{peer_seconds:.2f}", f"{packtrain_seconds / peer_seconds:.2f}"]
                    for name, packtrain_seconds, peer_seconds in cells
                ],
            )
        timings_by_case: dict[str, tuple[str, list[list[float | None]]]] = {}
        for scale in SCALES:
            groups = {"data": iter_data_cases(rows, scale, options.axolotl), "model": iter_model_cases(rows, scale)}
            for case in (case for name, cases in groups.items() if name in options.only for case in cases):
                timings_by_case.setdefault(case.name, (case.peer_name, []))[1].append(time_case(case))
    print_table(
        ["command", "shell", "Python", "peer", ""],
        [
            [
                name,
                *(
                    " / ".join(f"{seconds:.1f}" for seconds in column if seconds)
                    for column in zip(*timings, strict=True)
                ),
                peer,
            ]
            for name, (peer, timings) in timings_by_case.items()
        ],
    )


if __name__ == "__main__":
    main()
