"""Counts the launches of one Qwen3-0.6B LoRA layer, forward and backward. It needs no GPU, as no kernel runs.

A launch is a Triton kernel, or a torch operator that is neither a view nor an allocation.
"""

import argparse
import os
from collections import Counter
from typing import Any
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"

from harness import print_table
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Qwen3Config, Qwen3ForCausalLM
from triton.runtime.interpreter import InterpretedFunction

from packtrain.config.schema.root import Config
from packtrain.model.lora import add_lora
from packtrain.model.packed.causal_lm import ForwardConfig, PackedBatch, build_packed_model_class
from packtrain.model.patches.registry import apply_base_patches, apply_fused_patches
from packtrain.ops.dispatch import TRITON_KERNELS
from packtrain.packing.synthetic import SyntheticPackFactory

MODEL_CONFIG = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
FORWARD_CONFIGS = {
    "fused layers": ForwardConfig(kernels=TRITON_KERNELS, fused_layers=True),
    "module by module": ForwardConfig(kernels=TRITON_KERNELS),
}
MAX_LAUNCHES_BY_DROPOUT = {0.0: 55, 0.05: 70}


class LaunchCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        # Dropout seeds are generated on the host, so `randint` is not a launch.
        if not (operator.is_view or "empty" in name or name in ("_unsafe_view", "randint")):
            self.counts[name] += 1
        return operator(*args, **kwargs or {})


def count_launches(layer_count: int, forward_config: ForwardConfig, dropout: float) -> list[Counter[str]]:
    """Count the launches of a step's first pack, which casts the adapters, and of a later pack, which accumulates."""
    base_model = build_packed_model_class(Qwen3ForCausalLM)(
        Qwen3Config(**MODEL_CONFIG, num_hidden_layers=layer_count, vocab_size=64)
    )
    apply_base_patches(base_model.bfloat16())
    config_values = {"base_model": "-", "datasets": [{"path": "-"}], "adapter": "lora", "lora_target_linear": True}
    model = add_lora(
        base_model, Config.model_validate(config_values | {"lora_r": 16, "lora_dropout": dropout}), [], None
    )
    apply_fused_patches(base_model)
    base_model.set_forward_config(forward_config)
    model.train()
    pack = SyntheticPackFactory(forward_config.layout, 8, 63).create_pack(16)
    counts = []
    # The warm-up pass folds the weights and is not counted.
    warmup_version = object()
    step_version = object()
    for weights_version in (warmup_version, step_version, step_version):
        if len(counts) < 2:
            model.zero_grad()
        counter = LaunchCounter()

        def record_kernel(kernel: Any, *args: Any, counts: Counter[str] = counter.counts, **options: Any) -> None:
            counts[kernel.fn.__name__] += 1

        with counter, patch.object(InterpretedFunction, "run", record_kernel):
            model(pack=PackedBatch.from_pack(pack, "cpu", weights_version)).sum().backward()
        counts.append(counter.counts)
    return counts[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--details", action="store_true", help="also list the launches by name")
    show_details = parser.parse_args().details
    table = []
    is_within_limits = True
    for name, forward_config in FORWARD_CONFIGS.items():
        for dropout, limit in MAX_LAUNCHES_BY_DROPOUT.items():
            pairs = zip(
                count_launches(3, forward_config, dropout), count_launches(2, forward_config, dropout), strict=True
            )
            per_layer = [deeper - shallower for deeper, shallower in pairs]
            table.append([name, str(dropout), *(str(counts.total()) for counts in per_layer)])
            if forward_config.fused_layers and max(counts.total() for counts in per_layer) > limit:
                is_within_limits = False
            if show_details:
                print(name, dropout, *map(dict, per_layer), sep="\n  ")
    print_table(["path", "lora_dropout", "first pack of a step", "later packs"], table)
    if not is_within_limits:
        raise SystemExit(f"a fused layer exceeds its limits of {[*MAX_LAUNCHES_BY_DROPOUT.values()]} launches")


if __name__ == "__main__":
    main()
