"""Compiles a kernel to machine code for this CPU, and caches the code on disk for later processes."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

import torch
from llvmlite import binding, ir

from packtrain.ops.cpu.tracing import FLOAT, INDEX, POINTER, Array, Value, Variable, current_builder, emit_while
from packtrain.storage.atomic_io import write_atomic

CPU_NAME = binding.get_host_cpu_name()
# This comes from torch, so that ATEN_CPU_CAPABILITY applies to these kernels too.
CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()

_FEATURES = binding.get_host_cpu_features()
_FEATURES.update({name: False for name in _FEATURES if "avx512" in name and CPU_CAPABILITY != "AVX512"})
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))

binding.initialize_native_target()
binding.initialize_native_asmprinter()
binding.initialize_native_asmparser()

# For each argument, a tensor's (dtype, ndim), or (None, 0) for an integer.
ArgumentTypes = tuple[tuple[torch.dtype | None, int], ...]


@cache
def compile_kernel(
    kernel: Callable[..., None], argument_types: ArgumentTypes, **constants: object
) -> tuple[int, binding.ExecutionEngine]:
    """Return the address of the function that `_trace_kernel` defines, and the engine that owns its memory."""
    target_machine = binding.Target.from_default_triple().create_target_machine(CPU_NAME, _FEATURES.flatten(), jit=True)
    target = CPU_NAME, CPU_CAPABILITY, _FEATURES, target_machine.triple, binding.llvm_version_info
    cache_key = repr((kernel.__module__, kernel.__name__, argument_types, constants, target)).encode() + _SOURCES
    code = _load_or_compile(
        cache_key, lambda: _emit_machine_code(_trace_kernel(kernel, argument_types, constants), target_machine)
    )
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address("work"), engine


def _load_or_compile(cache_key: bytes, compile_code: Callable[[], bytes]) -> bytes:
    """Return the cached machine code for `cache_key`, or compile and cache it.

    A cache file begins with the code's SHA-256 digest, so a truncated or corrupt file is rebuilt.
    """
    try:
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "packtrain", "kernels")
    except RuntimeError:
        # A container's user may have no home directory.
        return compile_code()
    cache_path = cache_directory / hashlib.sha256(cache_key).hexdigest()
    with suppress(OSError):
        cached_bytes = cache_path.read_bytes()
        if cached_bytes[:32] == hashlib.sha256(cached_bytes[32:]).digest():
            return cached_bytes[32:]
    code = compile_code()
    with suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
        with write_atomic(cache_path, cache_path.with_suffix(f".{uuid4().hex}.partial")) as temporary_path:
            temporary_path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _emit_machine_code(ir_module: ir.Module, target_machine: binding.TargetMachine) -> bytes:
    module = binding.parse_assembly(str(ir_module))
    options = binding.create_pipeline_tuning_options(speed_level=1)
    module.triple = target_machine.triple
    module.data_layout = str(target_machine.target_data)
    options.loop_unrolling = False
    module.verify()
    pass_builder = binding.create_pass_builder(target_machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return target_machine.emit_object(module)


def _trace_kernel(
    kernel: Callable[..., None], argument_types: ArgumentTypes, constants: dict[str, object]
) -> ir.Module:
    """Return a module with the worker function, which claims and runs tasks until none is left.

    Its one argument points to 64-bit words: the next task index, the task count, and then the kernel's arguments. A
    tensor is encoded as its address, its shape, and its strides except the last.
    """
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), "work")
    ir_builder = ir.IRBuilder(function.append_basic_block())
    current_builder.set(ir_builder)
    argument_block = Array(function.args[0], INDEX, [], [1])
    words = (argument_block.load_scalar(index) for index in range(1, 1 << 16))
    task_count = next(words)
    arguments: list[Array | Value] = []
    for dtype, ndim in argument_types:
        first_word = next(words)
        if dtype:
            element_type = FLOAT if dtype == torch.float32 else ir.IntType(8 * dtype.itemsize)
            shape = [next(words) for _ in range(ndim)]
            strides = [next(words) for _ in range(ndim - 1)]
            pointer = ir_builder.inttoptr(first_word.ir_value, POINTER)
            arguments.append(Array(pointer, element_type, shape, [*strides, 1]))
        else:
            arguments.append(first_word)
    task = Variable(0)

    def claim_task() -> Value:
        task.value = Value(ir_builder.atomic_rmw("add", argument_block.pointer, INDEX(1), "monotonic"))
        return task.value < task_count

    for _ in emit_while(claim_task):
        kernel(task.value, *arguments, **constants)
    ir_builder.ret_void()
    return function.module
