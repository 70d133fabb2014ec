"""Times a LoRA checkpoint of SmolLM2-135M in packtrain, and in the stock Trainer with and without an fsync."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import print_table
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import packtrain
from packtrain.storage.atomic_io import sync_path
from packtrain.training.trainer import PackTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M"
SAVE_COUNT = 20
ROWS = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
durations_by_method: dict[str, list[float]] = {"packtrain": [], "Trainer's save": [], "Trainer's save and fsync": []}


class TimedTrainer(Trainer):
    def _save_checkpoint(self, model: Any, trial: None) -> None:
        start_time = time.perf_counter()
        super()._save_checkpoint(model, trial)
        durations_by_method["Trainer's save"].append(time.perf_counter() - start_time)
        checkpoint_directory = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        for path in (*checkpoint_directory.iterdir(), checkpoint_directory):
            sync_path(path)
        durations_by_method["Trainer's save and fsync"].append(time.perf_counter() - start_time)


def time_save(self: PackTrainer, *args: Any, original: Any = PackTrainer.save_checkpoint, **kwargs: Any) -> None:
    start_time = time.perf_counter()
    original(self, *args, **kwargs)
    durations_by_method["packtrain"].append(time.perf_counter() - start_time)


PackTrainer.save_checkpoint = time_save
for _ in range(2):
    with tempfile.TemporaryDirectory(dir=".") as directory:
        common_options = {"max_steps": SAVE_COUNT, "save_steps": 1, "save_total_limit": 4, "bf16": False}
        lora_options = {"adapter": "lora", "lora_r": 16, "lora_target_linear": True}
        path_overrides = {"output_dir": f"{directory}/packtrain", "dataset_prepared_path": directory}
        packtrain.train({"base_model": MODEL, **lora_options, **common_options, **path_overrides}, ROWS)
        os.sync()
        base_model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
        model = get_peft_model(base_model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
        arguments = TrainingArguments(
            f"{directory}/stock", use_cpu=True, report_to="none", disable_tqdm=True, **common_options
        )
        TimedTrainer(model, arguments, train_dataset=ROWS, processing_class=tokenizer).train()
print_table(
    ["save", "median ms"],
    [[name, f"{statistics.median(durations) * 1000:.0f}"] for name, durations in durations_by_method.items()],
)
