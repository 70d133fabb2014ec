"""Options, process settings and fixtures that all tests share."""

import gc
import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Set before NumPy is imported. OpenBLAS's idle threads spin, which adds half to the time of Triton's interpreter.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import torch

# Triton reads this when it is imported, which transformers does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from packtrain.ops.dispatch import CPU_KERNELS, enable_kernels
from tests import forks, quick_tier, speedups, tiny

DEFAULT_THREAD_COUNT = torch.get_num_threads()

# Imports create millions of long-lived objects, which the default threshold would scan many times.
gc.set_threshold(200_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a sample of every test file, without the slow tests")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        selected = quick_tier.select_quick_tests(items)
        config.hook.pytest_deselected(items=list(set(items) - set(selected)))
        items[:] = selected


def pytest_unconfigure():
    """Unfreeze the objects, or they are never freed and nanobind reports Triton's types as leaked at exit."""
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _apply_speedups():
    speedups.cache_package_metadata()
    if not torch.cuda.is_available():
        speedups.skip_accelerator_seeding()
        speedups.import_deepspeed_without_mlflow()
        if importlib.util.find_spec("triton"):
            speedups.optimize_triton_interpreter()


@pytest.fixture(autouse=True)
def _freeze_existing_objects():
    """Each run triggers full garbage collections, and scanning the libraries' objects takes longer than its steps."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _set_thread_count(request):
    """Use one thread, which is faster on tiny tensors. Slow tests compare with subprocesses, which use the default."""
    is_multithreaded = any(map(request.node.get_closest_marker, ("slow", "multithreaded")))
    torch.set_num_threads(DEFAULT_THREAD_COUNT if is_multithreaded else 1)


@pytest.fixture(autouse=True)
def _kill_leftover_processes():
    yield
    forks.kill_child_processes()


@pytest.fixture(autouse=True)
def _enable_default_kernels():
    """Undo the process-wide kernel selection of the previous test's model."""
    enable_kernels(CPU_KERNELS)


@pytest.fixture(scope="session")
def corpus():
    """The directory of public datasets, which is not part of the repository."""
    if not os.environ.get("PACKTRAIN_CORPUS"):
        pytest.skip("PACKTRAIN_CORPUS is not set")
    return Path(os.environ["PACKTRAIN_CORPUS"])


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def config(tmp_path, tiny_llama):
    """A config for plain SGD in fp32 on `tiny.make_shared_prefix_rows`."""
    return {
        "base_model": tiny_llama,
        "datasets": [{"path": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_shared_prefix_rows())}],
        "dataset_prepared_path": str(tmp_path / "cache"),
        "output_dir": str(tmp_path / "out"),
        "sequence_len": 48,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler": "constant",
        "max_grad_norm": 0,
        "bf16": False,
    }


@pytest.fixture
def chats(config, tmp_path):
    """A config that trains a tiny model until it memorises the answers to six questions."""
    rows = [
        {"messages": [{"role": "user", "content": f"{number}?"}, {"role": "assistant", "content": f"{word} é. end"}]}
        for number, word in enumerate(["one", "two", "three", "four", "five", "six"], 1)
    ]
    training_options = {
        "optimizer": "adamw_torch",
        "learning_rate": 0.01,
        "batch_size": 6,
        "num_epochs": 60,
        "saves_per_epoch": 0,
    }
    data = {"datasets": [{"path": tiny.write_rows(tmp_path / "chats.jsonl", rows)}], "chat_template": "chatml"}
    return config | training_options | data | {"sequence_len": 200}
