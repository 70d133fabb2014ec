"""Loads the model for TRL with Liger's kernels."""

from typing import Any

import torch
from gpu_attention import compute_packed_attention
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

# Liger supplies RMS norm, RoPE and SwiGLU. TRL rejects Liger's loss, and uses its own chunked Triton head.
SFT_OPTIONS = {"use_liger_kernel": torch.cuda.is_available()}
if SFT_OPTIONS["use_liger_kernel"]:
    # Trainer would import it within the first step.
    import liger_kernel.transformers.monkey_patch  # noqa: F401


def load_model(config: dict[str, Any]) -> tuple[PeftModel, PreTrainedTokenizerBase]:
    AttentionInterface.register("packed_varlen", compute_packed_attention)
    model = AutoModelForCausalLM.from_pretrained(
        config["base_model"],
        dtype=torch.bfloat16 if config["bf16"] else torch.float32,
        device_map="cuda" if torch.cuda.is_available() else "cpu",
        attn_implementation="packed_varlen",
    )
    lora_config = LoraConfig(
        r=config["lora_r"],
        lora_alpha=config["lora_alpha"],
        lora_dropout=config["lora_dropout"],
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(model, lora_config)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            # peft would copy each input to fp32, and autocast would copy it back to bf16.
            module.cast_input_dtype_enabled = False
    return model, AutoTokenizer.from_pretrained(config["base_model"])
