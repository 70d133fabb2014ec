"""Tests the estimates of `packtrain plan`, which need only a model's config."""

from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

import packtrain
from packtrain.config.normalize import Topology, normalize_config
from packtrain.config.schema.root import Config
from packtrain.data.prepare import prepare_data
from packtrain.model.statistics import FlopCounter, estimate_activation_profile
from packtrain.planning.run_estimate import resolve_pack_tokens
from packtrain.planning.schedule import build_training_schedule
from packtrain.runtime import memory
from packtrain.training import launch
from packtrain.training.execution import memory_planner
from tests import reference, tiny

# These are the published model shapes. No weights are needed.
MODEL_SHAPES = {
    "OpenLLaMA-3B": ("llama", 3200, 8640, 26, 32, 32),
    "0.5B": ("qwen3", 1024, 3072, 28, 16, 8),
    "Mistral-7B": ("mistral", 4096, 14336, 32, 32, 8),
}
LORA = {"adapter": "lora", "lora_target_linear": True}


@pytest.fixture
def make_model_config(config, tmp_path):
    def make_model_config(name, length):
        family, *sizes = MODEL_SHAPES[name]
        size_keys = (
            "hidden_size",
            "intermediate_size",
            "num_hidden_layers",
            "num_attention_heads",
            "num_key_value_heads",
        )
        AutoConfig.for_model(family, vocab_size=32000, **dict(zip(size_keys, sizes, strict=True))).save_pretrained(
            tmp_path / name
        )
        tiny.make_tokenizer().save_pretrained(tmp_path / name)
        rows = [{"input_ids": [token_id] * length} for token_id in range(16)]
        data = {"datasets": [{"path": tiny.write_rows(tmp_path / "long.jsonl", rows)}], "sequence_len": length}
        recipe = {"bf16": True, "optimizer": "adamw_bnb_8bit", "gradient_checkpointing": True}
        return config | data | recipe | {"base_model": str(tmp_path / name)}

    return make_model_config


def test_estimates_match_observed_runs_on_24gb_gpus(make_model_config):
    small_config = make_model_config("OpenLLaMA-3B", 1024)
    estimate = packtrain.plan(small_config, gpus=1, gpu_memory="24GB")
    assert not estimate.shortages
    assert estimate.device_memory["weights"] == 2 * 3_426_473_600
    assert not packtrain.plan(small_config, gpus=2, gpu_memory="24GB", deepspeed="zero2.json").shortages
    assert packtrain.plan(small_config, gpus=2, gpu_memory="24GB", deepspeed="zero1.json").shortages
    large_config = make_model_config("Mistral-7B", 8192)
    for gpus in (1, 6, 64):
        assert packtrain.plan(large_config, gpus=gpus, gpu_memory=24).shortages == ["device memory"]


@pytest.mark.parametrize(
    ("name", "gpu_memory", "overrides", "expected"),
    [
        ("0.5B", 80, {}, 16384),
        ("0.5B", 16, {}, 4096),
        ("Mistral-7B", 80, {}, 8192),
        ("Mistral-7B", 24, {}, 1024),
        ("Mistral-7B", 80, {"micro_batch_size": 12}, 12288),
        ("0.5B", 80, {"pack_tokens": 1500}, 1500),
    ],
)
def test_pack_size_grows_within_gpu_memory(make_model_config, name, gpu_memory, overrides, expected):
    config = make_model_config(name, 1024) | LORA | {"gradient_accumulation_steps": 16} | overrides
    estimate = packtrain.plan(config, gpus=1, gpu_memory=gpu_memory)
    assert (estimate.pack_tokens, estimate.recomputed_layers, estimate.shortages) == (expected, 0, [])


@pytest.mark.parametrize(
    ("changes", "expected"), [({}, 2048), ({"pack_tokens": 1 << 20}, 16384), ({"micro_batch_size": 2}, 16384)]
)
def test_resumed_run_keeps_its_pack_size_if_it_fits(make_model_config, monkeypatch, changes, expected):
    monkeypatch.setattr(memory, "get_capacity_bytes", lambda device: 80 << 30)
    config = Config.model_validate(make_model_config("0.5B", 1024) | LORA)
    spec = normalize_config(config, Topology("cuda", True))
    data = prepare_data(config)
    record = {"device": "cuda:0", "config": {"micro_batch_size": 1, "pack_tokens": 2048} | changes}
    assert resolve_pack_tokens(spec, data, build_training_schedule(spec, data.train), record).pack_tokens == expected


