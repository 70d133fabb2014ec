"""Reads a workload's examples and assigns them to full optimizer steps, the same for every contender."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from packtrain.packing.schedule import build_schedule

Example = dict[str, list[int]]
_MIN_STEP_FILL = 0.95


def load_examples(corpus_directory: Path | None, workload: str, vocab_size: int) -> list[Example]:
    """Return distinct examples with token ids below `vocab_size`. They are synthetic if `corpus_directory` is None."""
    if corpus_directory:
        lines = (corpus_directory / "workloads" / f"{workload}.jsonl").read_text().splitlines()
        rows = [json.loads(line) for line in lines]
    else:
        rows = _generate_examples(prefix_length=200 if workload == "tools" else 0)
    examples = {}
    for row in rows:
        input_ids = [token % vocab_size for token in row["input_ids"]]
        labels = [label if label < 0 else label % vocab_size for label in row["labels"]]
        examples[tuple(input_ids)] = {"input_ids": input_ids, "labels": labels}
    return list(examples.values())


def plan_steps(
    examples: list[Example], config: dict[str, Any], step_count: int
) -> tuple[list[Example], list[list[Example]]]:
    """Return a dataset, and the examples of the first `step_count` steps that packtrain takes on it under `config`.

    No step spans two epochs, so no example repeats within a step, but an epoch's last step can be short. The dataset
    is the longest prefix of `examples` for which every step is full.
    """
    rows_per_step = config["micro_batch_size"] * config["gradient_accumulation_steps"]
    min_tokens = _MIN_STEP_FILL * rows_per_step * config["sequence_len"]
    examples = [example for example in examples if len(example["input_ids"]) <= config["sequence_len"]]
    lengths = np.array([len(example["input_ids"]) for example in examples])
    for example_count in range(len(examples), 0, -1):
        schedule = build_schedule(
            lengths[:example_count],
            sequence_len=config["sequence_len"],
            rows_per_step=rows_per_step,
            sample_packing=True,
            seed=config["seed"],
            max_steps=step_count,
        )
        steps = [schedule.get_step_indices(index) for index in range(step_count)]
        if all(lengths[step].sum() >= min_tokens for step in steps):
            return examples[:example_count], [[examples[index] for index in step] for step in steps]
    raise ValueError(f"{len(examples)} examples cannot fill {step_count} steps of at least {min_tokens:,.0f} tokens")


def _generate_examples(prefix_length: int) -> list[Example]:
    """Return random examples that all start with the same `prefix_length` unsupervised tokens."""
    generator = np.random.default_rng(0)
    prefix = generator.integers(1 << 15, size=prefix_length).tolist()
    suffixes = [generator.integers(1 << 15, size=length).tolist() for length in generator.integers(20, 300, size=240)]
    return [{"input_ids": prefix + suffix, "labels": [-100] * prefix_length + suffix} for suffix in suffixes]
