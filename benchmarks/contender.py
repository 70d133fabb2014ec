"""Trains one epoch with one framework, instrumented like every other, and writes result.json.

    python contender.py packtrain|trl|axolotl CONFIG.yml [VARIANT]

CONFIG.yml must contain JSON. The hooks rely on all three frameworks using `from_pretrained` and transformers' Trainer.
"""

import ctypes
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainerCallback

RESULT: dict[str, Any] = {"warmup_seconds": 0.0, "step_ends": [], "step_tokens": [], "loss_sum": 0.0, "supervised": 0}
EVAL_BATCHES: list[tuple[float, int]] = []
TIME_SLICE: dict[str, Any] = {"target_count": 0, "paused_seconds": 0.0, "deadline": 0.0}
ON_GPU = torch.cuda.is_available()


def read_clock() -> float:
    """Return the current time minus the seconds for which this process was suspended."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.time() - TIME_SLICE["paused_seconds"]


def yield_cpu(target_count: int) -> None:
    """On a CPU, suspend this process once its one-second time slice has expired, so that another framework can run.

    `target_count` is the number of target tokens that are about to be scored. Their total measures progress.
    """
    if not ON_GPU and time.time() > TIME_SLICE["deadline"]:
        Path("progress").write_text(str(TIME_SLICE["target_count"]))
        stop_time = time.time()
        os.kill(os.getpid(), signal.SIGSTOP)
        TIME_SLICE["paused_seconds"] += time.time() - stop_time
        TIME_SLICE["deadline"] = time.time() + 1
    TIME_SLICE["target_count"] += target_count


def wrap_attribute(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with a function that calls `wrapper(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def make_timing_wrapper(key: str) -> Callable[..., Any]:
    """Return a wrapper for `wrap_attribute` that stores the first call's duration in `RESULT[key]`."""

    def time_call(original: Any, *args: Any, **kwargs: Any) -> Any:
        start_time = read_clock()
        result = original(*args, **kwargs)
        RESULT[key] = RESULT.get(key) or read_clock() - start_time
        return result

    return time_call


def read_memory_bytes(field: str) -> int:
    """Return the current (`field` is VmRSS) or peak (VmHWM) memory use of the training device."""
    if ON_GPU:
        return torch.cuda.max_memory_allocated() if field == "VmHWM" else torch.cuda.memory_allocated()
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def instrument_model_loading() -> None:
    """Make `from_pretrained` record the memory use after loading and reset the peak."""
    original_load = PreTrainedModel.from_pretrained.__func__

    def load_and_measure(cls: Any, *args: Any, **kwargs: Any) -> Any:
        model = original_load(cls, *args, **kwargs)
        ctypes.CDLL(None).malloc_trim(0)
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")
        RESULT["loaded_bytes"] = read_memory_bytes("VmRSS")
        return model

    PreTrainedModel.from_pretrained = classmethod(load_and_measure)


