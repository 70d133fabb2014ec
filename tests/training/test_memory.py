"""Tests the memory planner, and that computation which does not affect the loss is skipped."""

import re
import resource
import sys
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import packtrain
from packtrain.ops import linear
from packtrain.runtime import memory
from packtrain.training.execution import memory_planner
from packtrain.training.execution.executor import StepExecutor
from packtrain.training.execution.memory_planner import MemoryPlanner
from packtrain.training.trainer import PackTrainer
from tests import forks, processes, reference, tiny

LORA = {"adapter": "lora", "lora_target_linear": True, "lora_dropout": 0.1}


@pytest.fixture
def config(config, tmp_path):
    base_directory = tiny.make_model(tmp_path / "deep", num_hidden_layers=8)
    return config | LORA | {"base_model": base_directory, "batch_size": 6, "num_epochs": 2, "pack_tokens": 48}


@pytest.fixture
def set_available_memory(monkeypatch):
    def patch_available_memory(size):
        monkeypatch.setattr(memory, "get_available_bytes", lambda device, sharers: size)
        monkeypatch.setattr(memory_planner, "estimate_scratch_bytes", lambda spec, weights: 0)

    return patch_available_memory


def read_recomputed_layer_count(directory):
    return reference.read_run_record(directory)["recomputed_layers"]


def test_lower_memory_recomputes_more_layers_bit_exactly(config, tmp_path, set_available_memory):
    baseline_directory = packtrain.train(config)
    counts = []
    for size in (10**9, 900_000, 700_000, 0):
        set_available_memory(size)
        output_directory = packtrain.train(config, gradient_checkpointing=True, output_dir=tmp_path / str(size))
        reference.assert_same_run(baseline_directory, output_directory)
        counts.append(read_recomputed_layer_count(output_directory))
    assert counts == sorted(set(counts))
    assert (counts[0], counts[-1]) == (0, 8)


@pytest.mark.parametrize("mode", [False, "full"])
def test_estimate_bounds_worst_case_pack_allocation(config, tmp_path, monkeypatch, mode):
    """The reference is the profiler's record of every allocation."""
    tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(250))}] * 4)
    config |= {"sequence_len": 250, "pack_tokens": 1000, "share_prefixes": False, "gradient_checkpointing": mode}
    original_plan = memory_planner.MemoryPlanner.plan_recomputation
    ratios = []

    def measure_plan(self, executor, **kwargs):
        original_plan(self, executor, **kwargs)
        with executor.discard_gradients(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            executor.accumulate_gradients([self.pack_factory.create_pack(self.max_pack_tokens)], 0, ends_step=False)
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        peak = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()
        ratios.append(self.activation_budget.estimate_peak_bytes(self.max_pack_tokens, self.recomputed_layers) / peak)

    monkeypatch.setattr(memory_planner.MemoryPlanner, "plan_recomputation", measure_plan)
    # Force profiling, as happens near the memory limit, where the estimate matters.
    monkeypatch.setattr(memory_planner, "_SKIP_PROFILING_FACTOR", 10**9)
    packtrain.train(config, max_steps=1)
    assert 1 <= ratios[0] < 1.6


def inject_oom(monkeypatch, step, required_layer_count):
    """Raise an out-of-memory error in `step` while fewer than `required_layer_count` layers are recomputed.

    It is raised in the second pack, after the first has accumulated a gradient.
    """
    compute_logprobs = StepExecutor.compute_logprobs
    setup = PackTrainer.setup
    trainers = []

    def raise_oom(self, pack):
        has_gradients = any(weight.grad is not None for weight in self.model.parameters())
        if (
            has_gradients
            and trainers[-1].state.global_step + 1 == step
            and trainers[-1].memory_planner.recomputed_layers < required_layer_count
        ):
            raise torch.OutOfMemoryError("out of memory")
        return compute_logprobs(self, pack)

    monkeypatch.setattr(PackTrainer, "setup", lambda trainer: trainers.append(trainer) or setup(trainer))
    monkeypatch.setattr(StepExecutor, "compute_logprobs", raise_oom)


def test_step_is_retried_after_oom(config, tmp_path, monkeypatch, capfd):
    config["pack_tokens"] = 20
    baseline_directory = packtrain.train(config, output_dir=tmp_path / "plain")
    inject_oom(monkeypatch, step=3, required_layer_count=3)
    reference.assert_same_run(baseline_directory, packtrain.train(config, gradient_checkpointing=True))
    assert re.findall(r"Trying again with (\d) of 8", capfd.readouterr().err) == ["2", "4"]


@pytest.mark.parametrize(("mode", "suggestion"), [(False, "gradient_checkpointing: true"), (True, "adapter: qlora")])
def test_unrecoverable_oom_saves_checkpoint_and_suggests_fix(config, tmp_path, monkeypatch, mode, suggestion):
    config["pack_tokens"] = 20
    baseline_directory = packtrain.train(config, output_dir=tmp_path / "plain")
    with monkeypatch.context() as patch:
        inject_oom(patch, step=2, required_layer_count=99)
        with pytest.raises(packtrain.RunError, match=f"ran out of memory. Try {suggestion}.*checkpoint-1"):
            packtrain.train(config, gradient_checkpointing=mode)
    reference.assert_same_run(baseline_directory, packtrain.train(config, gradient_checkpointing="full"))


def test_model_without_gradient_checkpointing_support_is_rejected(config, monkeypatch):
    monkeypatch.setattr("transformers.LlamaPreTrainedModel.supports_gradient_checkpointing", False)
    with pytest.raises(packtrain.UserError, match="cannot recompute"):
        packtrain.train(config, gradient_checkpointing=True)


def cap_memory_at_planning():
    """Limit the process to 400 MB of further allocations once planning starts. This is a fork's `preexec_fn`."""
    original_plan = MemoryPlanner.plan_recomputation

    def plan_under_cap(*arguments, **kwargs):
        limit = psutil.Process().memory_info().data + 400_000_000
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        original_plan(*arguments, **kwargs)

    MemoryPlanner.plan_recomputation = plan_under_cap


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's RLIMIT_DATA")
def test_only_planned_run_succeeds_under_rlimit(config, tmp_path):
    """Without recomputation a pack's activations exceed 500 MB."""
    base_directory = tiny.make_model(
        tmp_path / "wide", num_hidden_layers=16, intermediate_size=2048, max_position_embeddings=2048
    )
    tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [7, 8, 9, 10] * 512}])
    config |= {"base_model": base_directory, "sequence_len": 2048, "pack_tokens": 2048, "gradient_checkpointing": False}
    config_path = processes.write_config(tmp_path / "config.yml", config)
    start_training = partial(forks.ForkedProcess, forks.TRAIN_MODULE, config_path, preexec_fn=cap_memory_at_planning)
    assert "ran out of memory. Try gradient_checkpointing: true" in start_training().wait_for_exit(1)
    assert not (tmp_path / "out/metrics.jsonl").exists() or not reference.read_metrics(tmp_path / "out")
    assert "Trying again" not in start_training("--gradient_checkpointing=true").wait_for_exit()
    assert 0 < read_recomputed_layer_count(tmp_path / "out") < 16


