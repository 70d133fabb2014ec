"""Tests, without a GPU, that the Triton kernels compile for real GPU architectures and are not recompiled."""

import json
import re
import sys
from pathlib import Path

import pytest

import packtrain
from tests import processes

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 120: 99}


def run_compiler(argument):
    environment = processes.ENVIRONMENT | {"TRITON_INTERPRET": "0"}
    return json.loads(
        processes.run_command(sys.executable, "-m", "tests.ops.compile_kernels", argument, env=environment).stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY_KIB)
def test_every_kernel_compiles_within_shared_memory(architecture):
    sources = "".join(path.read_text() for path in Path(packtrain.__file__).parent.glob("ops/triton/**/*.py"))
    shared_bytes = run_compiler(str(architecture))
    assert set(shared_bytes) == set(re.findall(r"@triton.jit.*\ndef (\w+_kernel)\(", sources))
    assert max(shared_bytes.values()) <= SHARED_MEMORY_KIB[architecture] << 10, shared_bytes


@pytest.mark.slow
def test_new_token_counts_do_not_recompile():
    counts = run_compiler("variants")
    assert counts[0] > 10
    assert set(counts) == {counts[0]}
