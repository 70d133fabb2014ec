"""Runs one contender of the GPU benchmark on job.json in the current directory.

It pauses at the barrier `imported` before it loads the model, and at `loaded` before the first step.
"""

import faulthandler
import importlib
import importlib.util
import json
import signal
import sys
from pathlib import Path
from typing import Any

from gpu_process import wait_at_barrier


def import_lazy_modules(*names: str) -> None:
    """Import the installed modules that training would import lazily, during its exclusive use of the device."""
    # accelerate imports DeepSpeed whenever it unwraps a model.
    for name in (*names, "deepspeed", "bitsandbytes", "peft", "transformers.models.llama.modeling_llama"):
        if importlib.util.find_spec(name):
            importlib.import_module(name)


def run_packtrain(job: dict[str, Any]) -> None:
    from gpu_timer import StepTimer
    from transformers import Trainer

    from packtrain.cli.main import main

    import_lazy_modules("packtrain.training.builder")
    original_train = Trainer.train

    def get_details() -> dict[str, Any]:
        record = json.loads(Path(job["config"]["output_dir"], "run.json").read_text())
        return {
            "fast_paths": record["fast_paths"],
            "pack_tokens": record["config"]["pack_tokens"],
            "recomputed_layers": record["recomputed_layers"],
        }

    def train_with_timer(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        trainer.add_callback(StepTimer(job["cases"], job["steps_per_case"], get_details))
        wait_at_barrier("loaded")
        return original_train(trainer, *args, **kwargs)

    Trainer.train = train_with_timer
    Path("train.jsonl").write_text("".join(json.dumps(example) + "\n" for example in job["dataset"]))
    Path("config.yml").write_text(json.dumps(job["config"] | {"datasets": [{"path": "train.jsonl"}]}))
    wait_at_barrier("imported")
    sys.argv[1:] = ["train", "config.yml"]
    main()


def run_peer(job: dict[str, Any]) -> None:
    from gpu_attention import backport_grouped_varlen

    backport_grouped_varlen()
    # Unsloth patches transformers and TRL, so it must be imported before them.
    peer = importlib.import_module(f"gpu_{job['contender']}_peer")
    from gpu_peer_training import train_peer

    import_lazy_modules()
    wait_at_barrier("imported")
    model, tokenizer = peer.load_model(job["config"])
    wait_at_barrier("loaded")
    train_peer(model, tokenizer, job, peer.SFT_OPTIONS)


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    job = json.loads(Path("job.json").read_text())
    if job["contender"] == "packtrain":
        run_packtrain(job)
    else:
        run_peer(job)
