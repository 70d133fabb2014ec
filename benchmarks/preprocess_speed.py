"""Compares `packtrain preprocess` with the tokenizer alone and with axolotl, as docs/benchmarks.md describes."""

import argparse
import json
import random
import shutil
import string
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from harness import ProcessResult, print_table, run_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKTRAIN = Path(sys.executable).with_name("packtrain")


def write_rows(source: Path, target: Path, row_count: int) -> None:
    """Write `row_count` rows to `target` by cycling through the rows of `source`.

    Every twentieth word gets a random suffix, so that the repetition does not inflate cache hit rates.
    """
    text = source.read_text()
    rows = json.loads(text) if source.suffix == ".json" else [json.loads(line) for line in text.splitlines()]
    rng = random.Random(0)

    def perturb_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(perturb_value, value))
        if isinstance(value, dict):
            return {key: child if key == "role" else perturb_value(child) for key, child in value.items()}
        words = value.split(" ")
        for index in range(rng.randrange(20), len(words) if value else 0, 20):
            words[index] += "".join(rng.choices(string.ascii_lowercase, k=4))
        return " ".join(words)

    with target.open("w") as file:
        file.writelines(json.dumps(perturb_value(row)) + "\n" for row in islice(cycle(rows), row_count))


def time_tokenizer(export_path: Path) -> float:
    """Return the seconds that `encode_batch_fast` takes on the decoded rows of `export_path`, excluding I/O."""
    from transformers import AutoTokenizer

    backend = AutoTokenizer.from_pretrained(MODEL).backend_tokenizer
    seconds = 0.0
    with export_path.open() as rows:
        while batch := [json.loads(row)["input_ids"] for row in islice(rows, 4096)]:
            texts = backend.decode_batch(batch, skip_special_tokens=False)
            start_time = time.perf_counter()
            backend.encode_batch_fast(texts, add_special_tokens=False)
            seconds += time.perf_counter() - start_time
    return seconds


def run_uncached(command: list[str | Path], directory: Path) -> ProcessResult:
    shutil.rmtree(directory / "prepared", ignore_errors=True)
    return run_process(command, directory)


def measure_format(dataset_type: str, source: Path, options: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        config = {
            "base_model": MODEL,
            "datasets": [{"path": "rows.jsonl", "type": dataset_type}],
            "dataset_prepared_path": "prepared",
            "sequence_len": 2048,
            "excess_length_strategy": "drop",
            "micro_batch_size": 1,
            "gradient_accumulation_steps": 1,
            "learning_rate": 0.001,
        }
        (directory / "config.yml").write_text(json.dumps(config))
        write_rows(source, directory / "rows.jsonl", options.rows)
        command = [PACKTRAIN, "preprocess", "config.yml"]
        axolotl_command = [options.axolotl, "-m", "axolotl.cli.preprocess", "config.yml", "--download=False"]
        commands = [axolotl_command, command] if options.axolotl else [command]
        rounds = [[run_uncached(arguments, directory) for arguments in commands] for _ in range(options.rounds)]
        *peer_results, packtrain_result = (
            min(runs, key=lambda result: result.seconds) for runs in zip(*rounds, strict=True)
        )
        cached_result = run_process(command, directory)
        run_process([*command, "--export", "export.jsonl"], directory)
        tokenizer_seconds = float(
            run_process([sys.executable, Path(__file__).resolve(), "--bare", "export.jsonl"], directory).stdout
        )
        row = [
            dataset_type,
            f"{packtrain_result.seconds:.1f} s, {packtrain_result.peak_bytes / 2**20:.0f} MiB",
            f"{cached_result.seconds:.1f} s",
        ]
        row.append(f"{tokenizer_seconds:.1f} s ({packtrain_result.seconds / tokenizer_seconds:.2f}x)")
        row += [
            f"{peer_result.seconds:.1f} s ({peer_result.seconds / packtrain_result.seconds:.1f}x slower)"
            for peer_result in peer_results
        ]
        if options.tenfold:
            content = (directory / "rows.jsonl").read_bytes()
            with (directory / "rows.jsonl").open("ab") as file:
                file.writelines([content] * 9)
            del content
            large_result = run_uncached(command, directory)
            row.append(f"{large_result.seconds:.1f} s, {large_result.peak_bytes / 2**20:.0f} MiB")
        print(row, file=sys.stderr)
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alpaca", type=Path, help="a JSON or JSONL file of Alpaca rows")
    parser.add_argument("--chat", type=Path, help="a JSON or JSONL file of OpenAI messages")
    parser.add_argument("--axolotl", type=Path, help="the interpreter that has axolotl")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=1, help="runs per command; the fastest is reported")
    parser.add_argument("--tenfold", action="store_true", help="also run packtrain on ten times the rows")
    parser.add_argument("--bare", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare:
        print(time_tokenizer(options.bare))
        return
    sources = {"alpaca": options.alpaca, "chat_template": options.chat}
    header = ["format", "packtrain", "cached", "bare tokenizer"]
    if options.axolotl:
        header.append("axolotl")
    if options.tenfold:
        header.append("ten times the rows")
    print_table(
        header, [measure_format(dataset_type, source, options) for dataset_type, source in sources.items() if source]
    )


if __name__ == "__main__":
    main()
