"""Builds TRL's SFTTrainer and DPOTrainer from a packtrain config."""

import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


def get_batch_arguments(variant: str, config: dict[str, Any], lengths: list[int]) -> dict[str, Any]:
    """Return the batching arguments of `variant`, chosen so that a step has about as many tokens as packtrain's."""
    pack_tokens = config["sequence_len"] * config["micro_batch_size"]
    step_tokens = pack_tokens * config["gradient_accumulation_steps"]
    rows_per_step = max(step_tokens * len(lengths) // sum(lengths), 1)
    max_length = max(512, *lengths)
    batch_size, accumulation_steps, extra_arguments = {
        "one row": (1, rows_per_step, {}),
        "padding_free": (2, rows_per_step // 2, {"padding_free": True}),
        "packing": (1, step_tokens // max_length, {"packing": True, "max_length": max_length}),
        # Without flash-attn, SDPA is fastest on examples of similar length. The longest batch must fit in memory.
        "batches": (
            grouped_batch_size := min(
                rows_per_step // config["gradient_accumulation_steps"], config.get("trl_rows", rows_per_step)
            ),
            rows_per_step // max(grouped_batch_size, 1),
            {"use_liger_kernel": torch.cuda.is_available(), "train_sampling_strategy": "group_by_length"},
        ),
    }[variant]
    sizes = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size}
    counts = {key: max(count, 1) for key, count in {**sizes, "gradient_accumulation_steps": accumulation_steps}.items()}
    return {"max_length": None, **counts, **extra_arguments}


def build_trainer(config: dict[str, Any], variant: str, on_gpu: bool) -> SFTTrainer:
    def read_token_rows(key: str) -> list[dict[str, Any]]:
        return [{name: row[name] for name in ("input_ids", "labels")} for row in _read_rows(config, key)]

    lengths = [len(row["input_ids"]) for row in read_token_rows("datasets")]
    return SFTTrainer(
        **_load_model_arguments(config, on_gpu),
        train_dataset=Dataset.from_list(read_token_rows("datasets")),
        eval_dataset=Dataset.from_list(read_token_rows("test_datasets")) if config.get("test_datasets") else None,
        args=SFTConfig(**_get_training_arguments(config, on_gpu), **get_batch_arguments(variant, config, lengths)),
    )


class PretokenizedDPOTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
        return dataset


def build_dpo_trainer(config: dict[str, Any], variant: str, on_gpu: bool) -> DPOTrainer:
    """Return a trainer with one pair per batch, which minimizes padding.

    The reference is the model with its adapter disabled, so no second model is loaded.
    """
    return PretokenizedDPOTrainer(
        **_load_model_arguments(config, on_gpu),
        train_dataset=Dataset.from_list(_read_rows(config, "datasets")),
        args=DPOConfig(
            **_get_training_arguments(config, on_gpu),
            max_length=None,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=config["gradient_accumulation_steps"],
            precompute_ref_log_probs=variant == "precomputed",
        ),
    )


def _read_rows(config: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return list(map(json.loads, Path(config[key][0]["path"]).read_text().splitlines()))


def _load_model_arguments(config: dict[str, Any], on_gpu: bool) -> dict[str, Any]:
    dtype = torch.bfloat16 if config["bf16"] else torch.float32
    nf4_options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    quantization_arguments = (
        {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4_options)}
        if config.get("load_in_4bit")
        else {}
    )
    lora_config = config.get("adapter") and LoraConfig(
        r=config["lora_r"],
        lora_alpha=config["lora_alpha"],
        lora_dropout=config["lora_dropout"],
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    return {
        "model": AutoModelForCausalLM.from_pretrained(
            config["base_model"], dtype=dtype, device_map="cuda" if on_gpu else "cpu", **quantization_arguments
        ),
        "processing_class": AutoTokenizer.from_pretrained(config["base_model"]),
        "peft_config": lora_config or None,
    }


def _get_training_arguments(config: dict[str, Any], on_gpu: bool) -> dict[str, Any]:
    return {
        "output_dir": "trl",
        "use_cpu": not on_gpu,
        "bf16": config["bf16"],
        # Longer examples do not fit in 24 GiB without checkpointing.
        "gradient_checkpointing": config["gradient_checkpointing"] == "full" or config["sequence_len"] > 4096,
        "learning_rate": config["learning_rate"],
        "num_train_epochs": config["num_epochs"],
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
