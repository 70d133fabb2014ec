"""Compares the evaluation loss and the computed tokens of runs with and without `group_by_prefix`."""

import argparse
import json
import tempfile
from pathlib import Path

from harness import print_table
from race import BASE_CONFIG

import packtrain

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rows", type=Path, help="a JSONL file with input_ids and labels")
parser.add_argument("--seed", type=int, default=42)
options = parser.parse_args()

overrides = {"gradient_accumulation_steps": 2, "learning_rate": 5e-4, "val_set_size": 12, "evals_per_epoch": 4}
table = []
for group_by_prefix in (False, True):
    with tempfile.TemporaryDirectory() as directory:
        path_overrides = {
            "datasets": [{"path": options.rows}],
            "output_dir": directory,
            "dataset_prepared_path": directory,
        }
        output_directory = packtrain.train(
            BASE_CONFIG | overrides | path_overrides, bf16="auto", seed=options.seed, group_by_prefix=group_by_prefix
        )
        lines = list(map(json.loads, (output_directory / "metrics.jsonl").read_text().splitlines()))
    curve = ", ".join(f"{line['step']}: {line['eval_loss']:.3f}" for line in lines if "eval_loss" in line)
    table.append([str(group_by_prefix).lower(), f"{sum(line.get('computed_tokens', 0) for line in lines):,}", curve])
print_table(["group_by_prefix", "computed tokens", "eval loss by step"], table)
