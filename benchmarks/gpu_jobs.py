"""Turns the selected cases and contenders into jobs, one per process of the GPU benchmark."""

import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from gpu_cases import BASE_CONFIG, SHAPES, VARIANTS
from gpu_workloads import Example, load_examples, plan_steps

PRECOMPILE_LAYER_COUNT = 2


@dataclass(frozen=True)
class Job:
    """What one process trains: `steps_per_case` steps for each of `cases` in turn, then one step to profile."""

    contender: str
    shape: str
    cases: list[str]
    """Keys of `VARIANTS`."""
    config: dict[str, Any]
    steps_per_case: int
    steps: list[list[Example]]
    dataset: list[Example]
    """packtrain's input, from which it plans `steps` itself."""
    pack_count: int
    """A peer's initial number of packs per step."""

    @property
    def name(self) -> str:
        return f"{self.shape}:{','.join(self.cases)} {self.contender}"

    def get_token_counts(self, case: str) -> list[int]:
        start = self.cases.index(case) * self.steps_per_case
        steps = self.steps[start : start + self.steps_per_case]
        return [sum(len(example["input_ids"]) for example in step) for step in steps]


@dataclass(frozen=True)
class JobBuilder:
    model_directory: Path
    corpus_directory: Path | None
    packtrain_overrides: dict[str, Any]
    on_gpu: bool
    timed_steps: int | None
    pack_count: int

    def build_jobs(self, selection: list[tuple[str, str, str]]) -> list[Job]:
        """Return the jobs for (shape, case, contender) triples. A peer's cases with equal configs share one job."""
        jobs: dict[tuple[str, ...], Job] = {}
        for shape, case, contender in selection:
            steps_per_case = SHAPES[shape].warmup_steps + (self.timed_steps or SHAPES[shape].timed_steps)
            job = self._build_job(shape, case, contender, steps_per_case, {})
            key = (contender, case if contender == "packtrain" else "", _get_kernel_key(job))
            if previous := jobs.get(key):
                job = replace(previous, cases=[*previous.cases, case], steps=previous.steps[:-1] + job.steps)
            jobs[key] = job
        return list(jobs.values())

    def build_precompile_jobs(self, jobs: list[Job]) -> list[Job]:
        """Return short jobs on truncated models, which fit on the device together and compile the kernels of `jobs`."""
        precompile_jobs = {}
        for job in jobs:
            overrides = {"base_model": f"{job.config['base_model']}-truncated", "gradient_accumulation_steps": 1}
            key = (job.contender, _get_kernel_key(job))
            if key not in precompile_jobs:
                precompile_jobs[key] = self._build_job(job.shape, job.cases[0], job.contender, 2, overrides)
        return list(precompile_jobs.values())

    def _build_job(self, shape: str, case: str, contender: str, steps_per_case: int, overrides: dict[str, Any]) -> Job:
        variant = VARIANTS[case]
        config = BASE_CONFIG | variant.overrides
        config |= {
            "base_model": str(self.model_directory / shape),
            "bf16": self.on_gpu,
            "max_steps": steps_per_case + 1,
            "output_dir": "output",
            "dataset_prepared_path": "prepared",
        }
        if contender == "packtrain":
            config |= self.packtrain_overrides
        config = {key: value for key, value in (config | overrides).items() if value is not None}
        examples = _load_cached_examples(
            self.corpus_directory, variant.workload, SHAPES[shape].model_config["vocab_size"]
        )
        dataset, steps = plan_steps(examples, config, steps_per_case + 1)
        return Job(contender, shape, [case], config, steps_per_case, steps, dataset, self.pack_count)


_load_cached_examples = cache(load_examples)


def _get_kernel_key(job: Job) -> str:
    """Return a key that is equal for jobs that load the same model and compile the same kernels."""
    return json.dumps(job.config | {"share_prefixes": None}, sort_keys=True)
