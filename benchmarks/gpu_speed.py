"""Compares packtrain with Unsloth and TRL with Liger on one GPU, offline, with random-weight models of real shapes.

Unsloth needs older libraries than packtrain. Give it an environment with --unsloth-python, or set UNSLOTH_PYTHONPATH.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from gpu_cases import CONTENDERS, DEFAULT_VARIANTS, SHAPES, VARIANTS
from gpu_jobs import JobBuilder
from gpu_report import find_errors, format_table
from gpu_scheduler import Scheduler

_SHARED_MEMORY = Path("/dev/shm")
_MODEL_BYTES = 24 << 30


def parse_case(text: str) -> list[tuple[str, str]]:
    shape, _, cases = text.partition(":")
    if shape not in SHAPES:
        raise argparse.ArgumentTypeError(f"unknown shape {shape!r}; choose from {', '.join(SHAPES)}")
    names = cases.split(",") if cases else DEFAULT_VARIANTS[shape]
    if unknown := [name for name in names if name not in VARIANTS]:
        raise argparse.ArgumentTypeError(f"unknown case {unknown[0]!r}; choose from {', '.join(VARIANTS)}")
    return [(shape, name) for name in names]


def parse_contenders(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in CONTENDERS]:
        raise argparse.ArgumentTypeError(f"unknown contender {unknown[0]!r}; choose from {', '.join(CONTENDERS)}")
    return text.split(",")


def parse_override(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return key, json.loads(value)
    except json.JSONDecodeError:
        return key, value


def parse_count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", type=parse_case, metavar="SHAPE[:CASE,...]", help=f"of {[*SHAPES]} and {[*VARIANTS]}")
    add("--contenders", type=parse_contenders, metavar="NAME,...", help=f"of {[*CONTENDERS]}")
    add("--peer-cases", default="", metavar="CASE,...", help="run the peers on these too, such as dropout")
    add("--set", type=parse_override, action="append", default=[], metavar="KEY=VALUE", help="a packtrain config key")
    add("--data", type=Path, default=os.environ.get("PACKTRAIN_CORPUS") or None, help="holds workloads/NAME.jsonl")
    add("--steps", type=parse_count, help="timed steps per case")
    add("--peer-packs", type=parse_count, default=1, help="packs per step; doubled until they fit in memory")
    add("--timeout", type=parse_count, default=120, help="seconds per contender and stage")
    add("--precompile", action=argparse.BooleanOptionalAction, help="fill the kernel caches concurrently first")
    add("--unsloth-python", default=sys.executable, help="the interpreter that has Unsloth")
    add("--rehearse", action="store_true", help="run a tiny shape on the CPU, without Unsloth")
    return parser


def select_runs(arguments: argparse.Namespace) -> list[tuple[str, str, str]]:
    """Return the distinct (shape, case, contender) triples that `arguments` select."""
    default_shapes = ["tiny"] if arguments.rehearse else ["qwen3-0.6b", "llama3-8b"]
    contenders = arguments.contenders or (["packtrain", "trl"] if arguments.rehearse else CONTENDERS)
    runs = []
    for cases in arguments.cases or map(parse_case, default_shapes):
        for shape, case in cases:
            adds_peers = case in arguments.peer_cases.split(",")
            allowed = CONTENDERS if adds_peers else VARIANTS[case].default_contenders
            runs += [(shape, case, contender) for contender in contenders if contender in allowed]
    return list(dict.fromkeys(runs))


def get_gpu_name() -> str | None:
    """Return the first GPU's name from nvidia-smi, so that this process needs neither torch nor a CUDA context."""
    if not shutil.which("nvidia-smi"):
        return None
    query = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return None if query.returncode else query.stdout.partition("\n")[0]


def main() -> None:
    parser = build_parser()
    arguments = parser.parse_args()
    on_gpu = not arguments.rehearse
    peer_cases = [name for name, variant in VARIANTS.items() if variant.supports_peers]
    if not set(filter(None, arguments.peer_cases.split(","))) <= set(peer_cases):
        parser.error(f"--peer-cases is {arguments.peer_cases!r}; choose from {', '.join(peer_cases)}")
    if not (runs := select_runs(arguments)):
        parser.error("no selected contender runs a selected case; see --peer-cases")
    if not (device_name := get_gpu_name() if on_gpu else "CPU rehearsal"):
        parser.error("nvidia-smi finds no GPU; pass --rehearse to run on the CPU")
    if on_gpu and not arguments.data:
        parser.error("pass --data or set PACKTRAIN_CORPUS")
    if arguments.data and not (arguments.data / "workloads").is_dir():
        parser.error(f"--data is {arguments.data}, which has no workloads directory")

    fits_in_memory = _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free > _MODEL_BYTES
    with (
        tempfile.TemporaryDirectory(dir=_SHARED_MEMORY if fits_in_memory else None) as model_directory,
        tempfile.TemporaryDirectory() as directory,
        Scheduler(
            Path(directory), on_gpu=on_gpu, timeout=arguments.timeout, unsloth_python=arguments.unsloth_python
        ) as scheduler,
    ):
        builder = JobBuilder(
            Path(model_directory), arguments.data, dict(arguments.set), on_gpu, arguments.steps, arguments.peer_packs
        )
        jobs = builder.build_jobs(runs)
        should_precompile = arguments.precompile
        if should_precompile is None:
            should_precompile = on_gpu and len(jobs) > 1
        scheduler.run_jobs(jobs, builder.build_precompile_jobs(jobs) if should_precompile else [])
    print(f"\n{device_name}\n\n{format_table(scheduler.results)}", flush=True)
    if errors := scheduler.errors + find_errors(scheduler.results):
        sys.exit("\n".join(f"error: {error}" for error in errors))


if __name__ == "__main__":
    main()
