"""Changes process-wide state, and restores it when a call of the Python API returns.

No other module writes `os.environ`. The random number generators and the TF32 mode are also changed by transformers, so
they are saved when the outermost scope is entered. torch and NumPy are looked up in `sys.modules` and never imported,
which keeps them out of commands that do not need them.
"""

import csv
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

_lock = threading.RLock()
_callbacks = ExitStack()
_scope_count = 0


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore the process's state on exit. If scopes nest, or overlap in threads, the last to exit restores it."""
    global _scope_count
    with _lock:
        if not _scope_count:
            _save_process_state()
        _scope_count += 1
    try:
        yield
    finally:
        with _lock:
            _scope_count -= 1
            if not _scope_count:
                _callbacks.close()


def disable_restoration() -> None:
    """Keep all later changes, as in a process that runs one command."""
    global _scope_count
    with _lock:
        _scope_count += 1


def restore_on_exit(callback: Callable[[], object]) -> None:
    """Run `callback` when `preserve_process_state` exits. Callbacks run in reverse order."""
    with _lock:
        if _scope_count:
            _callbacks.callback(callback)


def set_variables(**variables: str) -> None:
    """Set the environment variables `variables`."""
    os.environ.update(variables)


def set_default_variables(**variables: str) -> None:
    """Set those of the environment variables `variables` that are unset."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def unset_variable(name: str) -> None:
    os.environ.pop(name, None)


def ignore_warnings() -> None:
    warnings.simplefilter("ignore")


def set_log_level(logger: logging.Logger, level: int) -> None:
    restore_on_exit(partial(logger.setLevel, logger.level))
    logger.setLevel(level)


def set_torch_thread_count(thread_count: int) -> None:
    """Set the number of intra-op threads. The caller must have imported torch."""
    torch = sys.modules["torch"]
    restore_on_exit(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)


def increase_csv_field_limit(char_count: int) -> None:
    """Let the `csv` module parse fields of at least `char_count` characters."""
    if csv.field_size_limit() < char_count:
        previous_limit = csv.field_size_limit(char_count)
        restore_on_exit(partial(csv.field_size_limit, previous_limit))


class TorchRandomState:
    """A snapshot of torch's global random number generators. The caller must have imported torch."""

    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self._seed = torch.initial_seed()
        self._cpu_state = torch.get_rng_state()
        # Reading the CUDA generators would initialize CUDA.
        self._cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._mps_state = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None

    def restore_generators(self) -> None:
        torch = sys.modules["torch"]
        if self._cuda_states:
            torch.cuda.set_rng_state_all(self._cuda_states)
        elif torch.cuda.is_initialized() or torch.initial_seed() != self._seed:
            # CUDA was uninitialized at the snapshot, so its only state was the seed that torch.manual_seed queued.
            torch.cuda.manual_seed_all(self._seed)
        if self._mps_state is not None:
            torch.mps.set_rng_state(self._mps_state)
        torch.set_rng_state(self._cpu_state)


def _save_process_state() -> None:
    """Register the callbacks that restore the state that libraries change too."""
    _callbacks.callback(_restore_variables, dict(os.environ))
    _callbacks.enter_context(warnings.catch_warnings())
    _callbacks.callback(random.setstate, random.getstate())
    if numpy_random := sys.modules.get("numpy.random"):
        _callbacks.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
    else:
        _callbacks.callback(_reset_numpy)
    if torch := sys.modules.get("torch"):
        _callbacks.callback(TorchRandomState().restore_generators)
        _callbacks.callback(setattr, torch.backends, "fp32_precision", torch.backends.fp32_precision)
    else:
        _callbacks.callback(_reset_torch)


def _restore_variables(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})


def _reset_numpy() -> None:
    """If NumPy was first imported inside the scope, give it the random seed of a fresh import."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _reset_torch() -> None:
    """If torch was first imported inside the scope, give it the random seed and the TF32 mode of a fresh import."""
    if torch := sys.modules.get("torch"):
        torch.seed()
        torch.backends.fp32_precision = "none"