def test_each_suggestion_fits_in_memory(make_model_config):
    config = make_model_config("Mistral-7B", 8192)
    hardware = {"gpus": 8, "gpu_memory": "24GB", "host_memory": "124GB"}
    suggestions = packtrain.plan(config, **hardware).suggestions
    assert {"deepspeed": "zero3.json"} in suggestions and len(suggestions) > 1
    for overrides in suggestions:
        assert not packtrain.plan(config | overrides, **hardware).shortages
    offload_estimate = packtrain.plan(
        config, optimizer="adamw_torch", deepspeed="zero3_bf16_cpuoffload_all.json", **hardware
    )
    assert offload_estimate.shortages == ["host memory"]


def test_suggestion_unsets_conflicting_keys(make_model_config):
    config = make_model_config("Mistral-7B", 1024) | LORA | {"load_in_8bit": True}
    (overrides, *_) = packtrain.plan(config, gpus=1, gpu_memory=8).suggestions
    assert overrides == {"adapter": "qlora", "lora_target_linear": True, "load_in_8bit": None}


def test_train_rejects_oversized_model_before_loading_weights(make_model_config, monkeypatch):
    monkeypatch.setattr(memory, "get_capacity_bytes", lambda device: 20 << 30)
    monkeypatch.setattr(launch, "compute_initial_digest", lambda config: pytest.fail("the weights were asked for"))
    with pytest.raises(packtrain.UserError, match=r"(?s)the limit is 20\.0 GiB.*adapter: lora"):
        packtrain.train(make_model_config("Mistral-7B", 512))


@pytest.mark.parametrize("overrides", [{}, LORA, LORA | {"adapter": "qlora"}, {"family": "qwen3"}], ids=str)
def test_estimates_match_measured_memory_and_disk(config, tmp_path, monkeypatch, overrides):
    overrides = dict(overrides)
    shape = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": 4}
    config |= {"base_model": tiny.make_model(tmp_path / "wide", overrides.pop("family", "llama"), **shape)} | overrides
    config |= {"optimizer": "adamw_torch", "max_steps": 1}
    plan = memory_planner.MemoryPlanner.plan_recomputation
    measurements = []

    def record_plan(self, executor, **kwargs):
        plan(self, executor, **kwargs)
        weights = sum(weight.nbytes for weight in self.model.parameters())
        measurements.extend(
            [
                self.activation_budget.activation_profile.layer_saved_bytes[1],
                estimate_activation_profile(self.model, 4).layer_saved_bytes[1],
                weights,
            ]
        )

    monkeypatch.setattr(memory_planner.MemoryPlanner, "plan_recomputation", record_plan)
    estimate = packtrain.plan(config)
    output_directory = packtrain.train(config)
    assert measurements[1] == pytest.approx(measurements[0], rel=0.15)
    assert estimate.device_memory["weights"] == pytest.approx(measurements[2], rel=0.04)
    file_sizes = [
        path.stat().st_size for path in Path(output_directory).rglob("*") if path.suffix in (".safetensors", ".pt")
    ]
    assert estimate.disk == pytest.approx(sum(file_sizes), rel=0.05)
    assert 0 < reference.read_metrics(output_directory)[0]["flop_utilisation"] < 1


def test_flop_estimate_matches_torch_flop_counter(tiny_llama):
    model = reference.load_reference_model(tiny_llama)
    length = 40
    with FlopCounterMode(display=False) as flop_counter:
        model(torch.zeros(1, length, dtype=torch.long)).logits.sum().backward()
    # Eager attention scores every pair of tokens.
    assert FlopCounter.from_model(model).count_training_flops(length, length, length**2) == pytest.approx(
        flop_counter.get_total_flops(), rel=0.01
    )


def test_plan_rejects_non_numeric_gpu_memory(config):
    with pytest.raises(packtrain.UserError, match=r'^gpu_memory: "lots" should be a number above 0, such as 24GB'):
        packtrain.plan(config, gpus=2, gpu_memory="lots")


def test_8bit_optimizer_state_matches_estimate(config, tmp_path):
    config |= {"base_model": tiny.make_model(tmp_path / "wordy", vocab_size=20_000), "optimizer": "adamw_8bit"}
    optimizer_path = packtrain.train(config, max_steps=1, bf16=True) / "checkpoint-1/optimizer.pt"
    predicted = packtrain.plan(config, bf16=True, gpu_memory="24GB").device_memory["optimizer"]
    assert predicted == pytest.approx(optimizer_path.stat().st_size, rel=0.05)
