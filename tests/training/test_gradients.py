"""Compares end-to-end weight updates with those of stock transformers, run on one example at a time."""

import itertools

import numpy as np
import pytest
from transformers import BitsAndBytesConfig

from packtrain.ops import dispatch, matmul
from packtrain.ops.cpu import winograd
from packtrain.packing.schedule import build_schedule
from tests import reference, tiny
from tests.parity import ROWS, assert_matches_reference

pytestmark = pytest.mark.multithreaded

LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}


def list_scheduled_steps(config, rows_per_step, rows=ROWS):
    schedule = build_schedule(
        np.array([len(row["input_ids"]) for row in rows]),
        sequence_len=config["sequence_len"],
        rows_per_step=rows_per_step,
        sample_packing=config.get("sample_packing", False),
        seed=42,
        num_epochs=config.get("num_epochs", 1),
    )
    return [[rows[index] for index in schedule.get_step_indices(step)] for step in range(schedule.total_steps)]


@pytest.mark.parametrize(("lora", "packing", "sharing", "recompute"), list(itertools.product([False, True], repeat=4)))
def test_all_option_combinations_match_reference_update(config, lora, packing, sharing, recompute):
    rows_per_step = 4 if packing else 8
    config |= {
        **(LORA if lora else {}),
        "sample_packing": packing,
        "share_prefixes": sharing,
        "gradient_checkpointing": recompute and "full",
        "micro_batch_size": rows_per_step,
        "num_epochs": 2,
    }
    fast_paths = assert_matches_reference(config, list_scheduled_steps(config, rows_per_step))
    assert fast_paths >= {"segment_attention", "chunked_head"}
    assert ("shared_prefixes" in fast_paths, "fused_lora" in fast_paths) == (sharing, lora)
    lines = reference.read_metrics(config["output_dir"])
    unshared_token_count = 2 * sum(
        max(index for index, label in enumerate(row["labels"]) if label != -100) for row in ROWS
    )
    assert (sum(line["computed_tokens"] for line in lines) < unshared_token_count) == sharing


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "batch_options",
    [
        {"micro_batch_size": 12},
        {"micro_batch_size": 1, "gradient_accumulation_steps": 12},
        {"micro_batch_size": 3, "batch_size": 12},
        {"batch_size": 12, "pack_tokens": 1},
        {"batch_size": 12, "pack_tokens": 35},
    ],
    ids=str,
)
def test_micro_batch_partition_does_not_change_update(config, lora, batch_options):
    """Each step contains the whole dataset, so the reference does not depend on the batch schedule."""
    assert_matches_reference(config | batch_options | (LORA if lora else {}) | {"num_epochs": 3}, [ROWS] * 3)


def test_tied_embeddings_and_biases_match_reference(config, tmp_path):
    base_directory = tiny.make_model(tmp_path / "tied", tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    assert_matches_reference(config | {"base_model": base_directory, "batch_size": 12, "num_epochs": 2}, [ROWS] * 2)


@pytest.mark.parametrize("lora", [False, True])
def test_winograd_matmul_matches_reference_update(config, tmp_path, monkeypatch, lora):
    calls = []
    original_product = winograd.compute_winograd_product
    monkeypatch.setattr(dispatch, "_HAS_AVX512", True)
    monkeypatch.setattr(matmul, "_has_dedicated_adders", lambda: True)
    monkeypatch.setattr(winograd, "compute_winograd_product", lambda *args: calls.append(1) or original_product(*args))
    base_directory = tiny.make_model(
        tmp_path / "wide", hidden_size=64, head_dim=32, mlp_bias=True, initializer_range=0.1
    )
    config |= {"base_model": base_directory, "micro_batch_size": 12, "num_epochs": 2} | (LORA if lora else {})
    assert_matches_reference(config, [ROWS] * 2)
    assert len(calls) > 30


def test_lora_on_layer_subset_and_lm_head_matches_reference(config):
    config |= {"adapter": "lora", "lora_target_modules": ["v_proj", "lm_head"], "batch_size": 12, "num_epochs": 2}
    assert "chunked_head" not in assert_matches_reference(config, [ROWS] * 2)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_lora_matches_bitsandbytes(config, bits):
    quantization_config = BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    # Adapting only some modules also covers quantized layers without LoRA.
    config |= {"adapter": "lora", f"load_in_{bits}bit": True, "lora_target_modules": ["q_proj", "down_proj"]}
    config |= {"batch_size": 12, "num_epochs": 3}
    assert "shared_prefixes" in assert_matches_reference(
        config, [ROWS] * 3, quantization_config=quantization_config, device_map="cpu"
    )
