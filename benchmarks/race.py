"""Benchmarks one framework on one config, each time in a new process with an empty kernel cache."""

import json
import sys
import tempfile
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import interleave_runs, iter_process_progress
from huggingface_hub.constants import HF_HOME

BASE_CONFIG = {
    "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sequence_len": 2048,
    "sample_packing": True,
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "gradient_checkpointing": True,
    "adapter": "lora",
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.0,
    "lora_target_linear": True,
    "bf16": False,
    "num_epochs": 1,
    # The frameworks batch the rows differently. The weights barely change, so their mean losses must still agree.
    "learning_rate": 1e-9,
    "saves_per_epoch": 1,
    "output_dir": "out",
    "excess_length_strategy": "drop",
    # On a CPU, axolotl needs these settings to run and to compute the correct loss.
    "attn_implementation": "sdpa",
    "pad_to_sequence_len": False,
    **dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False),
}
Rows = list[dict[str, list[int]]]


@dataclass(frozen=True)
class Result:
    token_count: int
    computed_token_count: int
    supervised_count: int
    seconds: float
    steady_tokens_per_second: float
    """Tokens per second after the first step."""
    loss: float
    startup_seconds: float
    """The time from the process launch to the start of step 1."""
    loaded_bytes: int
    peak_bytes: int

    @property
    def tokens_per_second(self) -> float:
        return self.token_count / self.seconds


def run_benchmark(framework: str, config: dict[str, Any], rows: Rows, **options: Any) -> Result:
    return interleave_runs([iter_benchmark_progress(framework, config, rows, **options)])[0]


def iter_benchmark_progress(
    framework: str, config: dict[str, Any], rows: Rows, *, evaluate: bool = False, axolotl: str = ""
) -> Generator[int, None, Result]:
    """Train on `rows`, or evaluate them if `evaluate` is true. Yield the progress and return the result.

    `framework` is `packtrain`, `TRL, VARIANT`, `axolotl, same YAML` or `axolotl, tuned`. `axolotl` is the interpreter
    that has axolotl.
    """
    name, _, variant = framework.lower().partition(", ")
    is_preference = bool(config.get("rl"))
    token_count = sum(
        sum(map(len, row.values())) + len(row["prompt_ids"]) if is_preference else len(row["input_ids"]) for row in rows
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        datasets = (
            {"test_datasets": rows, "datasets": [{key: ids[-8:] for key, ids in rows[0].items()}]}
            if evaluate
            else {"datasets": rows}
        )
        for key, dataset_rows in datasets.items():
            masked_rows = (
                row if is_preference else row | {"attention_mask": [1] * len(row["input_ids"])} for row in dataset_rows
            )
            (directory / f"{key}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in masked_rows))
            config = config | {key: [{"path": f"{key}.jsonl", "type": None, "split": "train"}]}
        if name == "axolotl":
            config |= _get_axolotl_overrides(config, variant, len(rows) / token_count)
        (directory / "config.yml").write_text(json.dumps(config).replace("1e-09", "1.0e-9"))
        python = axolotl if name == "axolotl" else sys.executable
        script = [Path(__file__).resolve().with_name("contender.py"), name, "config.yml"]
        if name == "trl":
            script.append(variant)
        launch_time = time.time()
        yield from iter_process_progress(
            [
                "env",
                *(
                    f"{cache}={directory}"
                    for cache in ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
                ),
                f"HF_HOME={HF_HOME}",
                python,
                *script,
            ],
            directory,
            lambda: int((directory / "progress").read_text()),
        )
        record = json.loads((directory / "result.json").read_text())

    step_tokens = record["step_tokens"]
    step_end_times = record["step_ends"]
    # This is the denominator of the mean loss.
    supervised_count = len(rows) if is_preference else sum(label != -100 for row in rows for label in row["labels"][1:])
    result = Result(
        # axolotl can drop the last packs of an epoch.
        token_count=token_count if evaluate else token_count * record["supervised"] // supervised_count,
        computed_token_count=record.get("computed", sum(step_tokens)),
        supervised_count=record["supervised"],
        seconds=record["warmup_seconds"]
        + (record["eval_seconds"] if evaluate else step_end_times[-1] - record["start_time"]),
        steady_tokens_per_second=sum(step_tokens[1:]) / (step_end_times[-1] - step_end_times[0])
        if len(step_end_times) > 1
        else 0,
        loss=record["eval_loss"] if evaluate else record["loss_sum"] / record["supervised"],
        startup_seconds=record["start_time"] - launch_time,
        loaded_bytes=record["loaded_bytes"],
        peak_bytes=record["peak_bytes"],
    )
    print(f"{framework}: {result.tokens_per_second:,.0f} tokens/s, {result}", file=sys.stderr, flush=True)
    return result


def _get_axolotl_overrides(config: dict[str, Any], variant: str, rows_per_token: float) -> dict[str, Any]:
    """Return the tuned variant's keys. Packing is off, as axolotl's dense attention mask is slow on a CPU."""
    if variant != "tuned":
        return {}
    tokens_per_step = config["sequence_len"] * config["gradient_accumulation_steps"]
    return {
        "sample_packing": False,
        "gradient_accumulation_steps": max(int(tokens_per_step * rows_per_token), 1),
        "gradient_checkpointing": config["gradient_checkpointing"] == "full" or config["sequence_len"] > 4096,
    }
