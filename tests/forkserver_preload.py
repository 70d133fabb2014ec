"""Imports the libraries once in the fork server of `tests.forks`, so that its child processes start without imports."""

import atexit
import gc
import importlib
import os

from tests import processes, speedups

MODULES = (
    "packtrain.cli.arguments",
    "packtrain.training.launch",
    "packtrain.planning.run_estimate",
    "packtrain.training.builder",
    "packtrain.ops.cpu.attention",
    "bitsandbytes",
    "pytest",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
)

# The libraries detect devices when they are imported.
os.environ.update(processes.ENVIRONMENT, DS_ACCELERATOR="cpu")
gc.disable()
try:
    speedups.cache_package_metadata()
    importlib.import_module("packtrain.runtime.device").disable_bitsandbytes_downloads()
    speedups.skip_accelerator_seeding()
    speedups.import_deepspeed_without_mlflow()
    for name in MODULES:
        importlib.import_module(name)
    # The first access runs a compiler to probe DeepSpeed's ops, which each rank would repeat.
    getattr(importlib.import_module("deepspeed.ops"), "__compatible_ops__", None)
    # A process builds these tables when it loads its first model.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
except ModuleNotFoundError as error:
    # The server ignores an ImportError, so after a rename each child would silently repeat the imports.
    if error.name.startswith("packtrain"):
        raise RuntimeError(f"the fork server cannot preload {error.name}") from error
finally:
    gc.freeze()
    gc.enable()
    # Otherwise nanobind reports Triton's frozen types as leaked when the server exits.
    atexit.register(gc.unfreeze)
