"""Cross-compiles the Triton kernels without a GPU, and prints the result as JSON.

    python -m tests.ops.compile_kernels ARCHITECTURE|variants

The passes run on CPU tensors with every launch skipped, so the kernels get the arguments that training gives them.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from packtrain.branch import Branch
from packtrain.ops.attention.metadata import AttentionParams, TrieMetadata
from packtrain.ops.attention.reference import compute_trie_attention
from packtrain.ops.checks import check_adamw
from packtrain.ops.dispatch import TRITON_KERNELS, enable_kernels
from packtrain.ops.glu import get_activation_coefficients
from packtrain.ops.linear import LoraWeights, Projection
from packtrain.ops.logprobs import LogitTransform, compute_chunked_logprobs
from packtrain.ops.transfer import copy_to_device
from packtrain.ops.triton.attention.autograd import HeadLayout, compute_rope_attention
from packtrain.ops.triton.dequantize import dequantize_4bit
from packtrain.ops.triton.linear import LinearCall, apply_projections
from packtrain.ops.triton.projections import ProjectionGroup
from packtrain.ops.triton.rms_norm import NormParams, add_and_normalize
from packtrain.ops.triton.rope import HeadNorms, RotaryTables
from packtrain.packing.trie import PackLayout, build_pack


class CompileOnlyDriver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class QuantState:
    """The fields of bitsandbytes' class that the kernel reads."""

    def __init__(self, is_outer=False):
        self.nested = not is_outer
        self.blocksize = 256 if is_outer else 64
        self.absmax = torch.zeros(64, dtype=torch.float32 if is_outer else torch.uint8)
        self.code = self.offset = torch.zeros(256)
        self.state2 = None if is_outer else QuantState(is_outer=True)


def create_weight(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def build_trie_metadata(lengths):
    """Build the metadata for examples of `lengths` that share one token, with unaligned index arrays as in a pack."""
    rows = [np.array([0] + [index + 1] * length, dtype=np.int32) for index, length in enumerate(lengths)]
    pack = build_pack([[Branch(ids, np.arange(len(ids)) > 0)] for ids in rows], PackLayout())
    *trie, tokens = copy_to_device([pack.paths, pack.subtree_ends, pack.positions, pack.tokens], np.int64, "cpu")
    return TrieMetadata.from_host(pack, *trie), tokens


def run_layer_and_head(lengths, vocab_size):
    trie_metadata, targets = build_trie_metadata(lengths)
    hidden = create_weight(len(targets), 512)
    norm_params = NormParams(1e-6, 0.0, torch.bfloat16, 64, 64)
    hidden, x = add_and_normalize(hidden, hidden, create_weight(512), norm_params)
    lora = LoraWeights(
        create_weight(16, 512, dtype=torch.float32), create_weight(256, 16, dtype=torch.float32), 2.0, 0.1
    )
    qkv = ProjectionGroup([Projection(create_weight(256, 512).detach(), None, lora, None) for _ in range(3)], fold=True)
    x = apply_projections(x, LinearCall(qkv, training=True))
    norms = HeadNorms(create_weight(128), create_weight(128), 1e-6, 0.0)
    rotation = RotaryTables(*[create_weight(len(targets), 128).detach()] * 2)
    x = compute_rope_attention(
        x, HeadLayout(512, 128, 128, 64, 64), norms, rotation, trie_metadata, AttentionParams(0.1)
    )
    lora = LoraWeights(
        create_weight(16, 256, dtype=torch.float32), create_weight(512, 16, dtype=torch.float32), 2.0, 0.0
    )
    down = ProjectionGroup([Projection(create_weight(512, 256).detach(), None, lora, None)], fold=True)
    x = apply_projections(x, LinearCall(down, True, None, get_activation_coefficients("gelu_pytorch_tanh"), 64))
    compute_chunked_logprobs(
        hidden + x, create_weight(vocab_size, 512).detach(), None, targets, LogitTransform(0.5, 30.0)
    ).sum().backward()


def run_other_kernels(architecture):
    trie_metadata, tokens = build_trie_metadata([20])
    cases = [
        (64, torch.bfloat16, AttentionParams(0.1, 128, None, create_weight(4))),
        (256, torch.float16, AttentionParams(0.1, 512, 50.0)),
    ]
    # The fp32 tiles are the same on every target, and this one has the least shared memory.
    if architecture == 89:
        cases.append((256, torch.float32, AttentionParams(0.1)))
    for head_dim, dtype, attention_params in cases:
        inputs = [create_weight(len(tokens), head_count, head_dim, dtype=dtype) for head_count in (4, 2, 2)]
        output = compute_trie_attention(*inputs, trie_metadata, attention_params)
        output.backward(torch.ones_like(output))
    dequantize_4bit(torch.zeros(2048, 1, dtype=torch.uint8), QuantState(), create_weight(32, 128).detach())
    check_adamw(torch.device("cpu"))


def measure_shared_memory(architecture):
    """Return each kernel's maximum shared memory over its variants, in bytes."""
    shared_bytes = {}

    def compile_kernel(function, *args, warmup, run=triton.JITFunction.run, **options):
        kernel = run(function, *args, warmup=True, **options)
        shared_bytes[function.__name__] = max(kernel.metadata.shared, shared_bytes.get(function.__name__, 0))

    triton.JITFunction.run = compile_kernel
    run_layer_and_head([20], 9000)
    run_other_kernels(architecture)
    return shared_bytes


def count_variants():
    """Return the number of distinct compiled kernels after each of several differently shaped packs."""
    keys = set()
    counts = []
    # A hook that returns True skips the compilation and the launch.
    triton.knobs.runtime.jit_cache_hook = lambda *, key, fn, **kwargs: keys.add((fn.name, key)) or True
    for lengths in ([20], [1], [2], [16], [64], [15, 17, 31], [300, 25]):
        run_layer_and_head(lengths, 100)
        counts.append(len(keys))
    return counts


if __name__ == "__main__":
    enable_kernels(TRITON_KERNELS)
    target = None if sys.argv[1] == "variants" else int(sys.argv[1])
    triton.runtime.driver.set_active(CompileOnlyDriver(target or 90))
    print(json.dumps(measure_shared_memory(target) if target else count_variants()))
