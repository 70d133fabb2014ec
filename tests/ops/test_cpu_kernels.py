"""Tests behavior specific to the CPU kernels. `test_ops.py` compares the ops that use them with plain autograd."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import packtrain
from packtrain.ops import dispatch, matmul
from packtrain.ops.cpu import jit, rowwise
from packtrain.ops.cpu.simd import VECTOR_WIDTH
from packtrain.ops.cpu.winograd import compute_winograd_product
from packtrain.ops.glu import compute_glu, compute_glu_with_gradients
from packtrain.ops.linear import GateInput, LoraWeights, apply_linear
from packtrain.ops.rms_norm import apply_rms_norm
from packtrain.ops.rope import apply_rope
from tests import reference, tiny
from tests.ops.test_ops import assert_matches_reference, use_thread_count

pytestmark = pytest.mark.multithreaded


@pytest.fixture(autouse=True)
def _force_cpu_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "_HAS_AVX512", True)


def make_nan_padded_tensor(rows, columns, flipped=False):
    """Return a random tensor surrounded by NaNs, so that an out-of-bounds read affects the result."""
    if flipped:
        return make_nan_padded_tensor(columns, rows).T
    return torch.full((rows + 40, columns + 100), torch.nan)[20:-20, 50:-50].normal_()


def compute_row_errors(result, expected):
    return (result - expected).norm(dim=1) / expected.norm(dim=1)


@settings(max_examples=150)
@given(
    rows=st.integers(1, 110),
    depth=st.integers(1, 150) | st.sampled_from([2303, 2304, 2305, 4609, 7000]),
    columns=st.integers(1, 150),
    rank=st.integers(0, 35),
    flipped=st.tuples(*[st.booleans()] * 5),
    adds=st.booleans(),
)
def test_winograd_matches_reference_for_any_shape_and_layout(rows, depth, columns, rank, flipped, adds):
    torch.manual_seed(0)
    shapes = (rows, depth), (depth, columns), (rows, depth), (depth, rank), (rank, columns)
    left, right, source, down, up = (
        make_nan_padded_tensor(*shape, flip) for shape, flip in zip(shapes, flipped, strict=True)
    )
    output, low_rank = compute_winograd_product(left, right, (source, down, up if adds else None) if rank else None)
    expected_low_rank = source.double() @ down.double()
    expected = left.double() @ right.double() + adds * expected_low_rank @ up.double()
    torch.testing.assert_close(low_rank.double(), expected_low_rank, rtol=0, atol=2e-5 * depth**0.5)
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=2e-5 * (depth * (1 + adds * rank)) ** 0.5)


@pytest.mark.parametrize("kind", ["sizes", "outliers", "softmax", "positive"])
def test_winograd_error_is_bounded_on_ill_conditioned_inputs(kind):
    torch.manual_seed(0)
    left = torch.randn(64, 1536)
    right = torch.randn(1536, 96)
    if kind == "sizes":
        left = left * torch.logspace(-12, 12, 64)[:, None]
        right = right * torch.logspace(-4, 0, 96)
    elif kind == "outliers":
        left[:, [0, 1, 700]] *= 1e4
    else:
        left = (8 * left).softmax(1) if kind == "softmax" else left.abs()
        right = right + 3
    expected = left.double() @ right.double()
    naive_product = torch.zeros(64, 96)
    for column, row in zip(left.T, right, strict=True):
        naive_product += column[:, None] * row
    assert (
        compute_row_errors(compute_winograd_product(left, right)[0], expected).max()
        < 2 * compute_row_errors(naive_product, expected).max()
    )


def test_winograd_handles_squares_outside_fp32_range():
    torch.manual_seed(0)
    left = torch.randn(64, 576) * torch.logspace(-34, 34, 64)[:, None]
    right = torch.randn(576, 96)
    expected = left.double() @ right.double()
    assert compute_row_errors(compute_winograd_product(left, right)[0], expected).max() < 1e-5
    assert compute_row_errors(compute_winograd_product(right.T, left.T)[0].T, expected).max() < 1e-5


def test_winograd_error_is_bounded_for_paired_outliers():
    torch.manual_seed(0)
    left = torch.randn(64, 1536)
    right = torch.randn(1536, 96)
    left[:, [0, VECTOR_WIDTH]] *= 1e4
    assert compute_row_errors(compute_winograd_product(left, right)[0], left.double() @ right.double()).max() < 3e-5


def test_winograd_rows_are_independent_of_other_rows_and_thread_count():
    torch.manual_seed(0)
    left = torch.randn(200, 100)
    right = torch.randn(100, 70)
    left[3], left[4, 9], left[5, 9], right[:, 7] = 0, torch.nan, torch.inf, 0
    with use_thread_count(1):
        output = compute_winograd_product(left, right)[0]
    assert not output[3].any() and not output[4:6].isfinite().any() and not output[6:, 7].any()
    with use_thread_count(5):
        assert torch.equal(compute_winograd_product(left[7:], right)[0], output[7:])


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_gated_lora_with_winograd_matches_reference(monkeypatch, dropout):
    monkeypatch.setattr(matmul, "_has_dedicated_adders", lambda: True)

    def compute_reference(x, gate, weight, down, up):
        eye = torch.eye(70)
        x = functional.silu(gate) * x
        mask = apply_linear(torch.ones(80, 70), 0 * eye, None, LoraWeights(eye, eye, 1.0, dropout)).double()
        return x @ weight.T + 2 * (x * mask) @ down.T @ up.T

    assert_matches_reference(
        lambda x, gate, weight, down, up: apply_linear(
            x, weight, None, LoraWeights(down, up, 2, dropout), gate=GateInput(gate, "silu")
        ),
        compute_reference,
        [(80, 70), (80, 70), (100, 70), (4, 70), (100, 4)],
    )


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_glu_matches_reference_at_extreme_values(activation):
    gate = torch.tensor(
        [[-1e4, -100, -41, -9, -1e-9, 0, 1e-9, 9, 41, 100, 1e4]], dtype=torch.float64, requires_grad=True
    )
    expected = 3 * (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh"))
    values = torch.full(gate.shape, 3.0)
    results = compute_glu_with_gradients(values, gate.float(), activation, torch.ones(gate.shape))
    for actual, expected_tensor in zip(
        results, (expected, expected / 3, *torch.autograd.grad(expected.sum(), gate)), strict=True
    ):
        torch.testing.assert_close(actual, expected_tensor.float(), rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("width", [1, 31, 33, 70])
def test_kernels_stay_within_tensor_bounds(monkeypatch, width):
    values = make_nan_padded_tensor(19, width)
    gate = make_nan_padded_tensor(19, width)
    grad = make_nan_padded_tensor(19, width)
    right = make_nan_padded_tensor(width, width)
    recorded = [grad]

    def new_empty(like, *shape):
        shape = torch.empty(*shape).shape
        is_rows = len(shape) == 2 or shape == (19, 1, width)
        recorded.append(make_nan_padded_tensor(shape[0], shape[-1]).view(shape) if is_rows else torch.empty(shape))
        return recorded[-1]

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    normed, factors = rowwise.compute_cpu_rms_norm(values, right[0], 0.1)
    results = [normed, rowwise.compute_cpu_rms_norm_gradient(values, right[0], factors, grad)]
    results += [
        *compute_glu_with_gradients(values, gate, "silu", grad),
        *compute_winograd_product(values, right, (gate, right, right)),
    ]
    if width % 2 == 0:
        results.append(rowwise.apply_cpu_rope(values[:, None], gate, grad))
    assert all(tensor.isfinite().all() for tensor in results)
    for tensor in recorded:
        assert tensor._base is None or tensor._base.isfinite().sum() == tensor.numel()


@pytest.mark.parametrize("width", [2, 24, 64, 80, 256])
def test_rope_matches_reference(width):
    """The two halves of the angle table differ here, unlike in any Llama model."""
    angles = [make_nan_padded_tensor(37, width)[None] for _ in range(2)]

    def wrap_rope(function):
        return lambda *query_and_key: torch.cat(
            function(
                *(tensor.transpose(1, 2) for tensor in query_and_key),
                *(tensor.to(query_and_key[0].dtype) for tensor in angles),
            ),
            1,
        )

    def apply_fused_rope(query, key, cos, sin):
        return apply_rope(query, cos, sin), apply_rope(key, cos, sin)

    assert_matches_reference(
        wrap_rope(apply_fused_rope), wrap_rope(apply_rotary_pos_emb), [(1, 37, 6, width), (1, 37, 2, width)]
    )


@pytest.mark.parametrize(("family", "expected_call_count"), [("llama", 8), ("qwen3", 8), ("cohere", 0), ("glm4", 0)])
def test_only_llama_style_rope_is_fused(config, tmp_path, monkeypatch, family, expected_call_count):
    """The calls cover queries and keys in two layers, forward and backward. Cohere and GLM pair adjacent columns."""
    sizes = []
    original = rowwise.apply_cpu_rope
    monkeypatch.setattr(
        rowwise, "apply_cpu_rope", lambda heads, *rest: sizes.append(len(heads)) or original(heads, *rest)
    )
    tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * 8}])
    output_directory = packtrain.train(config, base_model=tiny.make_model(tmp_path / "base", family))
    assert reference.read_run_record(output_directory)["fast_paths"]["shared_prefixes"]["used"]
    assert sizes.count(7) == expected_call_count


def test_kernels_reject_incompatible_tensors():
    rows = torch.ones(4, 8)
    for call in (
        lambda: compute_winograd_product(rows, torch.ones(7, 3)),
        lambda: compute_winograd_product(rows, torch.ones(8, 3), (rows, torch.ones(8, 2), torch.ones(2, 2))),
        lambda: compute_winograd_product(rows, torch.ones(8, 3, device="meta")),
        lambda: compute_glu(rows, rows[:1], "silu"),
        lambda: apply_rms_norm(rows, torch.ones(0), 0.1),
        lambda: rowwise.apply_cpu_rope(rows[:, None], rows, rows[:3]),
    ):
        with pytest.raises(ValueError, match=r"needs (a tensor of shape|CPU tensors)"):
            call()


def test_kernel_cache_is_reused_and_rebuilt_if_corrupt(tmp_path, monkeypatch):
    recorded = []
    compile_code = jit._emit_machine_code
    monkeypatch.setattr(jit, "_emit_machine_code", lambda *args: recorded.append(1) or compile_code(*args))

    def count_compilations(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        jit.compile_kernel.cache_clear()
        recorded.clear()
        assert apply_rms_norm(torch.full((1, 4), 2.0), torch.arange(4.0), 0).tolist() == [[0, 1, 2, 3]]
        return len(recorded)

    assert [count_compilations(tmp_path), count_compilations(tmp_path)] == [1, 0]
    (file,) = tmp_path.glob("packtrain/kernels/*")
    for corrupt_content in (b"", file.read_bytes()[:-9], bytes(file.stat().st_size)):
        file.write_bytes(corrupt_content)
        assert [count_compilations(tmp_path), count_compilations(tmp_path)] == [1, 0]
    # The cache directory cannot be created under a file.
    assert count_compilations(file) == 1


@pytest.mark.slow
@pytest.mark.skipif(jit.CPU_CAPABILITY not in ("AVX2", "AVX512"), reason="there are no narrower vectors")
def test_kernels_pass_with_narrower_simd():
    simd_variables = {"ATEN_CPU_CAPABILITY": "avx2" if jit.CPU_CAPABILITY == "AVX512" else "default"}
    selection_flags = ["-m", "not slow", "-k", "not triton and not fallback and not bfloat16"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection_flags, Path(__file__).parent]
    result = subprocess.run(command, env=os.environ | simd_variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
