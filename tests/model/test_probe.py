"""Tests that the probe detects injected model faults and disables only the affected optimizations."""

from dataclasses import replace

import pytest
import torch
from transformers import LlamaForCausalLM

from packtrain.model.packed.causal_lm import ForwardConfig, build_packed_model_class
from packtrain.model.packed.probe import select_forward_config
from packtrain.model.patches.registry import apply_base_patches, apply_fused_patches
from packtrain.ops.dispatch import CPU_KERNELS


class UnmodifiedModel(LlamaForCausalLM):
    pass


class ScaledLogitsModel(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * 1.5
        return output


def ignore_position_ids(model):
    """Make the model ignore `position_ids`. Relative RoPE positions stay correct in a flat pack but not in a trie."""

    def override_position_ids(module, args, kwargs):
        return args, {"position_ids": torch.arange(args[0].shape[1])[None]}

    model.model.rotary_emb.register_forward_pre_hook(override_position_ids, with_kwargs=True)


def inject_cross_sequence_leak(model):
    """Add a convolution over the sequence that is too weak to affect bf16 log-probabilities."""

    def mix_adjacent_tokens(module, args, output):
        return output + 1e-4 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.model.layers[0].mlp.down_proj.register_forward_hook(mix_adjacent_tokens)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("base_class", "inject_defect", "path", "reason"),
    [
        (UnmodifiedModel, None, ForwardConfig("shared", True, True), ""),
        (
            ScaledLogitsModel,
            None,
            ForwardConfig("shared", False, True),
            "log-probabilities differ from the unmodified model's",
        ),
        (UnmodifiedModel, ignore_position_ids, ForwardConfig("packed", True, True), "ignores position_ids"),
        (UnmodifiedModel, inject_cross_sequence_leak, ForwardConfig("stock", True), "leak between packed samples"),
    ],
)
def test_probe_selects_fastest_correct_fallback(tiny_llama, base_class, inject_defect, path, reason, precision):
    base_class.__module__ = LlamaForCausalLM.__module__
    model = build_packed_model_class(base_class).from_pretrained(
        tiny_llama, dtype=torch.float32 if precision == "fp32" else torch.bfloat16
    )
    apply_base_patches(model)
    patches = apply_fused_patches(model)
    if inject_defect:
        inject_defect(model)
    reasons = select_forward_config(
        model, patches, CPU_KERNELS, {"fused_layers": "no Triton"}, max_length=48, precision=precision
    )
    assert model.forward_config == replace(path, kernels=CPU_KERNELS)
    del reasons["fused_layers"]
    assert bool(reasons.pop("lean_last_layer", None)) == (path.attention == "stock")
    assert bool(reasons) == bool(reason)
    assert all(reason in message for message in reasons.values())
