"""Runs benchmark commands in child processes and prints result tables."""

import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

NO_TELEMETRY = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_MODE": "disabled",
}


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    peak_bytes: int
    stdout: str


def run_process(command: Sequence[str | Path], directory: Path) -> ProcessResult:
    return interleave_runs([iter_process_progress(command, directory, int)])[0]


def interleave_runs[T](runs: Sequence[Generator[int, None, T]]) -> list[T]:
    """Advance the generators in `runs` to completion, and return their return values.

    Each generator yields its progress, and the one with the least progress is resumed next, so that a temporary
    slowdown of the machine affects all runs equally.
    """
    progress = dict.fromkeys(runs, -1)
    results = {}
    with ExitStack() as cleanup:
        for run in runs:
            cleanup.enter_context(closing(run))
        while progress:
            next_run = min(progress, key=progress.__getitem__)
            try:
                progress[next_run] = next(next_run)
            except StopIteration as stop_iteration:
                results[next_run] = stop_iteration.value
                del progress[next_run]
    return [results[run] for run in runs]


def iter_process_progress(
    command: Sequence[str | Path], directory: Path, get_progress: Callable[[], int]
) -> Generator[int, None, ProcessResult]:
    """Run `command` in `directory`, and yield `get_progress()` whenever the process suspends itself with SIGSTOP."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=os.environ | NO_TELEMETRY, stdout=stdout, stderr=stderr)
        try:
            while os.WIFSTOPPED((wait_result := os.wait4(process.pid, os.WUNTRACED))[1]):
                yield get_progress()
                os.kill(process.pid, signal.SIGCONT)
        except BaseException:
            process.kill()
            raise
        _, status, usage = wait_result
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{stderr.read()[-3000:]}")
        return ProcessResult(seconds, usage.ru_maxrss * 1024, stdout.read())


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{platform.machine()}, {os.cpu_count()} cores\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
