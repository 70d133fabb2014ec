"""Tests the declared module replacements and the per-call state of a packed model."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from packtrain.branch import Branch
from packtrain.model.call_state import CallScope, CallState
from packtrain.model.packed.causal_lm import ForwardConfig, PackedBatch, build_packed_model_class
from packtrain.model.patches import families
from packtrain.model.patches.activation_checkpointing import configure_activation_checkpointing
from packtrain.model.patches.registry import apply_base_patches, apply_fused_patches
from packtrain.model.patches.rope import RopePatch
from packtrain.ops import dispatch
from packtrain.packing.trie import build_pack

FORWARD_CONFIG = ForwardConfig(lean_last_layer=True)


def load_packed_model(directory):
    model = build_packed_model_class(LlamaForCausalLM).from_pretrained(directory)
    apply_base_patches(model)
    return model


def build_batch(token_ids, prompt_length):
    branch = Branch(np.array(token_ids, dtype=np.int32), np.arange(len(token_ids)) >= prompt_length)
    return PackedBatch.from_pack(build_pack([[branch]], FORWARD_CONFIG.layout), "cpu")


@pytest.mark.parametrize("second_call", ["same shape", "other shape", "no pack"])
def test_second_forward_does_not_change_recomputation(tiny_llama, second_call):
    token_ids = list(range(3, 15))
    stock_model = LlamaForCausalLM.from_pretrained(tiny_llama)
    input_ids = torch.tensor([token_ids])
    logprobs = stock_model(input_ids).logits[0, :-1].log_softmax(-1).gather(1, input_ids[0, 1:, None])
    logprobs[7:].sum().backward()

    model = load_packed_model(tiny_llama)
    apply_fused_patches(model)
    model.set_forward_config(FORWARD_CONFIG)
    configure_activation_checkpointing(model, model.config.num_hidden_layers)
    loss = model.train()(pack=build_batch(token_ids, prompt_length=8)).sum()
    with torch.no_grad():
        if second_call == "no pack":
            model.set_forward_config(ForwardConfig("stock"))
            model(input_ids=input_ids)
            model.set_forward_config(FORWARD_CONFIG)
        elif second_call == "same shape":
            # Four targets, as in the first pack, but at other nodes.
            model(pack=build_batch(token_ids[:8], prompt_length=4))
        else:
            model(pack=build_batch(token_ids * 2, prompt_length=2))
    loss.backward()

    expected = {name: weight.grad for name, weight in stock_model.named_parameters()}
    torch.testing.assert_close({name: weight.grad for name, weight in model.named_parameters()}, expected)


def test_revert_restores_stock_modules_and_apply_reuses_replacements(tiny_llama):
    model = load_packed_model(tiny_llama)
    stock_modules = dict(model.named_modules())
    patches = apply_fused_patches(model)
    patched_modules = dict(model.named_modules())
    assert type(patched_modules["model.norm"]).__name__ == "FastRMSNorm"
    assert type(patched_modules["model.layers.0.mlp"]).__name__ == "GatedMlp"
    assert patched_modules["model.layers.0.self_attn"]._forward_pre_hooks

    patches.revert()
    assert dict(model.named_modules()) == stock_modules
    assert not stock_modules["model.layers.0.self_attn"]._forward_pre_hooks
    assert stock_modules["model.layers.0.mlp.up_proj"].use_stock
    patches.apply()
    assert dict(model.named_modules()) == patched_modules
    assert not stock_modules["model.layers.0.mlp.up_proj"].use_stock


@pytest.mark.parametrize(("dtype", "is_fused"), [(torch.float32, True), (torch.float64, False)])
def test_rope_patch_matches_stock_formula(tiny_llama, monkeypatch, dtype, is_fused):
    monkeypatch.setattr(dispatch, "_HAS_AVX512", True)
    monkeypatch.setattr(dispatch, "_enabled_kernels", ("cpu.rope",))
    model = load_packed_model(tiny_llama)
    attention = copy.deepcopy(model.model.layers[0].self_attn)
    RopePatch().apply(attention, model)
    query, key = torch.randn(2, 1, 3, 5, attention.head_dim, dtype=dtype, requires_grad=True)
    tables = tuple(torch.randn(2, 1, 5, attention.head_dim, dtype=dtype))
    attention.forward = lambda position_embeddings: apply_rotary_pos_emb(query, key, *position_embeddings)
    with CallScope(CallState(uses_trie=True)):
        actual = attention(position_embeddings=tables)
    torch.testing.assert_close(actual, apply_rotary_pos_emb(query, key, *tables))
    assert [tensor.grad_fn.name() == "_RopeBackward" for tensor in actual] == [is_fused] * 2


def test_declared_classes_exist_in_transformers():
    class_names = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        class_names.update(re.findall(rb"\nclass (\w+)", path.read_bytes()))
    declared_names = {
        *families.LLAMA_NORMS,
        *families.GEMMA_NORMS,
        *families.GATED_MLPS,
        *families.ROPE_DIM_ATTRIBUTES,
        *families.FUSED_LAYER_NORMS,
    }
    assert not declared_names - {name.decode() for name in class_names}
