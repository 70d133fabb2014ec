"""Computes, checks and formats the results of the GPU benchmark."""

import re
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from gpu_cases import PEERS, SHAPES
from gpu_jobs import Job

_REQUIRED_GPU_PATHS = ("triton_kernels", "fused_layers")
# This tolerance is relative. With random weights it detects only large errors; the tests check the gradient.
_LOSS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Result:
    case: str
    contender: str
    tokens_per_second: float
    """The median over the timed steps."""
    step_ms: list[float]
    warmup_seconds: float
    peak_gib: float
    load_peak_gib: float
    loss: float
    computed_fraction: float
    details: dict[str, Any]
    errors: list[str]


def build_result(job: Job, case: str, record: dict[str, Any], *, on_gpu: bool) -> Result:
    """Compute and validate the result of `case` from the `record` that `StepTimer` wrote."""
    steps = record["steps"]
    warmup_steps = SHAPES[job.shape].warmup_steps
    timed_steps = steps[warmup_steps:]
    details = dict(record["details"])
    fast_paths = details.pop("fast_paths", {})
    errors = [
        f"{name} was not used: {path['reason']}"
        for name, path in fast_paths.items()
        if on_gpu and name in _REQUIRED_GPU_PATHS and not path["used"]
    ]
    if fast_paths:
        details["fast_paths"] = ",".join(name for name, path in fast_paths.items() if path["used"])
    token_counts = [step["tokens"] for step in steps]
    if token_counts != job.get_token_counts(case):
        errors.append(f"tokens per step were {token_counts}, expected {job.get_token_counts(case)}")
    return Result(
        case=f"{job.shape}:{case}",
        contender=job.contender,
        tokens_per_second=median(step["tokens"] / step["seconds"] for step in timed_steps),
        step_ms=[1e3 * step["seconds"] for step in timed_steps],
        warmup_seconds=sum(step["seconds"] for step in steps[:warmup_steps]),
        peak_gib=record["peak_bytes"] / 2**30,
        load_peak_gib=record["load_peak_bytes"] / 2**30,
        loss=fmean(step["loss"] for step in steps),
        computed_fraction=sum(step["computed"] for step in steps) / sum(token_counts),
        details=details,
        errors=errors,
    )


def find_errors(results: list[Result]) -> list[str]:
    errors = [f"{result.case} {result.contender}: {error}" for result in results for error in result.errors]
    for case in dict.fromkeys(result.case for result in results):
        losses = {result.contender: result.loss for result in results if result.case == case}
        mean_loss = fmean(losses.values())
        if not all(abs(loss - mean_loss) <= _LOSS_TOLERANCE * mean_loss for loss in losses.values()):
            errors.append(f"{case}: the losses differ from their mean by more than {_LOSS_TOLERANCE:.1%}: {losses}")
    return errors


def format_result(result: Result) -> str:
    details = " ".join(f"{key}={value}" for key, value in result.details.items())
    return (
        f"{result.case} {result.contender}: {result.tokens_per_second:,.0f} tokens/s, loss {result.loss:.4f}, "
        f"warm-up {result.warmup_seconds:.1f} s, peak {result.peak_gib:.2f} GiB (loading {result.load_peak_gib:.2f})\n"
        f"    step ms: {' '.join(f'{ms:.0f}' for ms in result.step_ms)}\n"
        f"    computed {result.computed_fraction:.0%} of the tokens; {details}"
    ) + "".join(f"\n    error: {error}" for error in result.errors)


def format_profile(profile: dict[str, Any], kernel_count: int) -> str:
    lines = [
        f"device busy {profile['busy_ms']:.1f} ms of {profile['wall_ms']:.1f} ms, {profile['launch_count']:,} launches"
    ]
    for kernel in profile["kernels"][:kernel_count]:
        name = re.sub(r"^void |\(anonymous namespace\)::|\b(at|native|c10|std)::", "", kernel["name"])
        lines.append(f"{kernel['ms']:10.2f} ms {kernel['count']:5}x {name[:90]}")
    return "\n".join(lines)


def format_table(results: list[Result]) -> str:
    """Format a Markdown table, with each result's ratio to the faster peer of its case."""
    header = ["case", "contender", "tokens/s", "to faster peer", "warm-up s", "peak GiB", "loss"]
    rows = [header, ["---"] * len(header)]
    for case in dict.fromkeys(result.case for result in results):
        case_results = [result for result in results if result.case == case]
        peer_speeds = [result.tokens_per_second for result in case_results if result.contender in PEERS]
        for result in case_results:
            ratio = f"{result.tokens_per_second / max(peer_speeds):.2f}x" if peer_speeds else ""
            cells = f"{result.warmup_seconds:.1f}", f"{result.peak_gib:.2f}", f"{result.loss:.4f}"
            rows.append([case, result.contender, f"{result.tokens_per_second:,.0f}", ratio, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
