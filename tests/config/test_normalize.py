"""A config resolves to the expected settings on each kind of hardware and launch topology."""

from pathlib import Path

import pytest
import torch

from packtrain import UserError, check
from packtrain.cli.launcher import LaunchArguments, build_torchrun_arguments
from packtrain.config.normalize import Topology, normalize_config
from packtrain.model.quantization import build_quantization_kwargs
from packtrain.runtime.device import detect_topology
from packtrain.training.strategies import DistributedStrategy, create_strategy

CPU = Topology("cpu")
BF16_CPU = Topology("cpu", has_native_bf16=True)
MAC = Topology("mps")
T4 = Topology("cuda")
H100 = Topology("cuda", has_native_bf16=True, device_count=2)
RANK_3_OF_4 = Topology("cuda", has_native_bf16=True, device_count=2, world_size=4, rank=3, local_rank=1)


def resolve_spec(topology, **overrides):
    return normalize_config(check({"base_model": "m", "datasets": [{"path": "d"}], **overrides}), topology)


@pytest.mark.parametrize(
    ("topology", "overrides", "expected"),
    [
        (
            CPU,
            {},
            {"micro_batch_size": 1, "gradient_accumulation_steps": 1, "uses_ddp": False, "device_map": {"": "cpu"}},
        ),
        (CPU, {"batch_size": 8, "micro_batch_size": 2}, {"gradient_accumulation_steps": 4, "rows_per_step": 8}),
        (CPU, {"batch_size": 8, "gradient_accumulation_steps": 2}, {"micro_batch_size": 4}),
        (CPU, {"batch_size": 8}, {"micro_batch_size": 1, "gradient_accumulation_steps": 8}),
        (RANK_3_OF_4, {"batch_size": 6}, {"rows_per_step": 24, "uses_ddp": True, "device_map": {"": "cuda:1"}}),
        (H100, {}, {"device": "cuda:0", "device_map": {"": "cuda:0"}, "strategy": "single"}),
        (H100, {"device_map": "auto"}, {"device_map": "auto"}),
        (H100, {"micro_batch_size": 8}, {"pack_tokens": 4096, "eval_pack_tokens": 4096}),
        (H100, {"eval_batch_size": 4}, {"pack_tokens": 512, "eval_pack_tokens": 2048}),
        (CPU, {"micro_batch_size": 8}, {"pack_tokens": 2048}),
        (CPU, {"micro_batch_size": 8, "sequence_len": 8192}, {"pack_tokens": 8192}),
        (CPU, {"pack_tokens": 9000}, {"pack_tokens": 9000}),
        (CPU, {}, {"precision": "fp32", "uses_stochastic_rounding": False}),
        (MAC, {}, {"precision": "fp32", "device": "mps"}),
        (BF16_CPU, {}, {"precision": "bf16", "weight_precision": "bf16", "uses_stochastic_rounding": True}),
        (
            H100,
            {"master_weights": True},
            {"precision": "bf16", "weight_precision": "fp32", "uses_stochastic_rounding": False},
        ),
        (H100, {"adapter": "lora"}, {"weight_precision": "bf16", "uses_stochastic_rounding": False}),
        (H100, {"bf16": False}, {"precision": "fp32"}),
        (CPU, {"fp16": True}, {"precision": "fp32"}),
        (H100, {"fp16": True}, {"precision": "fp16"}),
        (T4, {}, {"precision": "fp16", "weight_precision": "fp32"}),
        (T4, {"adapter": "qlora"}, {"precision": "fp16", "weight_precision": "fp16"}),
        (RANK_3_OF_4, {"adapter": "qlora"}, {"device_map": {"": "cuda:1"}, "strategy": "ddp"}),
        (RANK_3_OF_4, {"deepspeed": "zero2.json"}, {"device_map": {"": "cuda:1"}, "zero_stage": 2, "uses_ddp": False}),
        (
            RANK_3_OF_4,
            {"deepspeed": "deepspeed/zero3_bf16.json"},
            {"device_map": None, "uses_stochastic_rounding": False},
        ),
        (RANK_3_OF_4, {"fsdp": ["full_shard", "auto_wrap"]}, {"device_map": None, "strategy": "fsdp"}),
        (RANK_3_OF_4, {"fsdp_config": {}, "adapter": "qlora"}, {"device_map": {"": "cuda:1"}, "strategy": "fsdp"}),
        (T4, {"deepspeed": "zero1.json"}, {"precision": "fp16", "weight_precision": "fp16", "strategy": "deepspeed"}),
        (T4, {"fp16": False}, {"precision": "fp32"}),
    ],
)
def test_normalize_resolves_settings_for_topology(topology, overrides, expected):
    resolved = resolve_spec(topology, **overrides)
    assert {name: getattr(resolved, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("topology", "overrides", "message"),
    [
        (T4, {"bf16": True}, "does not support bf16"),
        (T4, {"deepspeed": "zero3_bf16.json"}, "bf16.enabled is True in the DeepSpeed config, but this run uses False"),
        (H100, {"deepspeed": {"train_micro_batch_size_per_gpu": 4}}, "train_micro_batch_size_per_gpu is 4 .* uses 1"),
        (RANK_3_OF_4, {"deepspeed": {"train_batch_size": 2}}, "train_batch_size is 2 .* uses 4"),
        (H100, {"deepspeed": "zero3.json", "adapter": "qlora"}, "cannot shard quantized"),
        (H100, {"deepspeed": "elsewhere/zero2.json"}, "no such file. The bundled configs are zero1.json"),
        (H100, {"deepspeed": "zero2.json", "fsdp": ["full_shard"]}, "both set"),
        (H100, {"fsdp_config": {"fsdp_ofload_params": True}}, 'Did you mean "offload_params"'),
        (H100, {"fsdp_config": {}, "optimizer": "adamw_bnb_8bit"}, "cannot update parameters that FSDP shards"),
        (RANK_3_OF_4, {"device_map": "auto"}, "4 processes were launched"),
        (Topology("cuda", world_size=2, rank=1, local_rank=1), {}, "has no GPU"),
    ],
)
def test_normalize_rejects_invalid_settings(topology, overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_spec(topology, **overrides)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("deepspeed_configs/*.json")), ids=lambda path: path.name
)
def test_bundled_deepspeed_configs_resolve_by_name(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_spec(RANK_3_OF_4, deepspeed=f"deepspeed_configs/{path.name}").zero_stage == int(path.name[4])


@pytest.mark.parametrize(
    ("name", "difference"), [("zero1.json", ""), ("zero2.json", "zero2_cpuoffload.json"), ("zero3.json", "more GPU")]
)
def test_fallback_to_bundled_deepspeed_config_is_logged(name, difference, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    resolve_spec(H100, deepspeed=name)
    notice = capsys.readouterr().err
    assert f"deepspeed_configs/{name} is used" in notice and difference in notice
    assert ("Unlike axolotl's" in notice) == bool(difference)
    Path(name).write_text('{"zero_optimization": {"stage": 0}}')
    assert resolve_spec(H100, deepspeed=name).zero_stage == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"fsdp": ["shard_grad_op", "offload"]}, ("SHARD_GRAD_OP", False, True)),
        (
            {
                "fsdp": ["full_shard"],
                "fsdp_config": {"fsdp_sharding_strategy": "HYBRID_SHARD", "fsdp_use_orig_params": False},
            },
            ("HYBRID_SHARD", True, False),
        ),
        (
            {"fsdp_version": 2, "fsdp_config": {"reshard_after_forward": False, "offload_params": True}},
            ("FULL_SHARD", False, True),
        ),
    ],
)
def test_fsdp1_and_fsdp2_keys_resolve_to_settings(overrides, expected):
    settings = resolve_spec(H100, **overrides).config.resolved_fsdp_config
    assert (settings.sharding_strategy, settings.reshard_after_forward, settings.offload_params) == expected


