"""Measures peak memory above the loaded weights with every layer recomputed, as docs/benchmarks.md describes."""

import argparse

import numpy as np
from harness import print_table
from race import BASE_CONFIG, run_benchmark

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--axolotl", default="", metavar="PYTHON", help="the interpreter that has axolotl")
parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 8192])
parser.add_argument("--alone", action="store_true", help="run only packtrain")
options = parser.parse_args()

peers = []
if not options.alone:
    peers.append("TRL, one row")
    if options.axolotl:
        peers.append("axolotl, tuned")
table = []
for length in options.lengths:
    ids = np.random.default_rng(0).integers(9, 9999, length).tolist()
    rows = [{"input_ids": ids, "labels": ids}]
    config = BASE_CONFIG | {"sequence_len": length, "gradient_accumulation_steps": 1, "gradient_checkpointing": "full"}
    results = [run_benchmark(framework, config, rows, axolotl=options.axolotl) for framework in ("packtrain", *peers)]
    sizes = [(result.peak_bytes - result.loaded_bytes) / 2**20 for result in results]
    packtrain_mib, *peer_mib = sizes
    cells = [f"{size:,.0f} MiB" for size in sizes]
    table.append([f"{length:,}", *cells, f"{packtrain_mib / min(peer_mib):.2f}" if peer_mib else ""])
print_table(["tokens", "packtrain", *peers, "over the lowest peer"], table)
