"""Tests full runs with the default kernels in the device's default precision: bf16 on a GPU and fp32 on a CPU."""

import os
from itertools import product

import pytest
import torch
import triton
from transformers import BitsAndBytesConfig

import packtrain
from packtrain.training.execution.executor import StepExecutor
from tests import processes, reference, tiny
from tests.devices import DEVICE, HAS_GPU, needs_gpu
from tests.training import test_strategies

LORA = {"adapter": "lora", "lora_target_linear": True}
QLORA = LORA | {"adapter": "qlora"}
MODEL_CONFIG = {
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 64,
    "initializer_range": 0.05,
}
FAMILIES = {
    "qwen3": {},
    "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
    "gpt_oss": {"sliding_window": 40, "num_local_experts": 2, "num_experts_per_tok": 2},
}
TOKEN_REPEAT_COUNT = 6 if HAS_GPU else 1
# On a GPU, each example spans several attention tiles.
ROWS = [
    {key: [token for token in ids for _ in range(TOKEN_REPEAT_COUNT)] for key, ids in row.items()}
    for row in tiny.make_shared_prefix_rows()
]
# `scripts/gpu --rehearse` sets this variable to run the GPU code in Triton's interpreter.
KERNEL_BACKEND = os.environ.get("PACKTRAIN_TEST_BACKEND", "auto")


@pytest.fixture
def config(config, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    return config | {
        "base_model": tiny.make_model(tmp_path / "base", "qwen3", **MODEL_CONFIG),
        "batch_size": 12,
        "num_epochs": 2,
        "bf16": HAS_GPU,
        "sequence_len": 48 * TOKEN_REPEAT_COUNT,
        "pack_tokens": 70 * TOKEN_REPEAT_COUNT,
        "kernel_backend": KERNEL_BACKEND,
    }


def assert_fast_paths(output_directory, is_fused=True):
    paths = reference.read_run_record(output_directory)["fast_paths"]
    expected = {"shared_prefixes", "chunked_head", "lean_last_layer"}
    if HAS_GPU or KERNEL_BACKEND == "triton":
        expected |= {"triton_kernels", "fused_layers"} if is_fused else {"triton_kernels"}
    assert {name for name, path in paths.items() if path["used"]} >= expected, paths


def flatten_update(model, initial_weights):
    return torch.cat(
        [(weight - initial_weights[name]).flatten() for name, weight in reference.copy_trainable_weights(model).items()]
    )


def check_update(config, train=packtrain.train):
    """Assert that the update's error against fp32 is at most twice that of stock transformers in the same precision."""
    base_directory = config["base_model"]
    output_directory = config["output_dir"]
    load_options = {}
    if config.get("adapter") == "qlora":
        if HAS_GPU:
            # The reference must quantize the values that a bf16 run loads.
            reference.load_reference_model(base_directory).bfloat16().save_pretrained(base_directory)
        load_options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    initial_adapter = config.get("adapter") and packtrain.train(
        config, learning_rate=0, max_steps=1, output_dir=output_directory + "-0"
    )
    updates = []
    for is_bf16 in sorted({False, HAS_GPU}):
        reference_model = reference.load_reference_model(
            base_directory, initial_adapter, device_map=DEVICE, **load_options
        )
        initial_weights = reference.copy_trainable_weights(reference_model)
        for _ in range(2):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=is_bf16, cache_enabled=False):
                reference.train_with_sgd(reference_model, [ROWS], config["learning_rate"])
        updates.append(flatten_update(reference_model, initial_weights))
    train(config)
    actual = flatten_update(
        reference.load_reference_model(base_directory, output_directory)
        if initial_adapter
        else reference.load_reference_model(output_directory),
        initial_weights,
    )
    error, reference_error = (
        float((tensor - updates[0]).norm() / updates[0].norm()) for tensor in (actual, updates[-1])
    )
    print(f"relative error against fp32: {error:.2g}, and stock transformers' {reference_error:.2g}")
    # Under autocast the stock model keeps its residual stream in fp32, which a model loaded in bf16 does not.
    assert error <= max(2 * reference_error, 1e-4)


