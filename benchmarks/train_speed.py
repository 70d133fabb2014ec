"""Compares the throughput of packtrain, TRL and axolotl on the same token ids, as docs/benchmarks.md describes."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from chart import render_bar_chart
from harness import interleave_runs, print_table
from race import BASE_CONFIG, Result, Rows, iter_benchmark_progress
from transformers import AutoConfig, AutoModelForCausalLM

from packtrain.runtime.benchmark import measure_peak_flops

WORKLOADS = ("alpaca", "gsm8k", "summaries", "sql", "tools")
VARIATIONS: dict[str, dict[str, Any]] = {
    "dropout": {"lora_dropout": 0.05},
    "qlora": {"adapter": "qlora", "load_in_4bit": True},
    "full": {"adapter": None},
    "evaluation": {},
    "bf16": {"bf16": True},
}
SAME_YAML = "axolotl, same YAML"


def load_rows(source: Path, token_budget: int) -> Rows:
    """Return the first rows of `source`, with at most `token_budget` tokens in total."""
    rows: Rows = []
    for line in map(json.loads, source.read_text().splitlines()):
        if (token_budget := token_budget - len(line["input_ids"])) < 0:
            break
        rows.append({key: line[key] for key in ("input_ids", "labels")})
    return rows


def count_base_model_flops(result: Result) -> float:
    """Return the base model's forward and backward matmul FLOPs for the tokens computed in `result`."""
    config = AutoConfig.from_pretrained(BASE_CONFIG["base_model"])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layer_parameter_count = model.num_parameters(exclude_embeddings=True)
    head_parameter_count = model.get_output_embeddings().weight.numel()
    return 4 * (layer_parameter_count * result.computed_token_count + head_parameter_count * result.supervised_count)


def run_case(case: str, options: argparse.Namespace) -> dict[str, Result]:
    """Run `case`, verify that the losses agree, and return each framework's round of median throughput."""
    config = BASE_CONFIG | VARIATIONS.get(case, {})
    frameworks = ["packtrain", *(f"TRL, {variant}" for variant in options.trl)]
    if case in VARIATIONS:
        rows = load_rows(options.workloads / f"{options.varied}.jsonl", options.tokens)
    else:
        rows = load_rows(options.traces if case == "traces" else options.workloads / f"{case}.jsonl", options.tokens)
    if options.axolotl:
        frameworks.append("axolotl, tuned")
        if case not in (*VARIATIONS, "traces") and not options.tuned:
            frameworks.append(SAME_YAML)
    if case == "traces":
        config["sequence_len"] = 8192
    print(f"{case}:", file=sys.stderr)
    rounds = []
    for _ in range(options.rounds):
        runs = [
            iter_benchmark_progress(framework, config, rows, evaluate=case == "evaluation", axolotl=options.axolotl)
            for framework in frameworks
        ]
        # The traces run sequentially, because the frameworks would not fit in memory together.
        rounds.append([interleave_runs([run])[0] for run in runs] if case == "traces" else interleave_runs(runs))
    results = {
        name: sorted(runs, key=lambda run: run.tokens_per_second)[(len(runs) - 1) // 2]
        for name, runs in zip(frameworks, zip(*rounds, strict=True), strict=True)
    }
    packtrain_result = results["packtrain"]
    if packtrain_result.token_count != sum(len(row["input_ids"]) for row in rows):
        sys.exit(f"packtrain did not train every token of {case}")
    for name, peer_result in results.items():
        if peer_result.supervised_count != packtrain_result.supervised_count and name.startswith("axolotl"):
            print(f"{name} dropped examples of {case}, so its loss is not comparable", file=sys.stderr)
        elif abs(peer_result.loss / packtrain_result.loss - 1) > (2e-2 if config["bf16"] else 1e-4):
            sys.exit(f"the losses on {case} differ: {results}")
    return results


def get_fastest_peer(results: dict[str, Result]) -> Result:
    return max(
        (result for name, result in results.items() if name != "packtrain"), key=lambda result: result.tokens_per_second
    )


def print_report(results_by_case: dict[str, dict[str, Result]], peak_flops: float) -> None:
    names = list(dict.fromkeys(name for results in results_by_case.values() for name in results))
    ratios = {
        case: results["packtrain"].tokens_per_second / get_fastest_peer(results).tokens_per_second
        for case, results in results_by_case.items()
    }
    speeds = []
    details = []
    for case, results in results_by_case.items():
        packtrain_result = results["packtrain"]
        same_yaml_result = results.get(SAME_YAML)
        cells = [f"{results[name].tokens_per_second:,.0f}" if name in results else "" for name in names]
        same_yaml_speedup = (
            f"{packtrain_result.tokens_per_second / same_yaml_result.tokens_per_second:.2f}x"
            if same_yaml_result
            else ""
        )
        speeds.append(
            [
                case,
                f"{packtrain_result.token_count:,}",
                *cells,
                f"{ratios[case]:.2f}x",
                same_yaml_speedup,
                f"{packtrain_result.loss:.4f}",
            ]
        )
        if case not in VARIATIONS:
            details.append(
                [case, *(_format_details(results[name], peak_flops) if name in results else "" for name in names)]
            )
    print_table(["case", "tokens", *names, "over the best", "over the same YAML", "loss"], speeds)
    print(f"\nPeak GiB / seconds to step 1 / share of the matmul peak, {peak_flops / 1e9:.0f} GFLOP/s")
    print_table(["case", *names], details)
    if workload_ratios := [ratio for case, ratio in ratios.items() if case not in (*VARIATIONS, "traces")]:
        print(f"\nGeometric mean over the workloads: {statistics.geometric_mean(workload_ratios):.2f}x")


def _format_details(result: Result, peak_flops: float) -> str:
    utilization = count_base_model_flops(result) / result.seconds / peak_flops
    return f"{result.peak_bytes / 2**30:.1f} / {result.startup_seconds:.0f} / {utilization:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, help="a directory of NAME.jsonl files with input_ids and labels")
    parser.add_argument("--axolotl", default="", metavar="PYTHON", help="the interpreter that has axolotl")
    parser.add_argument("--traces", type=Path, help="a JSONL file with examples of up to 8,192 tokens")
    parser.add_argument("--only", nargs="+", metavar="CASE", help=f"workloads, traces, {', '.join(VARIATIONS)}")
    parser.add_argument("--varied", default="gsm8k", metavar="NAME", help="the workload that the variations use")
    parser.add_argument("--trl", nargs="*", default=["one row"], choices=["one row", "padding_free", "packing"])
    parser.add_argument("--tuned", action="store_true", help="run axolotl only with its tuned config")
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()

    peak_flops = measure_peak_flops("cpu", torch.float32, budget_seconds=3)
    default_cases = [*WORKLOADS, *VARIATIONS]
    if options.traces:
        default_cases.append("traces")
    cases = options.only or default_cases
    results_by_case = {case: run_case(case, options) for case in cases}
    print_report(results_by_case, peak_flops)
    if options.chart:
        workload_results = {case: results for case, results in results_by_case.items() if case not in VARIATIONS}
        bars = {
            case: {name: result.tokens_per_second for name, result in results.items()}
            for case, results in (workload_results or results_by_case).items()
        }
        options.chart.write_text(render_bar_chart(bars, "tokens per second"))


if __name__ == "__main__":
    main()