@pytest.mark.parametrize(
    ("membership", "files", "expected_bytes"),
    [
        ("0::/\n", {"memory.max": "900", "memory.stat": "anon 100\nfile 700\nfile_mapped 50\nshmem 10"}, [740]),
        ("0::/\n", {"memory.max": "max", "memory.stat": "anon 100"}, []),
        ("0::/job/step\n", {"job/memory.max": "500", "job/memory.stat": "anon 100"}, [400]),
        (
            "5:cpu:/a\n4:memory:/docker/a\n",
            {"memory/memory.limit_in_bytes": "800", "memory/memory.stat": "total_rss 1"},
            [799],
        ),
    ],
)
def test_cgroup_memory_limits_are_detected(tmp_path, membership, files, expected_bytes):
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{file_name}": content for file_name, content in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.list_cgroup_available_bytes(tmp_path) == expected_bytes


@pytest.mark.parametrize(("size", "is_suggested"), [(10**9, True), (1_500_000, False)])
def test_larger_pack_is_suggested_when_it_fits(config, tmp_path, set_available_memory, capfd, size, is_suggested):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * 40 + [fork] * 8} for fork in range(6, 12)])
    set_available_memory(size)
    packtrain.train(config, max_steps=1)
    # Each example computes 47 tokens in its own pack. One pack of all six computes 40 + 6 x 7.
    assert ("pack_tokens: 96 would fit, and would compute 71% fewer tokens" in capfd.readouterr().err) == is_suggested


def test_unsupervised_tokens_and_frozen_layers_skip_computation(config, tmp_path, monkeypatch):
    tiny.write_rows(
        tmp_path / "rows.jsonl", [{"input_ids": list(range(30)), "labels": [-100] * 20 + [20, 21, 22] + [-100] * 7}]
    )
    matmul_shapes = []
    original_apply = linear.apply_weight
    monkeypatch.setattr(
        linear,
        "apply_weight",
        lambda rows, weight, *rest: (
            matmul_shapes.append((len(rows), *weight.shape)) or original_apply(rows, weight, *rest)
        ),
    )
    accumulate = StepExecutor.accumulate_gradients
    monkeypatch.setattr(
        StepExecutor,
        "accumulate_gradients",
        lambda *args, **kwargs: matmul_shapes.clear() or accumulate(*args, **kwargs),
    )
    config |= {"lora_target_linear": False, "lora_target_modules": r".*\.[67]\.mlp\.up_proj", "lora_r": 2}
    packtrain.train(config, max_steps=1)
    mlp_row_counts = [rows for rows, *weight in matmul_shapes if sorted(weight) == [32, 64]]
    # The forward pass runs seven MLPs on 22 nodes and the last on 3. The backward pass covers the last MLP and one
    # projection of the previous one.
    assert mlp_row_counts == [22] * 21 + [3] * 3 + [3] * 3 + [22]