@pytest.mark.parametrize("overrides", [{"master_weights": True}, LORA], ids=["all weights", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_update_matches_reference(config, tmp_path, family, overrides):
    config |= overrides | {"base_model": tiny.make_model(tmp_path / family, family, **MODEL_CONFIG | FAMILIES[family])}
    check_update(config)
    assert_fast_paths(config["output_dir"])


@pytest.mark.parametrize("mode", ["full", "offload"])
def test_activation_checkpointing_matches_reference(config, mode):
    check_update(config | LORA | {"gradient_checkpointing": mode})
    assert reference.read_run_record(config["output_dir"])["recomputed_layers"] == 3


def test_qlora_matches_reference(config):
    check_update(config | QLORA)
    assert_fast_paths(config["output_dir"])


@pytest.mark.parametrize("overrides", [{}, LORA | {"lora_dropout": 0.1}, QLORA, LORA | {"rl": "dpo"}], ids=str)
def test_resume_is_bit_exact(config, tmp_path, overrides):
    config |= overrides | {"optimizer": "adamw_torch_fused", "learning_rate": 1e-3, "max_grad_norm": 1, "num_epochs": 3}
    if "rl" in overrides:
        config["datasets"] = [{"path": tiny.write_rows(tmp_path / "pairs.jsonl", tiny.make_shared_prefix_pairs())}]
    output_directory = packtrain.train(config)
    assert_fast_paths(output_directory)
    losses = [line["loss"] for line in reference.read_metrics(output_directory)]
    assert losses[-1] < losses[0]
    resumed_directory = packtrain.train(
        config, output_dir=tmp_path / "resumed", resume_from_checkpoint=output_directory / "checkpoint-1"
    )
    reference.assert_identical_weights(output_directory, resumed_directory)
    assert [line["loss"] for line in reference.read_metrics(resumed_directory)] == losses[1:]


def test_evaluation_and_inference_use_the_trained_adapter(config):
    config |= LORA | {"test_datasets": [config["datasets"][0] | {"split": "train"}], "learning_rate": 1.0}
    config["dataset_exact_deduplication"] = False
    output_directory = packtrain.train(config, eval_table_size=1, eval_max_new_tokens=2)
    reference_model = reference.load_reference_model(config["base_model"], output_directory, device_map=DEVICE)
    initial_loss, *_, final_loss = (line["eval_loss"] for line in reference.read_metrics(output_directory, "eval_loss"))
    assert final_loss == pytest.approx(
        reference.compute_mean_loss(reference_model, ROWS).item(), abs=(initial_loss - final_loss) / 20
    )

    tokenizer = tiny.make_tokenizer()
    session = packtrain.inference(config, max_new_tokens=1, temperature=0)
    prompt = tokenizer("the user asks")["input_ids"]
    (answer,) = session.generation_engine.generate_completions([prompt], session.sampling_params)
    logits = reference_model(input_ids=torch.tensor([prompt], device=DEVICE)).logits[0, -1]
    assert answer.text in [tokenizer.decode(token) for token in (logits > logits.max() - 0.05).nonzero()]


@pytest.mark.slow
@pytest.mark.skipif(not HAS_GPU and KERNEL_BACKEND == "auto", reason="test_engines.py covers the CPU's kernels")
@pytest.mark.parametrize(
    ("engine", "adapter"), [*product(["zero2", "zero3", "fsdp"], [None, "lora"]), ("fsdp", "qlora")]
)
def test_sharded_strategy_matches_reference(config, tmp_path, engine, adapter):
    """A GPU uses one rank. A CPU needs two, because accelerate starts no engine for a single CPU process."""
    rank_count = 1 if HAS_GPU else 2
    settings = {"fsdp_config": {"fsdp_version": 2}} if engine == "fsdp" else test_strategies.STRATEGIES[engine]

    def train_distributed(config):
        path = processes.write_config(tmp_path / "config.yml", config | settings | {"batch_size": 12 // rank_count})
        environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        processes.run_command(
            *processes.build_launcher_command("torchrun", rank_count), "-m", "tests.rank_worker", path, env=environment
        )

    check_update(config | {None: {}, "lora": LORA, "qlora": QLORA}[adapter], train_distributed)
    assert reference.read_run_record(config["output_dir"])["engine"] == ("fsdp" if engine == "fsdp" else "deepspeed")
    assert_fast_paths(config["output_dir"], is_fused=engine == "zero2")


@needs_gpu
@pytest.mark.parametrize("kernel_backend", ["auto", "torch"])
def test_fp16_trains_with_and_without_triton(config, kernel_backend):
    """GPUs older than Ampere also use the `torch` backend."""
    # The initial loss scale overflows this model's gradients, so steps are skipped until it has decreased.
    output_directory = packtrain.train(
        config | LORA, bf16=False, fp16=True, num_epochs=20, kernel_backend=kernel_backend
    )
    assert reference.read_run_record(output_directory)["fast_paths"]["fused_layers"]["used"] == (
        kernel_backend == "auto"
    )
    losses = [line["loss"] for line in reference.read_metrics(output_directory)]
    expected = reference.compute_mean_loss(reference.load_reference_model(config["base_model"]), ROWS).item()
    assert losses[0] == pytest.approx(expected, 1e-2)
    assert losses[-1] < losses[0] - 0.01


@needs_gpu
def test_steps_do_not_synchronize_or_recompile(config, monkeypatch):
    accumulate = StepExecutor.accumulate_gradients
    compiled_kernels = []
    pack_counts = []

    def accumulate_without_sync(self, packs, weight, ends_step, **kwargs):
        if ends_step:
            pack_counts.append(len(packs))
            monkeypatch.setattr(
                triton.knobs.runtime, "jit_cache_hook", lambda repr, **others: compiled_kernels.append(repr)
            )
            torch.cuda.set_sync_debug_mode("error")
        try:
            return accumulate(self, packs, weight, ends_step=ends_step, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(StepExecutor, "accumulate_gradients", accumulate_without_sync)
    del config["pack_tokens"]
    output_directory = packtrain.train(
        config | LORA, lora_dropout=0.1, micro_batch_size=1, batch_size=5, val_set_size=1
    )
    assert compiled_kernels == []
    assert set(pack_counts) == {1}
    assert reference.read_run_record(output_directory)["config"]["pack_tokens"] == 16384