class StepTimerCallback(TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        RESULT["start_time"] = read_clock()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        RESULT["step_tokens"].append(0)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        RESULT["step_ends"].append(read_clock())
        RESULT["peak_bytes"] = read_memory_bytes("VmHWM")


def train_with_timer(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    trainer.add_callback(StepTimerCallback())
    return original(trainer, *args, **kwargs)


def record_sft_step(original: Any, trainer: Any, model: Any, inputs: Any, num_items_in_batch: Any) -> Any:
    """Run a peer's `training_step`, and record its token count and summed loss.

    The returned loss is the batch's share of the step's mean. In axolotl, it is the batch's own mean divided by the
    number of accumulation steps.
    """
    # The counts remain tensors to avoid synchronizing with a GPU.
    RESULT["step_tokens"][-1] += inputs.get("attention_mask", torch.ones_like(inputs["labels"])).count_nonzero()
    target_count = (inputs["labels"][:, 1:] != -100).sum()
    RESULT["supervised"] += target_count
    yield_cpu(0 if ON_GPU else int(target_count))
    loss = original(trainer, model, inputs, num_items_in_batch)
    RESULT["loss_sum"] += loss * (
        target_count * trainer.current_gradient_accumulation_steps if num_items_in_batch is None else num_items_in_batch
    )
    return loss


def record_dpo_step(original: Any, trainer: Any, model: Any, inputs: Any, *args: Any) -> Any:
    pair_count = len(inputs["input_ids"]) // 2
    RESULT["step_tokens"][-1] += inputs["attention_mask"].count_nonzero()
    RESULT["supervised"] += pair_count
    loss = original(trainer, model, inputs, *args)
    RESULT["loss_sum"] += loss * pair_count * trainer.current_gradient_accumulation_steps
    return loss


def record_prediction_step(original: Any, trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Record each batch's loss and target count, because Trainer's evaluation loss is a mean of batch means."""
    target_count = int((inputs["labels"][:, 1:] != -100).sum())
    yield_cpu(target_count)
    outputs = original(trainer, model, inputs, *args, **kwargs)
    EVAL_BATCHES.append((float(outputs[0]), target_count))
    return outputs


def evaluate_peer(trainer: Any) -> None:
    wrap_attribute(type(trainer), "prediction_step", record_prediction_step)
    make_timing_wrapper("eval_seconds")(trainer.evaluate)
    RESULT["eval_loss"] = sum(loss * count for loss, count in EVAL_BATCHES) / sum(count for _, count in EVAL_BATCHES)
    # Disable evaluation during training.
    trainer.args.eval_strategy = "no"
    trainer.args.eval_on_start = False


def yield_before_head(original: Any, head: Any, hidden: Any, *args: Any) -> Any:
    if "start_time" in RESULT:
        yield_cpu(len(hidden))
    return original(head, hidden, *args)


def run_packtrain(path: str, config: dict[str, Any]) -> None:
    from packtrain.cli.main import main
    from packtrain.model import loading
    from packtrain.model.packed import causal_lm
    from packtrain.training.trainer import PackTrainer

    # The CPU kernels compile during the probe, so its duration counts as training time.
    wrap_attribute(loading, "select_optimizations", make_timing_wrapper("warmup_seconds"))
    wrap_attribute(PackTrainer, "evaluate", make_timing_wrapper("eval_seconds"))
    wrap_attribute(causal_lm, "compute_head_logprobs", yield_before_head)
    sys.argv[1:] = ["train", path]
    try:
        main()
    except SystemExit as exit_request:
        if exit_request.code:
            raise
    output_directory = Path(config["output_dir"])
    fast_paths = json.loads((output_directory / "run.json").read_text())["fast_paths"]
    for name in ("shared_prefixes", "chunked_head"):
        if not fast_paths[name]["used"]:
            sys.exit(f"the optimization {name} was not used: {fast_paths[name]['reason']}")
    count_key = "examples" if config.get("rl") else "supervised_tokens"
    lines = list(map(json.loads, (output_directory / "metrics.jsonl").read_text().splitlines()))
    steps = [line for line in lines if "loss" in line]
    RESULT.update(
        step_tokens=[step["tokens"] for step in steps],
        computed=sum(step["computed_tokens"] for step in steps),
        loss_sum=sum(step["loss"] * step[count_key] for step in steps),
        supervised=sum(step[count_key] for step in steps),
        eval_loss=lines[0].get("eval_loss"),
    )


def run_trl(path: str, config: dict[str, Any], variant: str) -> None:
    from trl_peer import build_dpo_trainer, build_trainer

    if config.get("rl"):
        from trl import DPOTrainer

        wrap_attribute(DPOTrainer, "_precompute_ref_logps", make_timing_wrapper("warmup_seconds"))
        wrap_attribute(Trainer, "training_step", record_dpo_step)
        build_dpo_trainer(config, variant, ON_GPU).train()
        return
    trainer = build_trainer(config, variant, ON_GPU)
    if config.get("test_datasets"):
        evaluate_peer(trainer)
    wrap_attribute(Trainer, "training_step", record_sft_step)
    trainer.train()


def run_axolotl(path: str, config: dict[str, Any]) -> None:
    from axolotl.cli.train import do_cli

    if config.get("test_datasets"):
        wrap_attribute(
            Trainer, "train", lambda train, trainer, **kwargs: evaluate_peer(trainer) or train(trainer, **kwargs)
        )
    wrap_attribute(Trainer, "training_step", record_sft_step)
    do_cli(path)


if __name__ == "__main__":
    name, path, *variant = sys.argv[1:]
    instrument_model_loading()
    wrap_attribute(Trainer, "train", train_with_timer)
    globals()[f"run_{name}"](path, json.loads(Path(path).read_text()), *variant)
    Path("result.json").write_text(json.dumps(RESULT, default=torch.Tensor.item))
