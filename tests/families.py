"""Defines a tiny model and the expected forward path for each model family whose gradients are tested."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny

SLIDING_WINDOW = {"sliding_window": 7}
MIXED_ATTENTION = SLIDING_WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
NO_HEAD_DIM = {"head_dim": ...}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
VISION_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE_SHAPE = {"image_size": 16, "patch_size": 4}

# Each name maps to the path, transformers' model type and its config. Examples have up to 31 tokens.
FAMILIES = {
    "Llama": ("shared", "llama", {}),
    "Mistral": ("shared", "mistral", SLIDING_WINDOW),
    "Mixtral": ("shared", "mixtral", SLIDING_WINDOW | {"num_local_experts": 4}),
    "Qwen2": ("shared", "qwen2", MIXED_ATTENTION | {"use_sliding_window": True}),
    "Qwen3": ("shared", "qwen3", MIXED_ATTENTION | {"use_sliding_window": True}),
    "Qwen3-MoE": ("shared", "qwen3_moe", SLIDING_WINDOW | EXPERTS | {"use_sliding_window": True, "num_experts": 4}),
    "Gemma 2": ("shared", "gemma2", SLIDING_WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "Gemma 3": ("shared", "gemma3_text", MIXED_ATTENTION),
    "Phi-3": ("shared", "phi3", SLIDING_WINDOW),
    "OLMo 2": ("shared", "olmo2", {}),
    "OLMo 3": ("shared", "olmo3", MIXED_ATTENTION),
    "Granite": ("shared", "granite", {"logits_scaling": 4.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5}),
    "Cohere": ("shared", "cohere", {"logit_scale": 0.5}),
    "Cohere 2": ("shared", "cohere2", MIXED_ATTENTION | NO_HEAD_DIM | {"logit_scale": 0.5}),
    "SmolLM3": ("shared", "smollm3", MIXED_ATTENTION | {"use_sliding_window": True, "no_rope_layer_interval": 2}),
    "gpt-oss": ("shared", "gpt_oss", SLIDING_WINDOW | EXPERTS | {"num_local_experts": 4}),
    "GPT-2": ("shared", "gpt2", NO_HEAD_DIM | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "GPT-NeoX": ("shared", "gpt_neox", NO_HEAD_DIM),
    "Gemma 3, multimodal": (
        "shared",
        "gemma3",
        {"text_config": MIXED_ATTENTION, "vision_config": VISION_ENCODER | IMAGE_SHAPE, "mm_tokens_per_image": 4},
    ),
    "Mistral 3, multimodal": (
        "shared",
        "mistral3",
        {"text_config": SLIDING_WINDOW | {"model_type": "mistral"}, "vision_config": VISION_ENCODER | IMAGE_SHAPE},
    ),
    "Phi-3 past its LongRoPE limit": (
        "packed",
        "phi3",
        {"original_max_position_embeddings": 20, "rope_parameters": LONGROPE},
    ),
    "Llama past its dynamic RoPE limit": (
        "packed",
        "llama",
        {
            "max_position_embeddings": 17,
            "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
        },
    ),
    "Qwen3.5, multimodal": (
        "stock",
        "qwen3_5",
        {
            "text_config": DELTA_NET
            | {"head_dim": 24, "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 1]}},
            "vision_config": {
                "depth": 1,
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_heads": 2,
                "out_hidden_size": 32,
            },
        },
    ),
    "Qwen2-MoE with a window": (
        "stock",
        "qwen2_moe",
        EXPERTS | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2, "num_experts": 4},
    ),
    "Llama 4": (
        "stock",
        "llama4_text",
        {"attention_chunk_size": 20, "num_local_experts": 2, "intermediate_size_mlp": 64},
    ),
    "Falcon": ("stock", "falcon", NO_HEAD_DIM),
    "BLOOM": ("stock", "bloom", NO_HEAD_DIM),
    "LFM2": ("stock", "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "Qwen3-Next": (
        "stock",
        "qwen3_next",
        DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    ),
    "Mamba": ("stock", "mamba", {"state_size": 4}),
}


def make_family_model(directory, name, **overrides):
    _, model_type, model_config = FAMILIES[name]
    if "text_config" not in model_config:
        return tiny.make_model(directory, model_type, **model_config | overrides)
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, **model_config | {"text_config": tiny.MODEL_CONFIG | model_config["text_config"]}
    )
    config.initializer_range = tiny.MODEL_CONFIG["initializer_range"]
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    tiny.make_tokenizer().save_pretrained(directory)
    return str(directory)


def format_support_table():
    """Return the Markdown table of tested families that docs/models.md must contain."""
    descriptions = {
        "shared": "Prefixes shared, samples packed",
        "packed": "Samples packed",
        "stock": "The model's own attention, one example at a time",
    }
    rows = [
        f"| {description} | {'; '.join(name for name, family in FAMILIES.items() if family[0] == path)} |"
        for path, description in descriptions.items()
    ]
    return "\n".join(["| Path | Tested families |", "|---|---|", *rows])
