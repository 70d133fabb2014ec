"""Compares each optimized op with plain autograd in double precision."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from packtrain.branch import Branch
from packtrain.model.packed.causal_lm import PackedBatch
from packtrain.ops import logprobs
from packtrain.ops.attention import reference
from packtrain.ops.attention.metadata import AttentionParams
from packtrain.ops.attention.reference import compute_trie_attention
from packtrain.ops.linear import GateInput, LoraWeights, apply_linear
from packtrain.ops.logprobs import LogitTransform, compute_chunked_logprobs
from packtrain.ops.rms_norm import apply_rms_norm
from packtrain.ops.rounding import round_stochastically
from packtrain.packing.trie import PackLayout, build_pack

pytestmark = pytest.mark.multithreaded

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 3e-2}
parametrize_device = pytest.mark.parametrize("device", ["cpu", GPU])
parametrize_attention_variant = pytest.mark.parametrize(
    "variant", [{}, {"window": 3}, {"window": 100}, {"softcap": 1.5}, {"sinks": True}], ids=str
)
parametrize_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


@contextmanager
def use_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def assert_matches_reference(optimized_function, compute_reference, shapes, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    values = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    results = []
    for function, precision in ((optimized_function, dtype), (compute_reference, torch.float64)):
        inputs = [value.to(precision, copy=True).requires_grad_() for value in values]
        torch.manual_seed(1)
        output = function(*inputs).double()
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output)
        results.append([output, *torch.autograd.grad((output * weights).sum(), inputs)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= (TOLERANCE | {torch.float16: 4e-3})[dtype] * expected.norm()


@parametrize_device
@parametrize_dtype
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_lora_linear_matches_reference(device, dtype, dropout):
    def read_dropout_mask(inputs):
        """Return the op's dropout mask, recovered by applying an identity adapter."""
        eye = torch.eye(inputs.shape[-1], device=device, dtype=dtype)
        return (
            apply_linear(torch.ones_like(inputs, dtype=dtype), 0 * eye, None, LoraWeights(eye, eye, 1.0, dropout)) != 0
        )

    assert_matches_reference(
        lambda x, weight, bias, down, up: apply_linear(x, weight, bias, LoraWeights(down, up, 2.0, dropout)),
        lambda x, weight, bias, down, up: (
            x @ weight.T + bias + 2 * (x * read_dropout_mask(x) / (1 - dropout)) @ down.T @ up.T
        ),
        [(2, 17, 24), (40, 24), (40,), (4, 24), (40, 4)],
        device,
        dtype,
    )
    keep_mask = read_dropout_mask(torch.ones(4000, 24, device=device)).float()
    assert keep_mask.mean().item() == pytest.approx(1 - dropout, abs=0.01)
    assert keep_mask.mean(0).tolist() == pytest.approx([1 - dropout] * 24, abs=0.04)
    if dropout:
        second_mask = read_dropout_mask(torch.ones(4000, 24, device=device)).float()
        correlations = torch.stack(
            [tensor.flatten() for tensor in (keep_mask, second_mask, keep_mask.roll(1, 0), keep_mask.roll(1, 1))]
        ).corrcoef()
        assert correlations.triu(1).abs().max() < 0.015


@parametrize_device
@parametrize_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_gated_linear_matches_reference(device, dtype, activation):
    activate = functional.silu if activation == "silu" else torch.nn.GELU("tanh")
    assert_matches_reference(
        lambda x, gate, weight, down, up: apply_linear(
            x, weight, None, LoraWeights(down, up, 2.0, 0), gate=GateInput(gate, activation)
        ),
        lambda x, gate, weight, down, up: (activate(gate) * x) @ (weight + 2 * up @ down).T,
        [(17, 24), (17, 24), (40, 24), (4, 24), (40, 4)],
        device,
        dtype,
    )


@parametrize_device
@parametrize_dtype
def test_rms_norm_matches_reference(device, dtype):
    assert_matches_reference(
        lambda x, weight: apply_rms_norm(x, weight, 0.1),
        lambda x, weight: weight * x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt(),
        [(2, 17, 24), (24,)],
        device,
        dtype,
    )


@parametrize_device
@parametrize_dtype
@pytest.mark.parametrize("shape", [LogitTransform(), LogitTransform(0.5), LogitTransform(2.0, 5.0)], ids=str)
def test_chunked_logprobs_match_reference(monkeypatch, device, dtype, shape):
    monkeypatch.setattr(logprobs, "CPU_BLOCK_LOGITS", 1)
    monkeypatch.setattr(logprobs, "GPU_BLOCK_LOGITS", 1)
    targets = torch.tensor([0, 383, 384, 899, 768, 3, 3], device=device)

    def compute_reference(hidden, weight, bias):
        logits = (hidden @ weight.T + bias) * shape.scale
        logits = shape.softcap * torch.tanh(logits / shape.softcap) if shape.softcap else logits
        return -functional.cross_entropy(logits, targets, reduction="none")

    assert_matches_reference(
        lambda *inputs: compute_chunked_logprobs(*inputs, targets, shape),
        compute_reference,
        [(7, 8), (900, 8), (900,)],
        device,
        dtype,
    )


