"""Simulates the load balance of a step across many ranks, and compares it with round-robin assignment of rows."""

import argparse
import json
from pathlib import Path

import numpy as np
from harness import print_table

from packtrain.branch import Branch, Example, count_common_prefix
from packtrain.packing.partition import KEYS_PER_TOKEN_COST, PartitionConfig, partition_examples
from packtrain.packing.sampler import MultipackBatchSampler
from packtrain.packing.trie import PackLayout, build_pack

SEQUENCE_LEN = 2048
ROWS_PER_RANK = 4
STEP_COUNT = 3


def synthesize_examples(path: Path, token_count: int, rng: np.random.Generator) -> list[Example]:
    """Return about `token_count` tokens of distinct examples with the lengths and shared prefixes of those in `path`.

    Each example keeps the prefix that it shares with two other rows of the file. Its remaining tokens are random.
    """
    rows = sorted((json.loads(line) for line in path.read_text().splitlines()), key=lambda row: row["input_ids"])
    rows = [row for row in rows if len(row["input_ids"]) <= SEQUENCE_LEN]
    ids = [np.array(row["input_ids"], dtype=np.int32) for row in rows]
    prefix_lengths = [
        0,
        0,
        *(count_common_prefix(first, third) for first, third in zip(ids, ids[2:], strict=False)),
        0,
        0,
    ]
    examples: list[Example] = []
    for index in rng.integers(len(rows), size=token_count * len(rows) // sum(map(len, ids))):
        shared_length = max(prefix_lengths[index : index + 3])
        new_ids = ids[index].copy()
        new_ids[shared_length:] = rng.integers(49152, size=len(new_ids) - shared_length)
        examples.append([Branch(new_ids, np.array(rows[index]["labels"]) != -100)])
    return examples


def compute_cost(packs: list[list[Example]]) -> float:
    """Return the cost of the tries of `packs`: one per computed token, plus a term for the keys that it attends to."""
    return sum(float((1 + build_pack(pack, PackLayout()).positions / KEYS_PER_TOKEN_COST).sum()) for pack in packs)


def simulate_balance(path: Path, rank_count: int) -> str:
    rng = np.random.default_rng(0)
    rows_per_step = rank_count * ROWS_PER_RANK
    examples = synthesize_examples(path, (STEP_COUNT + 1) * rows_per_step * SEQUENCE_LEN, rng)
    rows = list(MultipackBatchSampler([len(branch.ids) for (branch,) in examples], SEQUENCE_LEN))
    ratios = []
    for step in range(STEP_COUNT):
        step_rows = [
            [examples[index] for index in row] for row in rows[step * rows_per_step : (step + 1) * rows_per_step]
        ]
        balanced_costs = [
            compute_cost(packs)
            for packs in partition_examples(
                [example for row in step_rows for example in row],
                PartitionConfig(PackLayout(), SEQUENCE_LEN, rank_count),
            )
        ]
        round_robin_costs = [compute_cost(step_rows[rank::rank_count]) for rank in range(rank_count)]
        ratios.append(
            [
                max(balanced_costs) / np.mean(balanced_costs),
                max(round_robin_costs) / np.mean(round_robin_costs),
                max(balanced_costs) / max(round_robin_costs),
            ]
        )
    return "{:.3f} / {:.3f} / {:.2f}".format(*np.mean(ratios, axis=0))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", type=Path, help="a directory of NAME.jsonl files with input_ids and labels")
parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512])
options = parser.parse_args()
table = [
    [path.stem, *(simulate_balance(path, rank_count) for rank_count in options.ranks)]
    for path in sorted(options.workloads.glob("*.jsonl"))
]
print("slowest rank over the mean for packtrain / the same for round-robin / ratio of their slowest ranks")
print_table(["workload", *(f"{rank_count} ranks" for rank_count in options.ranks)], table)
