"""The Trainer callback that times every contender of the GPU benchmark and profiles its last step."""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from transformers import TrainerCallback

ON_GPU = torch.cuda.is_available()


def write_json(name: str, content: Any) -> None:
    """Write `content` to the file `name` atomically, because the parent polls for that file."""
    Path(f"{name}.partial").write_text(json.dumps(content))
    Path(f"{name}.partial").replace(name)


def read_clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def pop_peak_bytes() -> int:
    """Return the peak of allocated device memory since the previous call; 0 on a CPU."""
    if not ON_GPU:
        return 0
    peak_bytes = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak_bytes


class StepTimer(TrainerCallback):
    """Records `steps_per_case` steps for each of `cases` in CASE.json, then one profiled step in profile.json.

    A step lasts from one log of the loss to the next, so it includes data loading, the update and logging. The process
    exits after the profile, before any model is saved. `get_details` returns contender-specific fields for the record.
    """

    def __init__(self, cases: list[str], steps_per_case: int, get_details: Callable[[], dict[str, Any]]) -> None:
        self.cases = list(cases)
        self.steps_per_case = steps_per_case
        self.get_details = get_details
        self.token_count = 0
        """A peer's input tokens in the current step. packtrain logs its own count."""
        self._steps: list[dict[str, float]] = []
        self._profiler = profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU])

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._load_peak_bytes = pop_peak_bytes()
        self._start_time = read_clock()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" not in logs:
            return
        seconds = read_clock() - self._start_time
        if not self.cases:
            self._profiler.stop()
            write_json("profile.json", {"wall_ms": 1e3 * seconds, **summarize_profile(self._profiler)})
            sys.stdout.flush()
            os._exit(0)
        tokens = logs.get("tokens", self.token_count)
        computed_tokens = logs.get("computed_tokens", tokens)
        self._steps.append({"seconds": seconds, "loss": logs["loss"], "tokens": tokens, "computed": computed_tokens})
        self.token_count = 0
        if len(self._steps) == self.steps_per_case:
            memory = {"peak_bytes": pop_peak_bytes(), "load_peak_bytes": self._load_peak_bytes}
            write_json(f"{self.cases.pop(0)}.json", {"steps": self._steps, **memory, "details": self.get_details()})
            self._steps = []
            if not self.cases:
                # Tracing slows later launches too, so it starts after the process's last timed step.
                self._profiler.start()
        self._start_time = read_clock()


def summarize_profile(profiler: profile) -> dict[str, Any]:
    """Sum the durations of the device's kernels and copies by name, or those of the operators on a CPU."""
    device_type = DeviceType.CUDA if ON_GPU else DeviceType.CPU
    # Unlike `key_averages`, the raw events need no call tree, which takes seconds to build.
    events = [
        event
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == device_type and not event.is_user_annotation()
    ]
    durations: Counter[str] = Counter()
    counts = Counter(event.name() for event in events)
    busy_ns = 0
    previous_end_ns = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        durations[event.name()] += event.duration_ns()
        end_ns = max(event.start_ns() + event.duration_ns(), previous_end_ns)
        busy_ns += end_ns - max(event.start_ns(), previous_end_ns)
        previous_end_ns = end_ns
    kernels = [{"name": name, "ms": total / 1e6, "count": counts[name]} for name, total in durations.most_common()]
    return {"busy_ms": busy_ns / 1e6, "launch_count": len(events), "kernels": kernels}
