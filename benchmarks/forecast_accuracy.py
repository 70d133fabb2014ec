"""Compares the memory and time estimates of `packtrain plan` with real runs, as docs/benchmarks.md describes."""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from harness import print_table, run_process

LORA = {"adapter": "lora", "lora_r": 16, "lora_target_linear": True}
VARIANTS = {"LoRA": LORA, "QLoRA": LORA | {"adapter": "qlora"}, "full": {}}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+")
parser.add_argument("--lengths", type=int, nargs="+", default=[256, 1024])
parser.add_argument("--steps", type=int, default=3)
options = parser.parse_args()

table = []
for model, variant, length in product(options.models, VARIANTS, options.lengths):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        rows = np.random.default_rng(0).integers(9, 9999, (options.steps, length)).tolist()
        (directory / "rows.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))
        config = {"base_model": model, "datasets": [{"path": f"{directory}/rows.jsonl"}], "sequence_len": length}
        config |= VARIANTS[variant] | {
            "bf16": False,
            "saves_per_epoch": 0,
            "dataset_prepared_path": f"{directory}/cache",
        }
        (directory / "config.yml").write_text(json.dumps(config))
        estimate = json.loads(
            run_process([sys.executable, "-m", "packtrain.cli.plan", "config.yml", "--json"], directory).stdout
        )
        peak_bytes = run_process([sys.executable, "-m", "packtrain.cli.train", "config.yml"], directory).peak_bytes
        seconds = sum(json.loads(line)["seconds"] for line in (directory / "model-out/metrics.jsonl").open())
    predicted_seconds = estimate["step_seconds"]
    predicted_bytes = estimate["device_memory"]["total"]
    table.append(
        [
            *(model.rpartition("/")[2], variant, f"{length:,}"),
            *(
                f"{predicted_bytes / 2**30:.2f}",
                f"{peak_bytes / 2**30:.2f}",
                f"{predicted_bytes / peak_bytes - 1:+.0%}",
            ),
            *(f"{predicted_seconds:.1f}", f"{seconds:.1f}", f"{predicted_seconds / seconds - 1:+.0%}"),
        ]
    )
    print(table[-1], f"{estimate['peak_flops'] / 1e9:.0f} GFLOP/s", file=sys.stderr)
print_table(["model", "run", "tokens", "predicted GiB", "measured", "error", "predicted s", "measured", "error"], table)
