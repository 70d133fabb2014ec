"""Trains a tiny copy of every causal LM in transformers, and compares it with the reference. Not part of CI.

    python -m tests.sweep [MODEL_TYPE ...]

Windows and other limits are set above the probe's packs and below the samples, where the probe would miss a bug.
"""

import copy
import logging
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import packtrain
from tests import reference, tiny

# The first pattern that matches an integer setting's name gives its value.
SIZES_BY_PATTERN = {
    r"vocab_size.*": tiny.VOCAB_SIZE,
    r"(pad|bos|eos|decoder_start)_token_id": 0,
    r"sliding_window.*|.*window_size|attention_chunk_size|index_topk|original_max_position_embeddings": 44,
    r"max_position_embeddings|n_positions|max_seq_len": 128,
    r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|num_blocks": 4,
    r"num_key_value_heads|num_kv_heads|.*attention_heads|n_heads?|num_heads|linear_num_.*heads|index_n_heads": 4,
    r"mamba_n(um)?_heads": 8,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*head_dim|mamba_d_head|kv_channels|.*state_size|mamba_d_state|.*_rank": 8,
    r"hidden_size|n_embd|d_model|emb_dim|embedding_size|word_embed_proj_dim|attention_hidden_size|lru_width": 32,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|d_inner|dff|mamba_d_ssm": 64,
    r"num_experts_per_tok.*|moe_topk|moe_k|top_k_experts": 2,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    r"(mamba_)?chunk_size|hidden_size_per_layer_input": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
CONFIG_OVERRIDES = {
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False},
    "xlnet": {"d_head": 8},
    "xmod": {"default_language": "en_XX"},
}
REQUIRED_KEY_PATTERN = r"num_key_value_heads|num_experts_per_tok|n_routed_experts|head_dim"


def shrink_config(config):
    """Return the settings of `config` with small sizes. A per-layer list keeps one entry of each kind."""
    layer_count = getattr(config, "num_hidden_layers", None)
    values = {}
    for key, value in config.to_dict().items():
        if hasattr(sub_config := vars(config).get(key), "to_dict"):
            value = shrink_config(sub_config)
        elif type(value) is int or (value is None and re.fullmatch(REQUIRED_KEY_PATTERN, key)):
            value = next((size for pattern, size in SIZES_BY_PATTERN.items() if re.fullmatch(pattern, key)), value)
        elif isinstance(value, list) and len(value) == layer_count:
            value = (list({repr(entry): entry for entry in value}.values()) * 4)[:4]
        elif isinstance(value, float) and re.search("drop|jitter", key):
            value = 0.0
        elif key == "rope_parameters" and "original_max_position_embeddings" in (value or {}):
            value = value | {"original_max_position_embeddings": 44}
        values[key] = value
    values |= {"per_layer_config": {}} if "per_layer_config" in values else {}
    values |= CONFIG_OVERRIDES.get(config.model_type, {})
    return values | {key: value for key, value in (("is_decoder", True), ("initializer_range", 0.1)) if key in values}


def save_tiny_model(model_type, directory):
    default_config = AutoConfig.for_model(model_type)
    config = type(default_config).from_dict(shrink_config(default_config))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() > 30e6:
            raise ValueError("still large")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tiny.make_tokenizer().save_pretrained(directory)


def check_model_type(model_type):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    prefix, first, second, third = np.random.default_rng(0).integers(3, 250, (4, 30)).tolist()
    samples = [prefix + first, prefix + second[:20], third, first[:9]]
    rows = [{"input_ids": ids, "labels": [-100] * 5 + ids[5:-2] + [-100] * 2} for ids in samples]
    with tempfile.TemporaryDirectory() as name, Path(os.devnull).open("w") as devnull, redirect_stderr(devnull):
        directory = Path(name)
        try:
            save_tiny_model(model_type, directory / "base")
            reference_model = reference.load_reference_model(directory / "base")
            initial_weights = reference.copy_trainable_weights(reference_model)
            (loss,) = reference.train_with_sgd(reference_model, [rows], 1.0)
            # How far the model's own update moves when its weights change in their last bit.
            perturbed_model = reference.load_reference_model(directory / "base")
            for weight in perturbed_model.parameters():
                weight.data *= 1 + 1e-7 * torch.randn_like(weight)
            perturbed_initial_weights = reference.copy_trainable_weights(perturbed_model)
            reference.train_with_sgd(perturbed_model, [rows], 1.0)
            perturbed_weights = {
                name: initial_weights[name] + (weight - perturbed_initial_weights[name])
                for name, weight in reference.copy_trainable_weights(perturbed_model).items()
            }
            rounding_error = reference.compute_max_update_error(
                initial_weights, reference.copy_trainable_weights(reference_model), perturbed_weights
            )[0]
            if not np.isfinite(loss) or reference.compute_mean_loss(
                reference_model, rows
            ) != reference.compute_mean_loss(reference_model, rows):
                raise ValueError("its own loss is not finite or not repeatable")
        except Exception as error:
            return "does not build", repr(error)
        config = {
            "base_model": directory / "base",
            "output_dir": directory / "out",
            "dataset_prepared_path": directory / "cache",
            "optimizer": "sgd",
            "learning_rate": 1.0,
            "lr_scheduler": "constant",
            "max_grad_norm": 0,
            "bf16": False,
            "datasets": [{"path": tiny.write_rows(directory / "rows.jsonl", rows)}],
            "batch_size": 4,
        }
        try:
            output_directory = packtrain.train(config)
            trained_weights = reference.copy_trainable_weights(reference.load_reference_model(output_directory))
            error, worst_name = reference.compute_max_update_error(
                initial_weights, reference.copy_trainable_weights(reference_model), trained_weights
            )
            summary = f"off by {error:.0e}, where rounding moves it by {rounding_error:.0e}"
            if error > max(1e-4, 3 * rounding_error):
                return "WRONG", f"{worst_name} {summary}"
        except packtrain.UserError as error:
            return "refused", str(error)
        except Exception as error:
            return "CRASHED", repr(error)
        fast_paths = reference.read_run_record(output_directory)["fast_paths"]
        if fast_paths["shared_prefixes"]["used"]:
            return "exact, shared", summary
        path = "packed" if fast_paths["segment_attention"]["used"] else "stock"
        return f"exact, {path}", f"{summary}: {fast_paths['shared_prefixes']['reason']}"


if __name__ == "__main__":
    model_types = sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    counts = Counter()
    with ProcessPoolExecutor(2) as pool:
        for model_type, (status, detail) in zip(model_types, pool.map(check_model_type, model_types), strict=True):
            counts[status] += 1
            print(f"{model_type:28}{status:16}{detail[:130]}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] + counts["CRASHED"]))
