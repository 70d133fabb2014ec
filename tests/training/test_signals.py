"""Tests stopping and resuming with real processes and real signals."""

import itertools
import os
import signal
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import packtrain
from tests import forks, interruption, processes, reference, tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def config(config, tmp_path):
    """Return a config that runs long enough for a signal to arrive mid-run, on a model with attention dropout."""
    base_directory = tiny.make_model(tmp_path / "base", attention_dropout=0.1)
    return config | interruption.TRAINING_CONFIG | {"base_model": base_directory, "num_epochs": 15, "save_steps": 7}


@pytest.fixture
def write_config(tmp_path):
    return lambda config: processes.write_config(tmp_path / "config.yml", config)


def train_to_completion(config_path, *arguments):
    return forks.ForkedProcess(forks.TRAIN_MODULE, config_path, *arguments).wait_for_exit()


def wait_for_step(step, directory, process):
    interruption.wait_until(lambda: interruption.read_last_step(directory) >= step, process)


LAUNCH_CASES = list(itertools.product(interruption.ADAPTER_CONFIGS, ["python", "accelerate"]))
# Each launcher receives SIGINT and SIGTERM in a new interpreter once, and the other processes are forked. SIGKILL runs
# no handler, so its effect does not depend on the launcher.
NEW_INTERPRETER_SIGNALS = {"full": {signal.SIGINT, signal.SIGTERM}, "lora": {signal.SIGINT}, "qlora": {signal.SIGTERM}}


@pytest.mark.parametrize(
    ("kind", "launcher"), LAUNCH_CASES if interruption.IS_EXHAUSTIVE else [LAUNCH_CASES[at] for at in (1, 2, 4)]
)
def test_relaunch_after_each_signal_is_bit_exact(config, write_config, kind, launcher):
    config_path = write_config(config | interruption.ADAPTER_CONFIGS[kind])
    output_directory = Path(config["output_dir"])
    for step, signal_number in ((2, signal.SIGINT), (14, signal.SIGTERM), (25, signal.SIGKILL)):
        if interruption.IS_EXHAUSTIVE or signal_number in NEW_INTERPRETER_SIGNALS[kind]:
            process = interruption.start_training(launcher, config_path)
        else:
            process = forks.ForkedProcess(forks.TRAIN_MODULE, config_path)
        wait_for_step(step, output_directory, process)
        interruption.send_signal(process, signal_number)
        stderr = process.communicate()[1]
        assert process.returncode == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number), (
            stderr
        )
        if signal_number != signal.SIGKILL:
            assert "Traceback" not in stderr
            checkpoint_directory = output_directory / f"checkpoint-{interruption.read_last_step(output_directory)}"
            assert f"The newest checkpoint is {checkpoint_directory}." in stderr
            reference.load_reference_model(
                *([checkpoint_directory] if kind == "full" else [config["base_model"], checkpoint_directory])
            )
    assert "Resuming from" in train_to_completion(config_path)
    reference.assert_same_run(
        output_directory, packtrain.train(config_path, output_dir=f"{output_directory}-uninterrupted")
    )


def test_all_ranks_stop_when_one_is_signaled(config, write_config):
    config |= interruption.ADAPTER_CONFIGS["lora"]
    config_path = write_config(config)
    output_directory = Path(config["output_dir"])
    process = forks.launch_ranks(2, config_path, script=find_spec(forks.TRAIN_MODULE).origin)
    wait_for_step(8, output_directory, process)
    psutil.Process(process.pid).children()[-1].terminate()
    stderr = process.communicate()[1]
    assert process.returncode
    assert f"checkpoint-{interruption.read_last_step(output_directory)}." in stderr
    uninterrupted_config_path = processes.write_config(
        config_path.with_name("uninterrupted.yml"), config | {"output_dir": f"{output_directory}-uninterrupted"}
    )
    forks.launch_ranks(2, config_path, uninterrupted_config_path).wait_for_exit()
    reference.assert_same_run(output_directory, f"{output_directory}-uninterrupted")


