"""Tests that API calls restore the process-wide state that they change."""

import csv
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers.training_args
from transformers import set_seed

import packtrain
from packtrain.training import arguments
from packtrain.utils.environment import increase_csv_field_limit, preserve_process_state, set_torch_thread_count
from tests import processes


def draw_random_values():
    values = [random.random(), np.random.rand(), torch.rand(1).item()]
    if torch.cuda.is_available():
        values.append(torch.rand(1, device="cuda").item())
    return values


def test_api_calls_restore_random_generators(config):
    set_seed(7)
    expected = [draw_random_values() for _ in range(3)]
    set_seed(7)
    actual = [draw_random_values()]
    packtrain.train(config, max_steps=1)
    actual.append(draw_random_values())
    session = packtrain.inference(config, max_new_tokens=2, temperature=1)
    session.ask("Why?")
    list(session.iter_completions([("prompt", "Why?")]))
    actual.append(draw_random_values())
    assert actual == expected


def test_session_samples_advance_and_ignore_global_seed(config):
    def sample_texts(global_seed):
        session = packtrain.inference(config, checkpoint="base", max_new_tokens=6, temperature=5)
        texts = []
        for _ in range(3):
            torch.manual_seed(global_seed)
            texts.append(session.ask("Why?").text)
        return texts

    texts = sample_texts(0)
    assert len(set(texts)) == 3
    assert sample_texts(1) == texts


def test_train_restores_tf32_mode(config, monkeypatch):
    original_class = arguments.SingleDeviceArguments
    modes_during_call = []

    def build_tf32_arguments(**kwargs):
        """Request TF32 as packtrain does on an Ampere GPU."""
        training_arguments = original_class(**kwargs | {"tf32": True})
        modes_during_call.append(torch.backends.cuda.matmul.fp32_precision)
        return training_arguments

    monkeypatch.setattr(transformers.training_args, "is_torch_tf32_available", lambda: True)
    monkeypatch.setattr(arguments, "SingleDeviceArguments", build_tf32_arguments)
    expected = torch.backends.cuda.matmul.fp32_precision
    packtrain.train(config, max_steps=1)
    assert modes_during_call == ["tf32"]
    assert torch.backends.cuda.matmul.fp32_precision == expected != "tf32"


def test_scope_restores_thread_count_and_csv_limit():
    thread_count = torch.get_num_threads()
    field_limit = csv.field_size_limit()
    with preserve_process_state():
        set_torch_thread_count(thread_count + 1)
        increase_csv_field_limit(field_limit + 1)
        assert (torch.get_num_threads(), csv.field_size_limit()) == (thread_count + 1, field_limit + 1)
    assert (torch.get_num_threads(), csv.field_size_limit()) == (thread_count, field_limit)


@pytest.mark.slow
def test_libraries_imported_inside_scope_are_reset():
    script = """
from packtrain.utils.environment import preserve_process_state
with preserve_process_state():
    import numpy, torch
    default_mode = torch.backends.fp32_precision
    torch.backends.fp32_precision = "tf32"
    torch.manual_seed(7)
    numpy.random.seed(7)
assert torch.backends.fp32_precision == default_mode
assert torch.initial_seed() != 7
assert numpy.random.rand() != numpy.random.RandomState(7).rand()
"""
    processes.run_command(sys.executable, "-c", script)


def test_only_environment_module_writes_variables():
    write_pattern = re.compile(r"os\.environ(\.(update|setdefault|pop)\(|\[[^]]*\] \+?= | \|= )|del os\.environ")
    paths = Path(packtrain.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if write_pattern.search(path.read_text())] == ["environment.py"]
