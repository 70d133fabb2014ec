"""Compares each Triton kernel with plain autograd in double precision."""

import numpy as np
import pytest
import torch
from bitsandbytes import functional as bnb
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from packtrain.branch import Branch
from packtrain.ops.attention.metadata import AttentionParams
from packtrain.ops.checks import check_adamw, check_dropout
from packtrain.ops.dispatch import TRITON_KERNELS, enable_kernels
from packtrain.ops.glu import get_activation_coefficients
from packtrain.ops.linear import LoraWeights, Projection, apply_linear
from packtrain.ops.logprobs import LogitTransform, compute_chunked_logprobs
from packtrain.ops.triton.attention import autograd, schedule
from packtrain.ops.triton.attention.autograd import HeadLayout, Tiling, compute_rope_attention
from packtrain.ops.triton.dequantize import dequantize_4bit
from packtrain.ops.triton.launch import allocate_rows, extend_rows
from packtrain.ops.triton.linear import LinearCall, apply_projections
from packtrain.ops.triton.projections import ProjectionGroup
from packtrain.ops.triton.rms_norm import NormParams, add_and_normalize
from packtrain.ops.triton.rope import HeadNorms, RotaryTables
from packtrain.packing.trie import PackLayout, build_pack
from packtrain.training.optimizers.stochastic_rounding import add_stochastic_rounding
from tests.devices import DEVICE, HAS_GPU, needs_gpu
from tests.ops.test_ops import assert_matches_reference, build_trie_and_mask, check_attention, compute_dense_attention

# The interpreter has no reliable bf16.
DTYPES = [torch.float32, torch.bfloat16] if HAS_GPU else [torch.float32]
parametrize_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def _enable_triton(_enable_default_kernels):
    enable_kernels(TRITON_KERNELS)


def compute_reference_rms_norm(x, weight, epsilon):
    return weight * x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()


@parametrize_dtype
@pytest.mark.parametrize("variant", [{}, {"window": 9, "softcap": 1.5, "sinks": True}], ids=["plain", "all options"])
def test_attention_matches_reference_across_tiles(monkeypatch, dtype, variant):
    """The shared prefix's key blocks are divided into several tasks."""
    tilings = Tiling(32, 16, 4, 1), Tiling(16, 32, 4, 1), Tiling(16, 32, 4, 1)
    monkeypatch.setattr(autograd, "_INTERPRETER_TILINGS", tilings)
    monkeypatch.setattr(schedule, "_MIN_TASK_QUERIES", 256 if HAS_GPU else 32)
    check_attention(DEVICE, dtype, repeat_count=70 if HAS_GPU else 4, heads=(2, 1), widths=(24, 24), **variant)


@needs_gpu
@pytest.mark.parametrize(
    ("head_dim", "dtype", "variant"),
    [
        (64, torch.bfloat16, {"window": 128, "sinks": True}),
        (80, torch.float16, {}),
        (128, torch.bfloat16, {}),
        (256, torch.bfloat16, {"window": 300, "softcap": 5.0}),
    ],
    ids=str,
)
def test_attention_matches_reference_at_production_head_dims(head_dim, dtype, variant):
    check_attention(DEVICE, dtype, repeat_count=150, heads=(8, 2), widths=(head_dim, head_dim), **variant)


