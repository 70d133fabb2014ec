"""The model shapes and training configurations of the GPU benchmark."""

from dataclasses import dataclass, field
from typing import Any

PEERS = ("unsloth", "trl")
CONTENDERS = ("packtrain", *PEERS)
BASE_CONFIG: dict[str, Any] = {
    "adapter": "lora",
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.0,
    "lora_target_linear": True,
    "bf16": True,
    "sequence_len": 2048,
    "sample_packing": True,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "gradient_checkpointing": True,
    "logging_steps": 1,
    "saves_per_epoch": 0,
    "seed": 42,
    # The weights barely change, so the contenders' losses must agree despite different adapter initializations.
    "learning_rate": 1e-9,
}


@dataclass(frozen=True)
class ModelShape:
    """The arguments of `AutoConfig.for_model`, and how a model of that size is timed."""

    model_config: dict[str, Any]
    warmup_steps: int
    timed_steps: int
    loads_concurrently: bool
    """Whether all contenders' weights fit in device memory together with one contender's activations."""


@dataclass(frozen=True)
class Variant:
    """A workload, and the keys that differ from `BASE_CONFIG`."""

    workload: str
    overrides: dict[str, Any] = field(default_factory=dict)
    default_contenders: tuple[str, ...] = ("packtrain",)
    supports_peers: bool = True


def _build_model_config(model_type: str, sizes: tuple[int, ...], *, tied: bool) -> dict[str, Any]:
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
    )
    return dict(zip(names.split(), sizes, strict=True)) | {
        "model_type": model_type,
        "tie_word_embeddings": tied,
        # Unsloth rescales RoPE if a pack is longer than this.
        "max_position_embeddings": 40960,
    }


SHAPES = {
    "qwen3-0.6b": ModelShape(
        _build_model_config("qwen3", (1024, 3072, 28, 16, 8, 128, 151936), tied=True), 3, 12, True
    ),
    "llama3-8b": ModelShape(
        _build_model_config("llama", (4096, 14336, 32, 32, 8, 128, 128256), tied=False), 1, 4, False
    ),
    "tiny": ModelShape(_build_model_config("qwen3", (32, 64, 2, 2, 1, 16, 512), tied=True), 1, 2, True),
}
_UNSHARED = {"share_prefixes": False}
_QLORA = {
    "adapter": "qlora",
    "load_in_4bit": True,
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "gradient_checkpointing": "full",
}
_NO_ADAPTER = dict.fromkeys(("adapter", "lora_r", "lora_alpha", "lora_dropout", "lora_target_linear"))
VARIANTS = {
    "alpaca": Variant("alpaca", _UNSHARED, CONTENDERS),
    "tools": Variant("tools", default_contenders=CONTENDERS),
    "shared": Variant("alpaca"),
    "dropout": Variant("alpaca", _UNSHARED | {"lora_dropout": 0.05}),
    "full": Variant("alpaca", _UNSHARED | _NO_ADAPTER, supports_peers=False),
    "qlora": Variant("alpaca", _UNSHARED | _QLORA, supports_peers=False),
}
DEFAULT_VARIANTS = {
    "qwen3-0.6b": ("alpaca", "tools", "shared", "dropout", "full"),
    "llama3-8b": ("alpaca", "tools", "qlora"),
    "tiny": ("alpaca", "tools"),
}
