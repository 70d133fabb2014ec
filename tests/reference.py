"""Computes reference results with stock transformers and peft, one example at a time, without importing packtrain."""

import json
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText


def load_reference_model(base_model, adapter=None, **options):
    is_mistral3 = '"mistral3"' in (Path(base_model) / "config.json").read_text() if Path(base_model).is_dir() else False
    model = (AutoModelForImageTextToText if is_mistral3 else AutoModelForCausalLM).from_pretrained(
        base_model, dtype=torch.float32, attn_implementation="eager", **options
    )
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def compute_mean_loss(model, rows):
    loss_sum = token_count = 0
    for row in rows:
        if "dynamic" in str(getattr(model.config, "rope_parameters", "")):
            # Dynamic RoPE keeps the frequencies of the longest input until a short input resets them.
            model(input_ids=torch.tensor([[1]]), use_cache=False)
        logits = model(input_ids=torch.tensor([row["input_ids"]], device=model.device), use_cache=False).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:], device=model.device)
        loss_sum = loss_sum + torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
        token_count += int((labels != -100).sum())
    return loss_sum / token_count


def train_with_sgd(model, steps, learning_rate):
    """Train in place on each step's rows, and return the losses."""
    optimizer = torch.optim.SGD(
        [parameter for parameter in model.parameters() if parameter.requires_grad], lr=learning_rate
    )
    losses = []
    model.train()
    for rows in steps:
        loss = compute_mean_loss(model, rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def copy_trainable_weights(model):
    return {
        name: parameter.detach().to("cpu", copy=True)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def compute_max_update_error(initial, expected, actual):
    """Return the largest relative error of any tensor's update, and that tensor's name.

    The denominator is at least 1/1000 of the largest update, because a smaller update is mostly rounding error.
    """
    assert expected.keys() == actual.keys()
    update_norms = {name: (expected[name] - initial[name]).norm() for name in initial}
    assert max(update_norms.values()) > 0
    min_norm = max(update_norms.values()) / 1000
    errors = {name: (actual[name] - expected[name]).norm() / max(update_norms[name], min_norm) for name in initial}
    return max((float(error.nan_to_num(torch.inf)), name) for name, error in errors.items())


def assert_same_updates(initial, expected, actual, tolerance=1e-4):
    error, name = compute_max_update_error(initial, expected, actual)
    assert error <= tolerance, f"{name} is off by {error:.2g}"


def load_saved_weights(directory):
    (file,) = Path(directory).glob("*.safetensors")
    return load_file(file)


def assert_identical_weights(first, second):
    first = load_saved_weights(first)
    second = load_saved_weights(second)
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def read_metrics(output_directory, key="loss"):
    lines = map(json.loads, (Path(output_directory) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def read_run_record(output_directory):
    return json.loads((Path(output_directory) / "run.json").read_text())


def assert_same_run(first, second):
    """Assert that two output directories have bit-identical weights and equal deterministic metrics."""
    assert_identical_weights(first, second)
    assert read_deterministic_metrics(first) == read_deterministic_metrics(second)


def read_deterministic_metrics(output_directory):
    nondeterministic_keys = ("seconds", "peak_memory_bytes", "flop_utilisation")
    return [
        {key: line[key] for key in line if key not in nondeterministic_keys}
        for line in read_metrics(output_directory, "step")
    ]
