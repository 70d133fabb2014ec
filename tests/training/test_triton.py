"""Compares fp32 runs on the Triton kernels with stock transformers. Without a GPU, they use Triton's interpreter."""

import os
from importlib import import_module

import pytest
import torch
from transformers import BitsAndBytesConfig

import packtrain
from packtrain.ops import dispatch
from tests import families, reference
from tests.devices import DEVICE, HAS_GPU
from tests.objectives import test_preference
from tests.parity import ROWS, assert_matches_reference

LORA = {"adapter": "lora", "lora_target_linear": True, "lora_r": 4, "lora_alpha": 16}
ALL_FAST_PATHS = {"triton_kernels", "fused_layers", "shared_prefixes", "chunked_head", "lean_last_layer"}
# QLoRA and DPO have no family-specific code, so each runs on one family unless this variable is set.
RUN_ALL_FAMILIES = "PACKTRAIN_ALL_FAMILIES" in os.environ
FAMILIES = ["Llama", "Qwen2", "Qwen3", "Mistral", "Gemma 2", "Gemma 3", "gpt-oss"]


@pytest.fixture
def config(config):
    """Return a config with two steps, because a new adapter's A matrix has no gradient in the first."""
    return config | {"kernel_backend": "triton", "batch_size": 12, "num_epochs": 2, "pack_tokens": 128}


@pytest.mark.parametrize("overrides", [{}, LORA], ids=["all weights", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_update_matches_reference(config, tmp_path, family, overrides):
    """The models have few heads, because the interpreter is slow. The tests below cover several head groups."""
    base_directory = families.make_family_model(tmp_path / "base", family, num_attention_heads=2, num_key_value_heads=1)
    config |= overrides | {"base_model": base_directory, "num_epochs": 2 if overrides else 1}
    assert assert_matches_reference(config, [ROWS] * config["num_epochs"]) >= ALL_FAST_PATHS, read_fast_paths(config)


def read_fast_paths(config):
    return reference.read_run_record(config["output_dir"])["fast_paths"]


@pytest.mark.parametrize("family", FAMILIES if RUN_ALL_FAMILIES else ["Qwen2"])
def test_qlora_update_matches_reference(config, tmp_path, family):
    config |= LORA | {"adapter": "qlora", "gradient_checkpointing": "full"}
    config["base_model"] = families.make_family_model(tmp_path / "base", family)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.float32}
    quantization = BitsAndBytesConfig(load_in_4bit=True, **options)
    fast_paths = assert_matches_reference(config, [ROWS] * 2, quantization_config=quantization, device_map=DEVICE)
    assert fast_paths >= ALL_FAST_PATHS, read_fast_paths(config)


@pytest.mark.parametrize("family", FAMILIES if RUN_ALL_FAMILIES else ["Gemma 2"])
def test_dpo_update_matches_reference(config, tmp_path, family):
    config |= {
        "base_model": families.make_family_model(tmp_path / "base", family),
        "learning_rate": 0.02,
        "num_epochs": 1,
    }
    test_preference.assert_matches_reference(
        test_preference.add_preference_dataset(config, {"rl": "dpo", "rl_beta": 0.3}, tmp_path)
    )
    assert {name for name, path in read_fast_paths(config).items() if path["used"]} >= ALL_FAST_PATHS


def test_family_without_fused_layer_uses_per_module_kernels(config, tmp_path):
    config |= LORA | {"base_model": families.make_family_model(tmp_path / "base", "OLMo 2"), "pack_tokens": 70}
    assert assert_matches_reference(config, [ROWS] * 2) >= ALL_FAST_PATHS - {"fused_layers"}, read_fast_paths(config)
    assert read_fast_paths(config)["fused_layers"]["reason"] == "Olmo2DecoderLayer has no fused version"


def test_recomputation_reproduces_dropout_masks(config, tmp_path):
    config |= LORA | {"lora_dropout": 0.3, "lora_target_linear": False, "lora_target_modules": ["q_proj", "down_proj"]}
    recomputed_directory = packtrain.train(config, gradient_checkpointing="full", output_dir=tmp_path / "recomputed")
    reference.assert_identical_weights(packtrain.train(config), recomputed_directory)
    assert read_fast_paths(config)["fused_layers"]["used"], read_fast_paths(config)


def skew_backward(function):
    """Return `function.backward` with its gradients scaled by 1.02, which only a gradient comparison detects."""
    backward = function.backward
    return staticmethod(
        lambda *args: tuple(gradient if gradient is None else 1.02 * gradient for gradient in backward(*args))
    )


def raise_compile_error(*args, **options):
    raise OSError("no C compiler")


def test_probe_replaces_only_failing_kernels(config, monkeypatch, capfd):
    attention = import_module("packtrain.ops.triton.attention.autograd")
    for function in (attention._Attention, attention._RopeAttention):
        monkeypatch.setattr(function, "backward", skew_backward(function))
    monkeypatch.setattr("packtrain.ops.triton.logprobs.launch_kernel", raise_compile_error)
    assert assert_matches_reference(config | LORA, [ROWS] * 2) >= ALL_FAST_PATHS - {"triton_kernels", "fused_layers"}
    paths = read_fast_paths(config)
    attention_reason, lm_head_reason = paths["triton_kernels"]["reason"].split("; ")
    assert attention_reason.startswith("triton.attention fell back to PyTorch: gradients differ")
    assert lm_head_reason == "triton.logprobs fell back to PyTorch: the probe raised OSError: no C compiler"
    assert paths["fused_layers"] == {"used": False, "reason": "requires the triton.attention kernel"}
    assert "no C compiler" in capfd.readouterr().err


@pytest.mark.skipif(HAS_GPU, reason="the CPU's kernels do not run on a GPU")
@pytest.mark.parametrize("failure_mode", ["does not compile", "wrong gradient"])
def test_probe_replaces_failing_cpu_kernels(config, monkeypatch, failure_mode):
    monkeypatch.setattr(dispatch, "_HAS_AVX512", True)
    if failure_mode == "does not compile":
        monkeypatch.setattr("packtrain.ops.cpu.launch.compile_kernel", raise_compile_error)
    else:
        rowwise = import_module("packtrain.ops.cpu.rowwise")
        monkeypatch.setattr(
            rowwise,
            "compute_cpu_rms_norm_gradient",
            lambda *args, run=rowwise.compute_cpu_rms_norm_gradient: 1.02 * run(*args),
        )
    config |= LORA | {"kernel_backend": "auto"}
    assert assert_matches_reference(config, [ROWS] * 2) >= {"shared_prefixes", "chunked_head", "fused_lora"}
    reason = read_fast_paths(config)["cpu_kernels"]["reason"]
    assert "cpu.rms_norm fell back" in reason
    assert ("cpu.attention fell back" in reason) == (failure_mode == "does not compile")
    assert packtrain.inference(config, max_new_tokens=2).ask("the user").tokens


def test_probe_restores_original_modules_on_mismatch(config, monkeypatch):
    monkeypatch.setattr(
        "packtrain.model.patches.modules.apply_rms_norm", lambda inputs, weight, *others: inputs * weight
    )
    config |= LORA | {"kernel_backend": "torch"}
    assert assert_matches_reference(config, [ROWS] * 2) >= {"shared_prefixes", "chunked_head"}
    assert not read_fast_paths(config)["fast_modules"]["used"]
