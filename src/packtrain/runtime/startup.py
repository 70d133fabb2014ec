"""Reduces the startup and exit time of a command. The changes are process-wide, so the Python API skips them."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from packtrain.config.schema.root import Config
from packtrain.errors import UserError
from packtrain.utils.environment import disable_restoration
from packtrain.utils.hub import resolve_model_directory

# The libraries import these modules whenever they are installed, which takes seconds, and most runs never use them.
# Each entry maps an importing package to prefixes of module names. DeepSpeed's autotuner imports MLflow.
_LAZY_IMPORTS = {"transformers": ("datasets", "torchao"), "deepspeed": ("deepspeed.autotuning.autotuner",)}
# peft imports bitsandbytes for every adapter, and its backends import TorchInductor. They are imported only to register
# operators, so nothing would ever resolve a lazy import of them, and it is safe only in a run without bitsandbytes.
_LAZY_BITSANDBYTES_IMPORTS = {"bitsandbytes": ("bitsandbytes.backends",)}

_is_command = False
_exit_status: int | None = None


def begin_command() -> None:
    """Declare that this process runs one command and then exits."""
    global _is_command
    _is_command = True
    disable_restoration()
    # The libraries create millions of long-lived objects. Traversing them in frequent collections costs a second.
    gc.set_threshold(200_000)
    atexit.register(_skip_finalization)


def is_command() -> bool:
    return _is_command


def end_command(status: int) -> NoReturn:
    """Exit with `status`. Threads are joined and exit handlers run as usual."""
    global _exit_status
    _exit_status = status
    sys.exit(status)


def _skip_finalization() -> None:
    """Exit before the interpreter frees its objects. This runs after the exit handlers that the libraries register.

    Finalization never frees the objects that `freeze_imported_objects` froze, so nanobind would report Triton's
    types as leaked. Unfreezing them adds two seconds, so it is only the fallback for an uncaught exception or a failed
    flush.
    """
    if _exit_status is not None:
        with suppress(OSError, ValueError):
            logging.shutdown()
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(_exit_status)
    gc.unfreeze()


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Suspend garbage collection during large imports, then exclude the imported objects from later collections."""
    if not _is_command:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def defer_unused_imports(*configs: Config) -> None:
    """Make the libraries' imports of optional modules lazy in a command that runs `configs`. This needs Python 3.15."""
    if sys.version_info >= (3, 15) and _is_command:
        lazy_imports = dict(_LAZY_IMPORTS)
        if not any(map(_can_use_bitsandbytes, configs)):
            lazy_imports |= _LAZY_BITSANDBYTES_IMPORTS

        def is_lazy_import(importer: str | None, imported: str, from_list: Sequence[str] | None) -> bool:
            importing_package = (importer or "").partition(".")[0]
            return imported.startswith(lazy_imports.get(importing_package, ()))

        sys.set_lazy_imports_filter(is_lazy_import)
        sys.set_lazy_imports("all")


def _can_use_bitsandbytes(config: Config) -> bool:
    if config.quantization or config.uses_bitsandbytes_optimizer or config.trust_remote_code:
        return True
    try:
        model_directory = resolve_model_directory(
            config.base_model, config.revision_of_model, ["config.json"], "base_model"
        )
        return b"quantization_config" in (model_directory / "config.json").read_bytes()
    except (UserError, OSError):
        # Not every command needs the base model, and a command that does reports the error itself.
        return True
