"""Starts training processes and interrupts them with signals."""

import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

from tests import forks, processes, reference

# A long soak test also runs every combination of adapter, launcher and strategy, instead of each of them once.
IS_EXHAUSTIVE = "PACKTRAIN_SOAK_KILLS" in os.environ
ADAPTER_CONFIGS = {
    "full": {},
    "lora": {"adapter": "lora", "lora_target_linear": True, "lora_dropout": 0.1},
    "qlora": {"adapter": "qlora", "lora_target_linear": True, "lora_dropout": 0.1},
}
# An epoch of `tiny.make_shared_prefix_rows` has four steps.
TRAINING_CONFIG = {
    "optimizer": "adamw_torch_fused",
    "lr_scheduler": "cosine",
    "learning_rate": 0.01,
    "batch_size": 3,
    "max_grad_norm": 1,
}


def read_last_step(output_directory):
    path = Path(output_directory) / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def wait_until(condition, process, poll_interval=0.005, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(poll_interval)


def start_training(launcher, config_path, *arguments):
    command = [
        *processes.build_launcher_command(launcher),
        *processes.TRAIN_ARGUMENTS,
        config_path,
        *arguments,
    ]
    return subprocess.Popen(
        command,
        env=processes.ENVIRONMENT,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=_restore_sigint,
    )


def _restore_sigint():
    """The background jobs of a shell, and their children, inherit an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def send_signal(process, signal_number):
    """Send SIGTERM to `process` only, as a scheduler does, and any other signal to its whole process group."""
    (os.kill if signal_number == signal.SIGTERM else os.killpg)(process.pid, signal_number)


def run_soak_test(config, kill_count, seed):
    """Send SIGKILL to training processes at random times, `kill_count` times, and return the number of kills by phase.

    Each resumed run must end with the same weights and metrics as an uninterrupted one.
    """
    rng = random.Random(seed)
    kills_by_phase = Counter()
    output_prefix = config["output_dir"]
    config = (
        config
        | TRAINING_CONFIG
        | {"num_epochs": 4, "save_steps": 1, "save_total_limit": 2, "val_set_size": 2, "eval_steps": 3}
    )

    def launch_run(overrides):
        return forks.ForkedProcess(
            forks.TRAIN_MODULE, processes.write_config(Path(f"{output_prefix}.yml"), config | overrides)
        )

    for variant, overrides in ADAPTER_CONFIGS.items():
        launch_run(overrides | {"output_dir": f"{output_prefix}-{variant}"}).wait_for_exit()
    for run_index in range(kill_count * 10):
        if kills_by_phase.total() >= kill_count:
            break
        variant = list(ADAPTER_CONFIGS)[run_index % 3]
        output_directory = Path(f"{output_prefix}-{run_index}")
        while True:
            # Half of the kills target a phase that lasts milliseconds: a save, a pruning or the final copy.
            target_pattern = rng.choice([None, None, None, "checkpoint-*/*", "removed-*", "result"])
            min_step = read_last_step(output_directory) + rng.randint(0, 3)
            process = launch_run(ADAPTER_CONFIGS[variant] | {"output_dir": str(output_directory)})
            wait_until(lambda: read_last_step(output_directory) >= min_step, process)  # noqa: B023
            if target_pattern:
                wait_until(lambda: _is_staged(output_directory, target_pattern), process, poll_interval=0.0005)  # noqa: B023
            max_delay_seconds = {None: 0.3, "checkpoint-*/*": 0.004}.get(target_pattern, 0)
            time.sleep(rng.random() * max_delay_seconds)
            process.kill()
            stderr = process.communicate()[1]
            assert "Skipping" not in stderr
            if not process.returncode:
                break
            assert process.returncode == -signal.SIGKILL, stderr
            phases = {"checkpoint-*": "save", "removed-*": "pruning", "result": "final model"}
            kills_by_phase[
                next((phase for pattern, phase in phases.items() if _is_staged(output_directory, pattern)), "elsewhere")
            ] += 1
        reference.assert_same_run(output_directory, f"{output_prefix}-{variant}")
    return kills_by_phase


def _is_staged(output_directory, pattern):
    try:
        return any((output_directory / ".staging").glob(pattern))
    except FileNotFoundError:
        return False