@pytest.mark.parametrize(
    ("gpu_count", "environment", "expected_device"),
    [
        (
            2,
            {"ACCELERATE_USE_CPU": "false", "ACCELERATE_USE_FSDP": "false", "ACCELERATE_USE_DEEPSPEED": "False"},
            "cuda:0",
        ),
        (2, {"ACCELERATE_USE_CPU": "true"}, "cpu"),
        (2, {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}, "cuda:1"),
        # torch renumbers the devices in CUDA_VISIBLE_DEVICES from 0.
        (1, {"CUDA_VISIBLE_DEVICES": "3"}, "cuda:0"),
        (0, {"CUDA_VISIBLE_DEVICES": ""}, "cpu"),
    ],
)
def test_launcher_environment_selects_device(monkeypatch, gpu_count, environment, expected_device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device_index: (9, 0))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    resolved = resolve_spec(detect_topology())
    assert resolved.device_map == {"": expected_device}
    assert type(create_strategy(resolved, dist_context=None)) is DistributedStrategy


@pytest.mark.parametrize(
    ("launch_arguments", "overrides", "gpu_count", "expected_ranks_per_node"),
    [
        (LaunchArguments(), {}, 8, 8),
        (LaunchArguments(), {}, 1, None),
        (LaunchArguments(num_processes=1), {}, 2, None),
        (LaunchArguments(), {"device_map": "auto"}, 2, None),
        (LaunchArguments(num_machines=2, main_process_ip="127.0.0.1"), {}, 4, 4),
        (LaunchArguments(num_processes=4, num_machines=2, main_process_ip="127.0.0.1"), {}, 4, 2),
    ],
)
def test_train_launches_one_rank_per_gpu(launch_arguments, overrides, gpu_count, expected_ranks_per_node):
    arguments = build_torchrun_arguments(launch_arguments, resolve_spec(H100, **overrides).config, gpu_count)
    assert (arguments and arguments[2]) == (expected_ranks_per_node and f"--nproc_per_node={expected_ranks_per_node}")


@pytest.mark.parametrize(
    ("launch_arguments", "message"),
    [
        (LaunchArguments(num_processes=3, num_machines=2), "--num_processes 3 should be a multiple of"),
        (LaunchArguments(num_machines=2, machine_rank=2), "--machine_rank 2 should be less than --num_machines 2"),
        (LaunchArguments(num_machines=2), "--num_machines 2 requires --main_process_ip"),
    ],
)
def test_inconsistent_launch_flags_are_rejected(launch_arguments, message):
    with pytest.raises(UserError, match=message):
        build_torchrun_arguments(launch_arguments, resolve_spec(H100).config, gpu_count=2)


def test_dora_on_4_bit_weights_is_rejected_under_fsdp():
    with pytest.raises(UserError, match="peft_use_dora: DoRA cannot read 4-bit weights"):
        build_quantization_kwargs(
            resolve_spec(H100, adapter="qlora", peft_use_dora=True, fsdp=True), None, torch.bfloat16
        )