def test_long_step_is_aborted_within_grace_period(config, write_config, tmp_path):
    """Step 1 is one short example. Step 2 is one pack that takes far longer than five seconds."""
    rows = [{"input_ids": [5] * 8000}, {"input_ids": [5, 6]}]
    overrides = {
        "base_model": "HuggingFaceTB/SmolLM2-135M",
        "sequence_len": 8000,
        "batch_size": 1,
        "gradient_checkpointing": "full",
    }
    config |= (
        interruption.ADAPTER_CONFIGS["lora"]
        | overrides
        | {"datasets": [{"path": tiny.write_rows(tmp_path / "two.jsonl", rows)}]}
    )
    process = interruption.start_training("accelerate", write_config(config))
    wait_for_step(1, config["output_dir"], process)
    time.sleep(1)
    interruption.send_signal(process, signal.SIGTERM)
    assert "Stopped after step 1." in process.communicate()[1]
    assert (tmp_path / "out/checkpoint-1/optimizer.pt").exists()


def test_second_sigint_aborts_save_without_corruption(config, write_config, tmp_path):
    config |= {
        "base_model": tiny.make_model(tmp_path / "wide", intermediate_size=60_000),
        "max_steps": 6,
        "save_steps": 100,
    }
    config_path = write_config(config)
    output_directory = Path(config["output_dir"])
    process = forks.ForkedProcess(forks.TRAIN_MODULE, config_path)
    wait_for_step(1, output_directory, process)
    interruption.send_signal(process, signal.SIGINT)
    interruption.wait_until(lambda: any(output_directory.glob(".staging/checkpoint-*")), process)
    interruption.send_signal(process, signal.SIGINT)
    assert "Stopped after" not in process.communicate()[1]
    assert (process.returncode, list(output_directory.glob("checkpoint-*"))) == (130, [])
    train_to_completion(config_path)
    reference.assert_same_run(
        output_directory, packtrain.train(config_path, output_dir=f"{output_directory}-uninterrupted")
    )


def test_concurrent_launches_cannot_share_output_directory(config, write_config):
    config_path = write_config(config)
    first_process = forks.ForkedProcess(forks.TRAIN_MODULE, config_path)
    wait_for_step(1, config["output_dir"], first_process)
    os.kill(first_process.pid, signal.SIGSTOP)
    try:
        assert "another launch is training" in forks.ForkedProcess(
            forks.TRAIN_MODULE, config_path, "--overwrite"
        ).wait_for_exit(2)
    finally:
        os.kill(first_process.pid, signal.SIGCONT)
    first_process.wait_for_exit()


@pytest.mark.parametrize(("limit", "cause"), [(100_000, "File too large"), (250_000, "is the disk full")])
def test_disk_full_preserves_older_checkpoints(config, write_config, limit, cause):
    """The smaller `limit` fails the write of the weights, and the larger one that of the optimizer state."""
    config_path = write_config(config)
    output_directory = Path(config["output_dir"])
    process = forks.ForkedProcess(forks.TRAIN_MODULE, config_path)
    wait_for_step(2, output_directory, process)
    interruption.send_signal(process, signal.SIGTERM)
    process.communicate()
    initial_checkpoints = sorted(output_directory.glob("checkpoint-*"))
    stderr = forks.ForkedProcess(
        forks.TRAIN_MODULE, config_path, preexec_fn=processes.make_file_size_limiter(limit)
    ).wait_for_exit(1)
    assert all(
        part in stderr.splitlines()[-1] for part in ("error: cannot save checkpoint-", cause, "newest checkpoint is")
    )
    assert (sorted(output_directory.glob("checkpoint-*")), (output_directory / ".staging").exists()) == (
        initial_checkpoints,
        False,
    )
    train_to_completion(config_path)
    assert [line["step"] for line in reference.read_metrics(output_directory)] == list(range(1, 61))


def test_random_kill_soak(config):
    """Set PACKTRAIN_SOAK_KILLS=100 for the long version."""
    kill_count = int(os.environ.get("PACKTRAIN_SOAK_KILLS", 10))
    kills_by_phase = interruption.run_soak_test(config, kill_count, seed=0)
    print(dict(kills_by_phase))
    assert kills_by_phase.total() >= kill_count
    assert kills_by_phase["save"] + kills_by_phase["pruning"] >= kill_count // 10
