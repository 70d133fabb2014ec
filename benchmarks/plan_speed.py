"""Times `build_schedule` on increasing numbers of examples, with lengths typical of instruction data."""

import resource
import time

import numpy as np
from harness import print_table

from packtrain.packing.schedule import build_schedule

rows = []
for example_count in (100_000, 1_000_000, 10_000_000):
    lengths = np.random.default_rng(0).lognormal(5.2, 0.7, example_count).astype(np.int64).clip(2, 2048)
    start_time = time.perf_counter()
    schedule = build_schedule(lengths, sequence_len=2048, rows_per_step=8, sample_packing=True, seed=0)
    rows.append([f"{example_count:,}", f"{time.perf_counter() - start_time:.2f}", f"{schedule.packing_efficiency:.5f}"])
    rows[-1].append(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f}")
print_table(["examples", "seconds", "packing efficiency", "peak MiB"], rows)
