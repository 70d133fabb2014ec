"""Records the outputs of tiny training runs, or checks that the current code reproduces them bit for bit.

    python scripts/golden.py record DIRECTORY    # before a refactor
    python scripts/golden.py check DIRECTORY     # after it, on the same machine

The script uses only the public API and the commands, so it does not change when the package is restructured.
"""

import argparse
import contextlib
import gc
import hashlib
import io
import json
import os
import re
import runpy
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

# The order of a floating-point reduction depends on the thread count. torch reads these when it is imported.
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
REPOSITORY = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(REPOSITORY / "src"), str(REPOSITORY)]

import numpy as np  # noqa: E402
import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

import packtrain  # noqa: E402
from tests import tiny  # noqa: E402

MAX_PRINTED_DIFFERENCES = 40
COMMON_KEYS = {
    "base_model": "base_model",
    "dataset_prepared_path": "cache",
    "chat_template": "chatml",
    "sequence_len": 128,
    "val_set_size": 3,
    "batch_size": 2,
    "max_steps": 4,
    "optimizer": "adamw_torch",
    "learning_rate": 0.01,
    "warmup_steps": 1,
    "weight_decay": 0.01,
    "bf16": False,
    # The checkpoint of step 2 then holds metric sums that are not logged yet.
    "logging_steps": 3,
    "eval_steps": 2,
    "save_steps": 2,
    "save_total_limit": 2,
}
LORA_KEYS = {"adapter": "lora", "lora_target_linear": True, "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.0}
CHAT_KEYS = {"datasets": [{"path": "chats.jsonl", "type": "chat_template"}], "max_bad_rows": 1}
RUN_KEYS = {
    "sft": {"datasets": [{"path": "tokens.jsonl"}], "sequence_len": 48, "logging_steps": 1},
    "lora": CHAT_KEYS | LORA_KEYS | {"lora_dropout": 0.1, "eval_table_size": 1, "eval_max_new_tokens": 3},
    "qlora": CHAT_KEYS | LORA_KEYS | {"adapter": "qlora", "load_in_4bit": True, "logging_steps": 1},
    "dpo": {"datasets": [{"path": "pairs.jsonl"}], "rl": "dpo"} | LORA_KEYS,
    "kto": {"datasets": [{"path": "labels.jsonl"}], "rl": "kto", "logging_steps": 1},
}
RESUMED_RUNS = ("lora", "dpo")
COMMANDS = {
    "plan": ["plan", "lora.yml", "--json", "--gpu_memory", "24GB", "--host_memory", "64GB"],
    "plan_insufficient": ["plan", "dpo.yml", "--json", "--gpus", "2", "--gpu_memory", "1GB"],
    "evaluate_sft": ["evaluate", "sft.yml", "--json"],
    "evaluate_kto": ["evaluate", "kto.yml", "--json"],
    "inference": ["inference", "lora.yml", "--input", "prompts.jsonl", "--max_new_tokens", "3"],
    "doctor": ["doctor", "--json"],
}
# For timings, random IDs, versions, checksums of files that contain those, and messages, only the keys are compared.
VOLATILE_PATH = re.compile(
    r"""
    [:.](run_id|tracker_id|seconds|flop_utilisation|peak_memory_bytes|mtime_ns|reason|detail|notices)(\.\d+)?$
    | :versions\.
    | /\.packtrain/.*:checksums\.
    | adapter_config\.json\.xxh3$
    """,
    re.VERBOSE,
)


def write_inputs() -> None:
    """Write the base model, the datasets and the configs into the working directory."""
    tiny.make_model("base_model")
    system = {"role": "system", "content": "the assistant answers the question"}
    prompts = [[system, {"role": "user", "content": f"the user asks {index}"}] for index in range(16)]
    replies = [[{"role": "assistant", "content": f"the answer is {index * 7}"}] for index in range(17)]
    rows_by_name = {
        "tokens": tiny.make_shared_prefix_rows(),
        "chats": [*({"messages": prompt + replies[index]} for index, prompt in enumerate(prompts)), {"messages": 1}],
        "pairs": [
            {"prompt": prompt, "chosen": replies[index], "rejected": replies[index + 1]}
            for index, prompt in enumerate(prompts)
        ],
        "labels": [
            {"prompt": prompt, "completion": replies[index], "label": index % 3 > 0}
            for index, prompt in enumerate(prompts)
        ],
        "prompts": [{"prompt": "the user asks"}],
    }
    for name, rows in rows_by_name.items():
        tiny.write_rows(Path(f"{name}.jsonl"), rows)
    for name, run_keys in RUN_KEYS.items():
        Path(f"{name}.yml").write_text(json.dumps(COMMON_KEYS | run_keys | {"output_dir": f"outputs/{name}"}))


def run_command(name: str, *arguments: str) -> Any:
    """Run `python -m packtrain.cli.NAME` in this process, and return its JSON output."""
    sys.argv = [name, *arguments]
    # A command registers an exit handler that would replace this script's exit status with its own.
    with contextlib.redirect_stdout(io.StringIO()) as stdout, mock.patch("atexit.register"):
        try:
            runpy.run_module(f"packtrain.cli.{name}", run_name="__main__")
        except SystemExit as exit_request:
            if exit_request.code:
                raise RuntimeError(f"packtrain {' '.join(sys.argv)} exited with status {exit_request.code}.") from None
    return json.loads(stdout.getvalue())


def read_file(path: Path) -> Any:
    """Return the comparable content of `path`. Reports and model cards contain timings, so only their names count."""
    if path.name == "adapter_config.json":
        # peft writes target_modules in the iteration order of a set.
        content = json.loads(path.read_bytes())
        return {key: sorted(value) if isinstance(value, list) else value for key, value in content.items()}
    match path.suffix:
        case ".json" | ".record" if path.name != "tokenizer.json":
            return json.loads(path.read_bytes())
        case ".jsonl":
            return [json.loads(line) for line in path.read_text().splitlines()]
        case ".safetensors":
            return load_file(path)
        case ".pt":
            # weights_only rejects a pickle that refers to a class of the package.
            return torch.load(path, weights_only=True)
        case ".npz":
            return dict(np.load(path))
        case ".html" | ".md":
            return None
    return hashlib.sha256(path.read_bytes()).hexdigest()


def flatten_value(value: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the key path and the exact text of each leaf of `value`."""
    if isinstance(value, dict | list | tuple) and value:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_value(child, f"{prefix}{key}" if prefix.endswith(":") else f"{prefix}.{key}")
    elif VOLATILE_PATH.search(prefix):
        yield prefix, "volatile"
    elif isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.as_tensor(value)
        digest = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().tobytes()).hexdigest()
        yield prefix, f"{tensor.dtype}{list(tensor.shape)} {digest[:32]}"
    else:
        yield prefix, json.dumps(value).replace(str(Path.cwd()), "")


def compute_values() -> dict[str, str]:
    """Run every scenario in the working directory, and return the values by `source:key.path`."""
    write_inputs()
    for name in RUN_KEYS:
        packtrain.train(f"{name}.yml")
    for name in RESUMED_RUNS:
        checkpoint = f"outputs/{name}/checkpoint-2"
        packtrain.train(f"{name}.yml", output_dir=f"outputs/{name}_resumed", resume_from_checkpoint=checkpoint)
    packtrain.merge_lora("lora.yml")
    # The commands change process-wide state, so they run after the API calls.
    sources = {name: run_command(*arguments) for name, arguments in COMMANDS.items()}
    # Below its top-level keys, the doctor's output depends on the machine's current state.
    sources["doctor"] = list(sources["doctor"])
    for path in sorted([*Path("outputs").rglob("*"), *Path("cache").rglob("*")]):
        if path.is_file() and path.suffix != ".lock" and path.name != ".lock":
            sources[path.as_posix()] = read_file(path)
    return {key: text for name, content in sources.items() for key, text in flatten_value(content, f"{name}:")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    golden_path = arguments.directory.resolve() / "golden.json"
    if arguments.action == "check" and not golden_path.is_file():
        parser.error(f"{golden_path} does not exist. Run `record` first.")

    stderr = io.StringIO()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), contextlib.redirect_stderr(stderr):
        try:
            actual = compute_values()
        except Exception:
            print(stderr.getvalue()[-2000:], traceback.format_exc(), sep="\n")
            return 1

    if arguments.action == "record":
        golden_path.parent.mkdir(parents=True, exist_ok=True)
        golden_path.write_text(json.dumps(actual, indent=0))
        print(f"Recorded {len(actual):,} values in {golden_path}.")
        return 0
    expected = json.loads(golden_path.read_text())
    differing_keys = [key for key in expected | actual if expected.get(key) != actual.get(key)]
    for key in differing_keys[:MAX_PRINTED_DIFFERENCES]:
        print(f"{key}: expected {expected.get(key, 'no value'):.100}, got {actual.get(key, 'no value'):.100}")
    print(f"{len(differing_keys):,} of {len(expected):,} values differ.")
    return 1 if differing_keys else 0


if __name__ == "__main__":
    status = main()
    # The commands freeze the garbage collector's objects, which nanobind would report as leaked.
    gc.unfreeze()
    sys.exit(status)
