"""Compares DPO throughput in packtrain and TRL on the same token ids. docs/benchmarks.md describes the method."""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import print_table
from race import BASE_CONFIG, Rows, run_benchmark

import packtrain


def load_pairs(source: Path, token_budget: int) -> Rows:
    """Return the first pairs of `source` that fit `sequence_len`, with at most `token_budget` tokens in total."""
    rows: Rows = []
    with tempfile.TemporaryDirectory() as cache_directory:
        overrides = {"rl": "dpo", "sequence_len": BASE_CONFIG["sequence_len"], "dataset_prepared_path": cache_directory}
        overrides["excess_length_strategy"] = "drop"
        data = packtrain.preprocess(
            {"base_model": BASE_CONFIG["base_model"], "datasets": [{"path": source}], **overrides}
        )
        for chosen, rejected in data.train:
            if (token_budget := token_budget - len(chosen.ids) - len(rejected.ids)) < 0:
                break
            answers = {"chosen_ids": chosen.ids[chosen.loss_mask], "rejected_ids": rejected.ids[rejected.loss_mask]}
            prompt = chosen.ids[: chosen.loss_mask.argmax()]
            rows.append({name: ids.tolist() for name, ids in {"prompt_ids": prompt, **answers}.items()})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="a file of preference pairs")
    parser.add_argument("--trl", nargs="+", default=["one pair"], choices=["one pair", "precomputed"])
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()

    rows = load_pairs(options.pairs, options.tokens)
    config = BASE_CONFIG | {"rl": "dpo", "sample_packing": False, "num_epochs": options.epochs}
    results = {
        name: run_benchmark(name, config, rows)
        for name in ("packtrain", *(f"TRL, {variant}" for variant in options.trl))
    }
    packtrain_result = results["packtrain"]
    if any(abs(result.loss / packtrain_result.loss - 1) > 1e-3 for result in results.values()):
        sys.exit(f"the losses differ: {results}")
    print(
        f"\n{len(rows)} pairs, {packtrain_result.token_count:,} tokens, "
        f"of which packtrain computes {packtrain_result.computed_token_count:,}"
    )
    print_table(
        ["contender", "tokens/s", "packtrain over it", "peak GiB"],
        [
            [
                name,
                f"{result.tokens_per_second:,.0f}",
                f"{packtrain_result.tokens_per_second / result.tokens_per_second:.2f}x",
                f"{result.peak_bytes / 2**30:.1f}",
            ]
            for name, result in results.items()
        ],
    )


if __name__ == "__main__":
    main()
