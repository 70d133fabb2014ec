"""Removes fixed costs of third-party libraries that hundreds of tiny runs would repeat. No result changes."""

import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import sys


def import_deepspeed_without_mlflow():
    """Import DeepSpeed if it is installed, as accelerate would later. Its autotuner would import MLflow, for 3 s."""
    if "mlflow" in sys.modules or not importlib.util.find_spec("deepspeed"):
        return
    sys.modules["mlflow"] = None
    try:
        importlib.import_module("deepspeed")
    finally:
        del sys.modules["mlflow"]


def cache_package_metadata():
    """Parse each package's metadata once. accelerate parses it whenever it checks that a package is installed."""
    importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)


def skip_accelerator_seeding():
    """Seed only the CPU. For each absent accelerator, `torch.manual_seed` formats a stack trace at every step."""
    import torch

    for backend in (torch.cuda, torch.xpu, torch.mtia):
        backend.manual_seed_all = lambda seed: None


def optimize_triton_interpreter():
    """Skip two steps of Triton's interpreter that have no effect and take almost half of its time."""
    from triton.runtime import interpreter

    # The interpreter computes an overflow check for each integer operation, and discards it unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each call of a device function scans `triton.language` for builtins to replace. Within one kernel launch, only
    # the first scan of each namespace finds any.
    patch_builtins, launch_kernel = interpreter._patch_builtin, interpreter.GridExecutor.__call__
    patched_namespaces = set()

    def patch_builtins_once(namespace, *args):
        if namespace not in patched_namespaces:
            patched_namespaces.add(namespace)
            patch_builtins(namespace, *args)

    def reset_and_launch_kernel(*args, **kwargs):
        patched_namespaces.clear()
        return launch_kernel(*args, **kwargs)

    interpreter._patch_builtin = patch_builtins_once
    interpreter.GridExecutor.__call__ = reset_and_launch_kernel
