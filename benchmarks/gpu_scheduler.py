"""Starts all processes of the GPU benchmark, then gives each contender exclusive use of the device for its steps."""

import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from gpu_cases import SHAPES
from gpu_jobs import PRECOMPILE_LAYER_COUNT, Job
from gpu_process import ChildProcess
from gpu_report import Result, build_result, format_profile, format_result
from harness import NO_TELEMETRY

_SCRIPT_DIRECTORY = Path(__file__).resolve().parent
_LOG_TAIL_CHARACTERS = 3500


class Scheduler(ExitStack):
    """Collects `results` and `errors`. Leaving the context stops every process that is still running."""

    def __init__(self, directory: Path, *, on_gpu: bool, timeout: float, unsloth_python: str) -> None:
        super().__init__()
        self.directory = directory
        self.on_gpu = on_gpu
        self.timeout = timeout
        self.unsloth_python = unsloth_python
        self.results: list[Result] = []
        self.errors: list[str] = []
        self._start_time = time.monotonic()

    def run_jobs(self, jobs: list[Job], precompile_jobs: list[Job]) -> None:
        writer = self._start_model_writer(jobs, precompile_jobs)
        compilers = [(job, self._start_contender(job)) for job in precompile_jobs]
        contenders = [(job, self._start_contender(job)) for job in jobs]
        deadline = self._get_deadline()
        for job, process in compilers:
            writer.wait_for_path(job.config["base_model"], deadline)
            process.release_barriers(2)
        writer.wait_for_exit(deadline)
        if not self._check_process("writing the models", writer):
            return
        self._log_message("wrote the models")
        deadline = self._get_deadline()
        for job, process in compilers:
            process.wait_for_path(f"{job.cases[0]}.json", deadline)
            # The timed job can still succeed, for example if the device ran out of memory here.
            if process.error:
                self._log_message(
                    f"precompiling {job.name}: {process.error}\n{process.read_log()[-_LOG_TAIL_CHARACTERS:]}"
                )
            else:
                self._log_message(f"precompiled {job.name}")
            process.kill_process_group()
        deadline = self._get_deadline()
        for _, process in contenders:
            process.wait_for_path("imported", deadline)
        for shape in dict.fromkeys(job.shape for job in jobs):
            self._run_shape(shape, [(job, process) for job, process in contenders if job.shape == shape])

    def _run_shape(self, shape: str, contenders: list[tuple[Job, ChildProcess]]) -> None:
        if SHAPES[shape].loads_concurrently:
            deadline = self._get_deadline()
            for _, process in contenders:
                process.release_barriers()
            for _, process in contenders:
                process.wait_for_path("loaded", deadline)
            self._log_message(f"loaded {shape}")
        for job, process in contenders:
            process.release_barriers(1 if SHAPES[shape].loads_concurrently else 2)
            self._collect_results(job, process)

    def _collect_results(self, job: Job, process: ChildProcess) -> None:
        deadline = self._get_deadline()
        for case in job.cases:
            record_path = process.directory / f"{case}.json"
            process.wait_for_path(record_path, deadline)
            if record_path.exists():
                self.results.append(build_result(job, case, json.loads(record_path.read_text()), on_gpu=self.on_gpu))
                self._log_message(format_result(self.results[-1]))
        process.wait_for_exit(deadline)
        profile_path = process.directory / "profile.json"
        if not profile_path.exists():
            process.error = process.error or "exited before its last step"
        if self._check_process(job.name, process):
            profile = format_profile(json.loads(profile_path.read_text()), 25 if job.contender == "packtrain" else 8)
            self._log_message(f"{job.shape}:{job.cases[-1]} {job.contender}, profiled step: {profile}")

    def _start_model_writer(self, jobs: list[Job], precompile_jobs: list[Job]) -> ChildProcess:
        truncation = {"num_hidden_layers": PRECOMPILE_LAYER_COUNT}
        models = {job.config["base_model"]: SHAPES[job.shape].model_config | truncation for job in precompile_jobs}
        models |= {job.config["base_model"]: SHAPES[job.shape].model_config for job in jobs}
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        (directory / "models.json").write_text(json.dumps(models))
        return self._start_process([sys.executable, _SCRIPT_DIRECTORY / "gpu_models.py", "models.json"], directory, {})

    def _start_contender(self, job: Job) -> ChildProcess:
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        (directory / "job.json").write_text(json.dumps(vars(job)))
        python = sys.executable
        environment = {}
        if job.contender == "trl":
            # Unsloth sets this itself. Without it, a nearly full device stalls in the allocator.
            environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        if job.contender == "unsloth":
            python = self.unsloth_python
            environment["PYTHONPATH"] = os.environ.get("UNSLOTH_PYTHONPATH", "")
        return self._start_process([python, _SCRIPT_DIRECTORY / "gpu_contender.py"], directory, environment)

    def _start_process(self, command: list[str | Path], directory: Path, overrides: dict[str, str]) -> ChildProcess:
        first_device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        environment = os.environ | NO_TELEMETRY
        environment |= {
            "CUDA_VISIBLE_DEVICES": first_device if self.on_gpu else "",
            "HF_HUB_OFFLINE": "1",
            "UNSLOTH_DISABLE_STATISTICS": "1",
            "PYTHONUNBUFFERED": "1",
            # A pool of compile workers per process would compete with the timed contender for the CPU.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        if not self.on_gpu:
            environment["OMP_NUM_THREADS"] = "1"
        process = ChildProcess(command, directory, environment | overrides)
        self.callback(process.kill_process_group)
        return process

    def _check_process(self, name: str, process: ChildProcess) -> bool:
        """Return whether `process` succeeded. Otherwise record its error and print the end of its log."""
        if process.error:
            self.errors.append(f"{name}: {process.error}")
            self._log_message(f"{self.errors[-1]}\n{process.read_log()[-_LOG_TAIL_CHARACTERS:]}")
        return not process.error

    def _get_deadline(self) -> float:
        return time.monotonic() + self.timeout

    def _log_message(self, message: str) -> None:
        print(f"[{time.monotonic() - self._start_time:4.0f} s] {message}", flush=True)