def test_high_probability_token_keeps_gradient_in_bf16():
    weight = torch.eye(8, dtype=torch.bfloat16)
    hidden = (12 * weight[:1]).requires_grad_()
    compute_chunked_logprobs(hidden, weight, None, torch.tensor([0]), LogitTransform()).sum().backward()
    assert hidden.grad[0, 0].item() == pytest.approx(7 * np.exp(-12), rel=0.02)


def compute_dense_attention(query, key, value, attention_mask, scale, softcap=None, sinks=None):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query.transpose(0, 1) @ key.permute(1, 2, 0) * scale
    weights = (softcap * torch.tanh(scores / softcap) if softcap else scores).exp() * attention_mask
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return ((weights / total) @ value.transpose(0, 1)).transpose(0, 1)


def build_trie_and_mask(device, window, repeat_count):
    """Return a trie's segments and its dense attention mask."""
    samples = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 9, 9], [1, 2, 3, 9, 8, 8, 8, 8], [1, 5], [7] * 6, [7] * 9]
    samples = [np.repeat(sample, repeat_count).astype(np.int32) for sample in samples]
    pack = build_pack([[Branch(ids, np.arange(len(ids)) > 0)] for ids in samples], PackLayout())
    # The mask is derived from each branch's source nodes, independently of the paths that attention uses.
    attention_mask = torch.zeros(len(pack.tokens), len(pack.tokens), dtype=torch.bool, device=device)
    for branch in range(len(samples)):
        nodes = pack.source_nodes[pack.branch_indices == branch].tolist()
        for index, node in enumerate(nodes):
            attention_mask[node, nodes[: index + 1][-(window or index + 1) :]] = True
    return PackedBatch.from_pack(pack, device).trie, attention_mask


def check_attention(
    device="cpu",
    dtype=torch.float32,
    window=None,
    softcap=None,
    sinks=False,
    repeat_count=1,
    heads=(6, 2),
    widths=(16, 16),
    attend=compute_trie_attention,
):
    segments, attention_mask = build_trie_and_mask(device, window, repeat_count)
    count = len(attention_mask)
    assert_matches_reference(
        lambda q, k, v, s=None: attend(q, k, v, segments, AttentionParams(0.3, window, softcap, s)),
        lambda q, k, v, s=None: compute_dense_attention(q, k, v, attention_mask, 0.3, softcap, s),
        [
            (count, heads[0], widths[0]),
            (count, heads[1], widths[0]),
            (count, heads[1], widths[1]),
            *[heads[:1]] * sinks,
        ],
        device,
        dtype,
    )


@parametrize_device
@parametrize_dtype
@pytest.mark.parametrize("repeat_count", [1, 70])
@parametrize_attention_variant
def test_trie_attention_matches_reference(device, dtype, variant, repeat_count):
    check_attention(device, dtype, repeat_count=repeat_count, **variant)


@parametrize_device
@parametrize_attention_variant
def test_per_segment_attention_fallback_matches_reference(device, variant):
    check_attention(device, repeat_count=20, attend=reference._attend_all_segments, **variant)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize(
    ("heads", "widths"), [((1, 1), (80, 80)), ((71, 1), (6, 6)), ((4, 4), (96, 64)), ((10, 2), (8, 130))]
)
def test_cpu_attention_supports_any_shape_and_thread_count(heads, widths, count):
    with use_thread_count(count):
        check_attention(repeat_count=9, heads=heads, widths=widths, sinks=True, window=30)


@parametrize_device
def test_attention_on_short_pack_with_large_gqa_ratio(device):
    check_attention(device, torch.bfloat16, sinks=True, repeat_count=2, heads=(8, 1))


def test_gathered_keys_are_not_saved_for_backward():
    samples = [np.array([1] * 200 + [fork, 0], dtype=np.int32) for fork in range(2, 40)]
    pack = build_pack([[Branch(ids, np.arange(len(ids)) > 0)] for ids in samples], PackLayout())
    inputs = torch.randn(3, len(pack.tokens), 2, 16, requires_grad=True)
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
    ):
        compute_trie_attention(
            *inputs, PackedBatch.from_pack(pack, "cpu").trie, AttentionParams(0.3, dropout=0.1)
        ).sum().backward()
    assert sum(saved_sizes) == inputs.numel()


def test_attention_skips_unselected_queries():
    segments, attention_mask = build_trie_and_mask("cpu", None, 30)
    query_indices = torch.randperm(len(attention_mask), generator=torch.Generator().manual_seed(0))[:50].sort().values
    query_mask = torch.zeros(len(attention_mask), 1, 1).index_fill(0, query_indices, 1)
    assert_matches_reference(
        lambda q, k, v: compute_trie_attention(
            q, k, v, replace(segments, output_indices=query_indices), AttentionParams(0.3)
        ),
        lambda q, k, v: compute_dense_attention(q, k, v, attention_mask, 0.3) * query_mask,
        [(len(attention_mask), heads, 16) for heads in (6, 2, 2)],
    )


@parametrize_device
def test_stochastic_rounding_is_unbiased(device):
    values = torch.tensor([1.0, 1.0001, -1.003, 3.14159, 1e-20, -7e8, 0.0], device=device)
    rounded = torch.stack(
        [round_stochastically(values.clone(), random_bits) for random_bits in range(0, 1 << 16, 32)]
    ).double()
    assert rounded.mean(0).tolist() == pytest.approx(values.tolist(), rel=1e-5, abs=0)
    assert ((rounded - values).abs() <= values.abs() / 128).all()