@settings(max_examples=100)
@given(
    samples=st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=8), min_size=1, max_size=10),
    stretch=st.integers(1, 30),
    window=st.none() | st.integers(1, 100),
    blocks=st.sampled_from([(16, 16), (16, 32), (64, 16)]),
)
def test_schedule_covers_each_visible_pair_once(samples, stretch, window, blocks):
    rows = [np.repeat(sample, stretch).astype(np.int32) for sample in samples]
    pack = build_pack([[Branch(ids, np.arange(len(ids)) > 0)] for ids in rows], PackLayout())
    visible = np.zeros((len(pack.tokens),) * 2, dtype=bool)
    for branch in range(len(rows)):
        nodes = pack.source_nodes[pack.branch_indices == branch]
        for index, node in enumerate(nodes):
            visible[node, nodes[: index + 1][-(window or index + 1) :]] = True
    query_block, key_block = blocks
    trie = pack.subtree_ends, pack.positions, window, *blocks

    visits = np.zeros(visible.shape, dtype=int)
    offsets, key_starts = schedule.list_key_blocks(*trie)
    for block, starts in enumerate(np.split(key_starts, offsets[1:-1])):
        for start in starts:
            visits[block * query_block : (block + 1) * query_block, start : start + key_block] += 1
    assert (visits[visible] == 1).all()
    if not window:
        assert len(key_starts) == len({(row // query_block, key // key_block) for row, key in np.argwhere(visible)})

    visits[:] = 0
    tasks, splits, slot_count = schedule.list_key_tasks(*trie)
    for key_start, query_start, block_count, _ in tasks:
        visits[query_start : query_start + block_count * query_block, key_start : key_start + key_block] += 1
    assert (visits[visible] == 1).all()
    expected_slots = [(key_start, slot) for key_start, start, end in splits for slot in range(start, end)]
    assert sorted((task[0], task[3]) for task in tasks if task[3] >= 0) == expected_slots
    assert len(expected_slots) == slot_count
    assert sorted([*tasks[tasks[:, 3] < 0, 0], *splits[:, 0]]) == list(range(0, len(visible), key_block))


@parametrize_dtype
@pytest.mark.parametrize("has_norms", [False, True])
def test_fused_qk_norm_rope_attention_matches_reference(dtype, has_norms):
    segments, visible = build_trie_and_mask(DEVICE, None, 3)
    angles = torch.rand(len(visible), 12, generator=torch.Generator().manual_seed(0)).to(DEVICE) * 6
    rotation = RotaryTables(angles.cos(), angles.sin())

    def run_kernel(qkv, *weights):
        norms = HeadNorms(*weights, 0.1, 1.0) if weights else None
        return compute_rope_attention(
            qkv.clone(), HeadLayout(48, 24, 24, 64, 64), norms, rotation, segments, AttentionParams(0.1)
        )

    def run_reference(qkv, *weights):
        *heads, value = qkv.unflatten(1, (4, 24)).split([2, 1, 1], 1)
        if weights:
            heads = [
                compute_reference_rms_norm(tensor, 1 + weight, 0.1)
                for tensor, weight in zip(heads, weights, strict=True)
            ]
        phasors = torch.polar(torch.ones_like(angles), angles)[:, None]
        rotated = [torch.complex(*tensor.chunk(2, -1)) * phasors for tensor in heads]
        return compute_dense_attention(
            *(torch.cat([tensor.real, tensor.imag], -1) for tensor in rotated), value, visible, 0.1
        ).flatten(1)

    assert_matches_reference(run_kernel, run_reference, [(len(visible), 96), *[(24,)] * 2 * has_norms], DEVICE, dtype)


@parametrize_dtype
@pytest.mark.parametrize("shape", [(70, 40), (3000, 2304) if HAS_GPU else (3, 2304)], ids=str)
def test_fused_add_rms_norm_matches_reference(dtype, shape):
    assert_matches_reference(
        lambda x, update, weight: torch.cat(add_and_normalize(x, update, weight, NormParams(0.1, 1.0, dtype, 64, 64))),
        lambda x, update, weight: torch.cat([x + update, compute_reference_rms_norm(x + update, 1 + weight, 0.1)]),
        [shape, shape, shape[1:]],
        DEVICE,
        dtype,
    )


def read_dropout_mask(inputs, dropout):
    """Return the kernels' dropout mask, recovered by applying an identity adapter."""
    identity = torch.eye(inputs.shape[-1], device=DEVICE)
    ones = torch.ones_like(inputs, dtype=torch.float32)
    return apply_linear(ones, 0 * identity, None, LoraWeights(identity, identity, 1.0, dropout)) != 0


@parametrize_dtype
@pytest.mark.parametrize(
    ("rank", "dropout", "activation"), [(5, 0, None), (40, 0.3, "silu"), (16, 0, "gelu_pytorch_tanh")], ids=str
)
def test_folded_projections_match_reference(dtype, rank, dropout, activation):
    """There are three layers with biases, and the middle one has no adapter."""
    row_count = 1100 if HAS_GPU else 140
    width = 136
    widths = [144, 24, 40]
    weights = [
        torch.randn(size, width, generator=torch.Generator().manual_seed(size)).to(DEVICE, dtype) for size in widths
    ]

    def run_kernel(x, *parameters):
        adapters = [LoraWeights(*parameters[3:5], 2.0, dropout), None, LoraWeights(*parameters[5:], 2.0, dropout)]
        members = map(Projection, [weight.clone() for weight in weights], parameters, adapters, [None] * 3)
        terms = activation and get_activation_coefficients(activation)
        return apply_projections(x, LinearCall(ProjectionGroup(list(members), fold=True), True, object(), terms, 64))

    def run_reference(x, *parameters):
        if activation:
            gate, values = x.chunk(2, 1)
            x = values * (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh"))
        dropped = x * read_dropout_mask(x, dropout) / (1 - dropout) if dropout else x
        updates = [2 * dropped @ parameters[3].T @ parameters[4].T, 0, 2 * dropped @ parameters[5].T @ parameters[6].T]
        terms = zip(weights, parameters, updates, strict=False)
        return torch.cat([x @ weight.double().T + bias + update for weight, bias, update in terms], 1)

    adapter_shapes = [(rank, width), (widths[0], rank), (rank, width), (widths[2], rank)]
    input_shape = row_count, 2 * width if activation else width
    assert_matches_reference(
        run_kernel, run_reference, [input_shape, *((size,) for size in widths), *adapter_shapes], DEVICE, dtype
    )


def test_adapters_are_cast_once_per_weights_version():
    weight, down, up = (torch.randn(shape, device=DEVICE) for shape in ((16, 32), (4, 32), (16, 4)))
    group = ProjectionGroup([Projection(weight, None, LoraWeights(down, up, 1.0, 0.0), None)], fold=True)
    x = torch.randn(5, 32, device=DEVICE)
    call = LinearCall(group, True, object())
    first = apply_projections(x, call)
    up.data *= 2
    assert torch.equal(apply_projections(x, call), first)
    torch.testing.assert_close(
        apply_projections(x, call._replace(weights_version=object())), x @ (weight + up @ down).T, rtol=1e-4, atol=1e-4
    )


def test_extend_rows_does_not_alias_other_tensors():
    reserved = allocate_rows(torch.empty(5), 8, 64)
    assert extend_rows(reserved, 64).data_ptr() == reserved.data_ptr()
    for other in (torch.zeros(5, 72)[:, :8], reserved[1:]):
        assert extend_rows(other, 64).untyped_storage().data_ptr() != other.untyped_storage().data_ptr()


def test_dropout_masks_are_uniform_and_independent():
    torch.manual_seed(0)
    keep_mask, second_mask = (read_dropout_mask(torch.ones(1024, 64, device=DEVICE), 0.3).float() for _ in range(2))
    assert keep_mask.mean().item() == pytest.approx(0.7, abs=0.01)
    assert keep_mask.mean(0).tolist() == pytest.approx([0.7] * 64, abs=0.06)
    correlations = torch.stack(
        [tensor.flatten() for tensor in (keep_mask, second_mask, keep_mask.roll(1, 0), keep_mask.roll(1, 1))]
    ).corrcoef()
    assert correlations.triu(1).abs().max() < 0.015


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [LogitTransform(), LogitTransform(2.0, 5.0)], ids=str)
@pytest.mark.parametrize("weights_are_known", [False, True])
def test_logprobs_match_reference(monkeypatch, dtype, shape, weights_are_known):
    monkeypatch.setattr("packtrain.ops.triton.logprobs.count_chunk_rows", lambda *shape: 3)
    monkeypatch.setattr("packtrain.ops.triton.logprobs._MAX_BLOCK", 512)
    targets = torch.tensor([0, 511, 512, 900, 3], device=DEVICE)
    counts = torch.tensor([1, 3, 1, 2, 1], device=DEVICE)

    def run_kernel(*inputs):
        result = compute_chunked_logprobs(*inputs, targets, shape, loss_weights=counts if weights_are_known else None)
        return (result * counts).sum() if weights_are_known else result

    def run_reference(hidden, weight, bias):
        logits = (hidden @ weight.T + bias) * shape.scale
        logits = shape.softcap * torch.tanh(logits / shape.softcap) if shape.softcap else logits
        result = -functional.cross_entropy(logits, targets, reduction="none")
        return (result * counts).sum() if weights_are_known else result

    if dtype == torch.float16:
        # Logits of this size round to 16 bits with an error that the exponential multiplies.
        monkeypatch.setattr(torch, "randn", lambda *args, draw=torch.randn, **kwargs: draw(*args, **kwargs) / 2)
    assert_matches_reference(run_kernel, run_reference, [(5, 8), (901, 8), (901,)], DEVICE, dtype)


def test_known_loss_weights_avoid_logit_recomputation(monkeypatch):
    hidden, weight = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((4, 8), (50, 8)))
    targets = torch.arange(4, device=DEVICE)
    matmul_calls = []
    monkeypatch.setattr(torch, "mm", lambda *args, mm=torch.mm, **kwargs: matmul_calls.append(1) or mm(*args, **kwargs))
    for weights, expected_count in ((torch.ones_like(targets), 1), (None, 2)):
        matmul_calls.clear()
        compute_chunked_logprobs(hidden, weight, None, targets, LogitTransform(), loss_weights=weights).sum().backward()
        assert len(matmul_calls) == expected_count


@parametrize_dtype
def test_high_probability_token_keeps_gradient_and_counts_as_correct(dtype):
    weight = torch.eye(8, device=DEVICE, dtype=dtype)
    hidden = (20 * weight[:2]).requires_grad_()
    result = compute_chunked_logprobs(
        hidden, weight, None, torch.tensor([0, 0], device=DEVICE), LogitTransform(), return_top1=True
    )
    result[:, 0].sum().backward()
    assert hidden.grad[0, 0].item() == pytest.approx(7 * np.exp(-20), rel=0.02)
    assert result[:, 1].tolist() == [1, 0]


@pytest.mark.parametrize(("kind", "is_nested", "width"), [("nf4", True, 192), ("fp4", False, 40)])
def test_dequantization_equals_bitsandbytes(kind, is_nested, width):
    weight = torch.randn(104, width, device=DEVICE, dtype=DTYPES[-1])
    packed, state = bnb.quantize_4bit(weight, compress_statistics=is_nested, quant_type=kind)
    matrix = weight.new_full((106, width + 64), torch.nan)
    dequantize_4bit(packed, state, matrix[1:-1, :width])
    torch.testing.assert_close(matrix[1:-1, :width], bnb.dequantize_4bit(packed, state))
    assert matrix.isnan().sum() == matrix.numel() - weight.numel()


@parametrize_dtype
def test_startup_checks_pass(dtype):
    assert check_dropout("triton.dropout", torch.device(DEVICE), dtype) is None
    assert check_adamw(torch.device(DEVICE)) is None


def test_fused_adamw_matches_fp32_adamw_in_expectation():
    """Each update is below half the bf16 spacing. The second weight's size excludes it from the fused kernel."""
    weights = [torch.ones(size, device=DEVICE, dtype=torch.bfloat16) for size in (34_000, 1001, 1000)]
    fp32_weight = torch.ones(1)
    options = {"lr": 1e-3, "weight_decay": 0.5, "betas": (0.8, 0.999)}
    optimizers = (
        add_stochastic_rounding(torch.optim.AdamW, 0)(weights, **options),
        torch.optim.AdamW([fp32_weight], **options),
    )
    for gradient in (0.5, 2.0, 1.0, -0.25):
        for weight in (*weights, fp32_weight):
            weight.grad = torch.full_like(weight, gradient)
        for optimizer in optimizers:
            optimizer.step()
    for weight in weights:
        assert 1 - weight.float().mean().item() == pytest.approx(1 - fp32_weight.item(), rel=0.02)
        for key, value in optimizers[1].state[fp32_weight].items():
            assert optimizers[0].state[weight][key].float().mean().item() == pytest.approx(value.item(), rel=2e-3)


def test_fused_adamw_is_independent_of_alignment():
    weights = [torch.ones(1004, device=DEVICE, dtype=torch.bfloat16)[start : start + 1000] for start in (0, 4)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
        other = torch.ones(8, device=DEVICE, dtype=torch.bfloat16)
        other.grad = torch.ones_like(other)
        add_stochastic_rounding(torch.optim.AdamW, 0)([weight, other]).step()
    assert torch.equal(*weights)


def test_dequantization_supports_float_quant_storage():
    weight = torch.randn(16, 64, device=DEVICE)
    packed, state = bnb.quantize_4bit(weight, quant_type="nf4", quant_storage=torch.bfloat16)
    output = torch.empty_like(weight)
    dequantize_4bit(packed, state, output)
    torch.testing.assert_close(output, bnb.dequantize_4bit(packed, state))
