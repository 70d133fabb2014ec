"""Tests resuming within one process. test_signals.py covers killed processes."""

import json
import shutil
import signal
import typing
from collections import namedtuple
from pathlib import Path

import bitsandbytes
import pytest
import torch

import packtrain
from packtrain import RunError, Stopped, UserError
from packtrain.config.schema.root import OptimizerName
from packtrain.objectives.outputs import ModelOutput, SequenceScores
from packtrain.training.execution.executor import StepExecutor
from packtrain.training.trainer import PackTrainer
from tests import reference, tiny

LORA = {"adapter": "lora", "lora_target_linear": True, "lora_dropout": 0.1}


@pytest.fixture
def config(config):
    """Return a config with three epochs of four steps."""
    overrides = {"optimizer": "adamw_torch_fused", "lr_scheduler": "cosine", "learning_rate": 0.01, "warmup_steps": 2}
    return config | overrides | {"batch_size": 3, "num_epochs": 3, "max_grad_norm": 1}


@pytest.fixture
def register_pack_hook(monkeypatch):
    """Return a function that runs `action` in the forward pass of `step` (1-based), or of the evaluation after it."""

    def register_pack_hook(step, action, evaluation=False):
        pending_actions = [action]
        trainers = []
        compute_logprobs = StepExecutor.compute_logprobs
        sum_per_sequence = ModelOutput.sum_per_sequence
        setup = PackTrainer.setup

        def apply_action(value, training):
            if pending_actions and training != evaluation and trainers[-1].state.global_step + training == step:
                new_value = pending_actions.pop()(value)
                return value if new_value is None else new_value
            return value

        def sum_with_hook(output, sequence_count):
            scores = sum_per_sequence(output, sequence_count)
            return scores if torch.is_grad_enabled() else SequenceScores(apply_action(scores.values, training=False))

        monkeypatch.setattr(PackTrainer, "setup", lambda trainer: trainers.append(trainer) or setup(trainer))
        monkeypatch.setattr(
            StepExecutor, "compute_logprobs", lambda *args: apply_action(compute_logprobs(*args), training=True)
        )
        monkeypatch.setattr(ModelOutput, "sum_per_sequence", sum_with_hook)

    return register_pack_hook


@pytest.fixture
def interrupt_at_step(register_pack_hook):
    def interrupt_at_step(step, config, evaluation=False, **kwargs):
        register_pack_hook(step, lambda loss: signal.raise_signal(signal.SIGTERM), evaluation)
        with pytest.raises(Stopped):
            packtrain.train(config, **kwargs)
        return Path(config["output_dir"])

    return interrupt_at_step


def train_uninterrupted(config, **kwargs):
    return packtrain.train(config, output_dir=config["output_dir"] + "-uninterrupted", **kwargs)


def list_checkpoint_steps(directory):
    return sorted(int(path.name[11:]) for path in Path(directory).glob("checkpoint-*") if path.name[11:].isdecimal())


def snapshot_files(directory):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes())
        for path in Path(directory).rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("optimizer", [name for name in typing.get_args(OptimizerName) if "paged" not in name])
def test_every_optimizer_resumes_exactly(config, interrupt_at_step, optimizer, bf16):
    config |= {"optimizer": optimizer, "bf16": bf16, "learning_rate": 1e-3, "num_epochs": 1}
    assert list_checkpoint_steps(interrupt_at_step(4, config)) == [3]
    reference.assert_identical_weights(packtrain.train(config), train_uninterrupted(config))


def test_model_with_renamed_checkpoint_keys_resumes_exactly(config, interrupt_at_step, tmp_path):
    config["base_model"] = tiny.make_model(tmp_path / "mixtral", "mixtral", num_local_experts=4)
    interrupt_at_step(6, config)
    reference.assert_identical_weights(packtrain.train(config), train_uninterrupted(config))


def test_interrupts_in_training_and_evaluation_preserve_metrics(config, interrupt_at_step):
    config |= LORA | {"val_set_size": 3, "logging_steps": 2, "eval_steps": 3, "save_steps": 3}
    for step, evaluation in ((0, True), (2, False), (3, True), (4, False), (8, False), (9, True)):
        interrupt_at_step(step, config, evaluation)
    reference.assert_same_run(packtrain.train(config), train_uninterrupted(config))


def test_finished_run_is_not_modified(config, capsys):
    initial_files = snapshot_files(packtrain.train(config))
    for overrides in ({}, {"logging_steps": 5}, {"resume_from_checkpoint": config["output_dir"] + "/checkpoint-12"}):
        assert snapshot_files(packtrain.train(config, **overrides)) == initial_files
        assert "is finished" in capsys.readouterr().err


def test_user_files_in_output_directory_are_preserved(config, capsys):
    output_directory = Path(config["output_dir"])
    output_directory.mkdir()
    for name in ("README.md", "tokenizer.json"):
        (output_directory / name).write_text("mine")
    packtrain.train(config | LORA, saves_per_epoch=0)
    assert [(output_directory / name).read_text() for name in ("README.md", "tokenizer.json.kept1")] == ["mine"] * 2
    (output_directory / "generation_config.json").write_text("{}")
    (output_directory / "config.json").write_text("merged")
    packtrain.train(config | LORA)
    assert "is finished" in capsys.readouterr().err
    assert (packtrain.train(config | LORA, overwrite=True) / "config.json").read_text() == "merged"


def test_run_cannot_overwrite_its_base_model(config):
    output_directory = packtrain.train(config)
    for base_directory in (output_directory, output_directory / "checkpoint-4"):
        with pytest.raises(UserError, match="the base model is here"):
            packtrain.train(config, base_model=base_directory, overwrite=True)


def test_resume_from_earlier_checkpoint_renames_later_checkpoints(config, interrupt_at_step):
    output_directory = packtrain.train(config)
    config["resume_from_checkpoint"] = output_directory / "checkpoint-4"
    with pytest.raises(UserError, match="a run of 12 steps"):
        packtrain.train(config, num_epochs=2)
    assert list_checkpoint_steps(interrupt_at_step(7, config)) == [4, 6]
    reference.assert_same_run(packtrain.train(config), train_uninterrupted(config, resume_from_checkpoint=None))
    assert (output_directory / "checkpoint-12.kept1/optimizer.pt").exists()


def test_resaved_checkpoint_stays_resumable(config, interrupt_at_step):
    config |= {"save_only_model": True, "val_set_size": 3}
    interrupt_at_step(3, config, evaluation=True)
    assert (interrupt_at_step(4, config) / "checkpoint-3/optimizer.pt").exists()


def test_missing_final_model_is_restored_without_training(config):
    output_directory = packtrain.train(config | LORA)
    metrics = (output_directory / "metrics.jsonl").read_bytes()
    (output_directory / "adapter_model.safetensors").unlink()
    reference.assert_identical_weights(packtrain.train(config | LORA), output_directory / "checkpoint-12")
    assert (output_directory / "metrics.jsonl").read_bytes() == metrics


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"learning_rate": 0.02}, r"learning_rate \(was 0.01, now 0.02\)"),
        ({"seed": 1}, "seed"),
        ({"batch_size": 4}, r"rows per step \(was 3, now 4\)"),
        ({"val_set_size": 2}, "the training data"),
        ({"num_epochs": 4}, "To extend it, set resume_from_checkpoint"),
        ({"auto_resume_from_checkpoints": False}, "auto_resume_from_checkpoints is false"),
    ],
)
def test_changed_config_is_rejected_unless_overwrite(config, interrupt_at_step, overrides, message):
    initial_files = snapshot_files(interrupt_at_step(7, config))
    with pytest.raises(UserError, match=message):
        packtrain.train(config | overrides)
    assert snapshot_files(config["output_dir"]) == initial_files
    reference.assert_same_run(
        packtrain.train(config | overrides, overwrite=True), train_uninterrupted(config | overrides)
    )
    assert list_checkpoint_steps(config["output_dir"]) == list_checkpoint_steps(config["output_dir"] + "-uninterrupted")


def test_changed_base_weights_at_same_path_are_rejected(config, interrupt_at_step, tmp_path):
    config["base_model"] = tiny.make_model(tmp_path / "base")
    interrupt_at_step(3, config)
    tiny.make_model(tmp_path / "base", initializer_range=0.1)
    with pytest.raises(UserError, match="the base model"):
        packtrain.train(config)


def test_overwrite_rejects_external_model_directory(config):
    with pytest.raises(UserError, match="did not train"):
        packtrain.train(config, output_dir=shutil.copytree(config["base_model"], config["output_dir"]), overwrite=True)


def test_resume_allows_moved_paths_and_compatible_changes(config, interrupt_at_step, tmp_path, capsys):
    config |= LORA | {"pack_tokens": 48}
    expected = train_uninterrupted(config)
    path_overrides = {
        "output_dir": interrupt_at_step(7, config).rename(tmp_path / "moved"),
        "base_model": shutil.copytree(config["base_model"], tmp_path / "model"),
        "datasets": [{"path": shutil.copy(config["datasets"][0]["path"], tmp_path / "moved.jsonl")}],
        "dataset_prepared_path": tmp_path / "new-cache",
    }
    overrides = {"micro_batch_size": 3, "logging_steps": 4, "save_steps": 5, "gradient_checkpointing": "full"}
    reference.assert_identical_weights(packtrain.train(config | path_overrides | overrides), expected)
    assert "Resuming from" in capsys.readouterr().err


def test_explicit_checkpoint_extends_run_and_relaunch_resumes(config, interrupt_at_step, capsys):
    """With a constant learning rate, an extended run equals a run that was longer from the start."""
    config |= {"lr_scheduler": "constant", "save_steps": 1, "save_total_limit": 2}
    output_directory = packtrain.train(config, num_epochs=1)
    config["resume_from_checkpoint"] = output_directory / "checkpoint-4"
    assert list_checkpoint_steps(interrupt_at_step(9, config)) == [7, 8]
    reference.assert_same_run(packtrain.train(config), train_uninterrupted(config, resume_from_checkpoint=None))
    assert f"Resuming from {output_directory}/checkpoint-8" in capsys.readouterr().err


def test_extended_lr_schedule_applies_immediately(config):
    output_directory = packtrain.train(config, num_epochs=1)
    packtrain.train(config, resume_from_checkpoint=output_directory / "checkpoint-4")
    actual, expected = (
        [line["learning_rate"] for line in reference.read_metrics(directory)]
        for directory in (output_directory, train_uninterrupted(config))
    )
    assert actual[4:] == expected[4:]


@pytest.mark.parametrize("use_new_directory", [False, True])
def test_resume_from_older_checkpoint_gives_same_weights(config, tmp_path, use_new_directory):
    output_directory = packtrain.train(config)
    expected = train_uninterrupted(config)
    overrides = {"output_dir": tmp_path / "fork"} if use_new_directory else {}
    resumed_directory = packtrain.train(config | overrides, resume_from_checkpoint=output_directory / "checkpoint-4")
    reference.assert_identical_weights(resumed_directory, expected)
    assert [line["step"] for line in reference.read_metrics(resumed_directory)] == list(
        range(5 if use_new_directory else 1, 13)
    )


def corrupt_byte(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        (
            "model.safetensors",
            lambda path: path.write_bytes(path.read_bytes()[:999]),
            "model.safetensors has 999 bytes",
        ),
        ("model.safetensors", corrupt_byte, "model.safetensors is corrupt"),
        ("optimizer.pt", Path.unlink, "optimizer.pt is missing"),
        ("packtrain_checkpoint.json", lambda path: path.write_text("{"), "it has no manifest"),
    ],
)
def test_corrupt_checkpoint_is_reported_and_skipped(config, interrupt_at_step, capsys, name, corrupt_file, message):
    output_directory = interrupt_at_step(9, config)
    corrupt_file(output_directory / "checkpoint-8" / name)
    with pytest.raises(UserError, match=message):
        packtrain.train(config, resume_from_checkpoint=output_directory / "checkpoint-8")
    reference.assert_same_run(packtrain.train(config), train_uninterrupted(config))
    stderr = capsys.readouterr().err
    assert f"Skipping {output_directory}/checkpoint-8: {message}" in stderr
    assert f"Resuming from {output_directory}/checkpoint-4" in stderr


def test_resume_without_run_json(config, interrupt_at_step, capsys):
    (interrupt_at_step(7, config) / "run.json").unlink()
    reference.assert_same_run(packtrain.train(config), train_uninterrupted(config))
    assert "checkpoint-6" in capsys.readouterr().err.partition("Resuming from")[2]


def test_newer_checkpoint_format_is_rejected(config, interrupt_at_step):
    manifest = interrupt_at_step(3, config) / "checkpoint-2/packtrain_checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="a newer packtrain"):
        packtrain.train(config)


def test_manifest_with_an_unknown_key_is_not_skipped(config, interrupt_at_step):
    manifest_path = interrupt_at_step(3, config) / "checkpoint-2/packtrain_checkpoint.json"
    manifest_path.write_text(manifest_path.read_text().replace('"resumable"', '"is_resumable"'))
    with pytest.raises(UserError, match=r'checkpoint-2/packtrain_checkpoint\.json: the stored key "resumable"'):
        packtrain.train(config)


def test_pruning_keeps_newest_checkpoints_and_user_directories(config, interrupt_at_step):
    output_directory = interrupt_at_step(3, config, save_steps=1)
    shutil.copytree(output_directory / "checkpoint-2", output_directory / "checkpoint-best")
    shutil.copytree(output_directory / "checkpoint-2", output_directory / "checkpoint-0")
    (output_directory / "checkpoint-5").mkdir()
    (output_directory / "checkpoint-5/notes.txt").write_text("mine")
    initial_files = snapshot_files(output_directory / "checkpoint-best")
    packtrain.train(config, save_steps=1)
    assert list_checkpoint_steps(output_directory) == [0, 9, 10, 11, 12]
    packtrain.train(config, overwrite=True)
    assert snapshot_files(output_directory / "checkpoint-best") == initial_files
    assert (output_directory / "checkpoint-5.kept1/notes.txt").read_text() == "mine"


@pytest.fixture
def overfitting_config(config, tmp_path):
    eval_path = tiny.write_rows(tmp_path / "held.jsonl", tiny.make_shared_prefix_rows(seed=1))
    return config | {"test_datasets": [{"path": eval_path}], "eval_steps": 1, "save_total_limit": 1}


def find_best_step(output_directory):
    return min(reference.read_metrics(output_directory, "eval_loss")[1:], key=lambda line: line["eval_loss"])["step"]


def test_best_checkpoint_is_kept_and_loaded_at_end(overfitting_config):
    output_directory = packtrain.train(overfitting_config, load_best_model_at_end=True)
    assert list_checkpoint_steps(output_directory) == [find_best_step(output_directory), 12]
    reference.assert_identical_weights(
        output_directory, output_directory / f"checkpoint-{find_best_step(output_directory)}"
    )


def test_early_stopping_state_survives_resume(overfitting_config, interrupt_at_step, capsys):
    config = overfitting_config | {"early_stopping_patience": 3}
    expected = train_uninterrupted(config)
    last_step = reference.read_metrics(expected)[-1]["step"]
    assert last_step == find_best_step(expected) + 3 < 12
    interrupt_at_step(last_step, config)
    reference.assert_same_run(packtrain.train(config), expected)
    packtrain.train(config)
    assert "is finished" in capsys.readouterr().err


def test_sigusr1_and_save_minutes_checkpoint_without_stopping(config, register_pack_hook, tmp_path):
    register_pack_hook(2, lambda loss: signal.raise_signal(signal.SIGUSR1))
    assert list_checkpoint_steps(packtrain.train(config, saves_per_epoch=0)) == [2]
    assert list_checkpoint_steps(packtrain.train(config, save_minutes=1e-9, output_dir=tmp_path / "timed")) == [
        4,
        8,
        11,
        12,
    ]
    timed_save_overrides = {"save_minutes": 1e-9, "save_total_limit": 2, "output_dir": tmp_path / "two"}
    assert list_checkpoint_steps(packtrain.train(config, **timed_save_overrides)) == [8, 12]


def test_save_only_model_resumes_after_signal(config, interrupt_at_step):
    config |= {"save_only_model": True, "save_steps": 2}
    assert [path.parent.name for path in interrupt_at_step(6, config).glob("*/optimizer.pt")] == ["checkpoint-5"]
    reference.assert_same_run(packtrain.train(config), train_uninterrupted(config))


class NanGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, loss: loss.clone())
    backward = staticmethod(lambda ctx, grad: grad * torch.nan)


@pytest.mark.parametrize("max_grad_norm", [0, 1])
@pytest.mark.parametrize(
    ("inject_non_finite", "message"),
    [(lambda loss: loss * torch.inf, "loss of step 6 is inf"), (NanGradient.apply, "gradient of step 6")],
)
def test_non_finite_loss_or_gradient_is_not_checkpointed(
    config, register_pack_hook, inject_non_finite, message, max_grad_norm
):
    config["max_grad_norm"] = max_grad_norm
    register_pack_hook(6, inject_non_finite)
    with pytest.raises(RunError, match=f"{message}.*newest checkpoint is .*checkpoint-4"):
        packtrain.train(config)
    assert list_checkpoint_steps(config["output_dir"]) == [4]
    reference.assert_same_run(packtrain.train(config), train_uninterrupted(config))


def test_non_finite_weights_are_not_saved(config):
    with pytest.raises(RunError, match="weights after step 1 are not finite"):
        packtrain.train(config, learning_rate=1e38, weight_decay=1e3, warmup_steps=0, save_steps=1)
    assert list_checkpoint_steps(config["output_dir"]) == []


def test_loss_watchdog_aborts_training(config):
    with pytest.raises(RunError, match=r"above 1\.0 for 2 steps"):
        packtrain.train(config, loss_watchdog_threshold=1, loss_watchdog_patience=2)
    assert len(reference.read_metrics(config["output_dir"])) == 1


def test_disk_space_is_checked_before_training_and_each_save(config, register_pack_hook, monkeypatch):
    free_bytes = [200_000]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(free_bytes[0]))
    with pytest.raises(UserError, match=r"need 1\.\d MB of disk, and 0\.2 MB is free"):
        packtrain.train(config)
    free_bytes[0] = 10**9
    register_pack_hook(6, lambda loss: free_bytes.insert(0, 200_000))
    with pytest.raises(RunError, match=r"checkpoint-8 needs 0\.5 MB .* newest checkpoint is .*checkpoint-4"):
        packtrain.train(config)


def test_checkpoint_size_is_independent_of_step(config):
    output_directory = packtrain.train(config | LORA, max_steps=60, save_steps=10, save_total_limit=9)
    early, late = (
        sum(path.stat().st_size for path in (output_directory / f"checkpoint-{step}").iterdir()) for step in (10, 50)
    )
    assert late == pytest.approx(early, abs=100)


def test_restart_preserves_old_models_and_metrics(config):
    config |= {"save_only_model": True, "save_steps": 1, "max_steps": 2}
    output_directory = packtrain.train(config)
    (output_directory / "packtrain_result.json").unlink()
    packtrain.train(config)
    for name in ("checkpoint-1", "checkpoint-2"):
        reference.assert_identical_weights(output_directory / name, output_directory / f"{name}.kept1")
    assert (
        (output_directory / "metrics.jsonl.kept1").read_text().count('"loss"')
        == len(reference.read_metrics(output_directory))
        == 2
    )


def test_resume_keeps_original_deduplication_setting(config, interrupt_at_step, tmp_path):
    rows = tiny.write_rows(tmp_path / "twice.jsonl", tiny.make_shared_prefix_rows() * 2)
    config |= {"datasets": [{"path": rows}], "val_set_size": 3}
    interrupt_at_step(3, config, dataset_exact_deduplication=False)
    reference.assert_same_run(packtrain.train(config), train_uninterrupted(config, dataset_exact_deduplication=False))
    assert packtrain.evaluate(config)["result"]["validation"]["examples"] == 3
    assert len(packtrain.preprocess(config).train) == 21


def test_stale_merge_is_renamed_on_overwrite(config):
    merged = packtrain.train(config | LORA, max_steps=1) and packtrain.merge_lora(config | LORA).folder
    packtrain.train(config | LORA, max_steps=1)
    assert merged.exists()
    packtrain.train(config | LORA, max_steps=2, overwrite=True)
    assert not merged.exists() and (merged.with_name("merged.kept1") / "model.safetensors").exists()


def test_paged_optimizer_keeps_fp32_embedding_moments_and_reallocates_on_resume(
    config, tmp_path, interrupt_at_step, monkeypatch
):
    model = tiny.make_model(tmp_path / "wide", hidden_size=64)
    config |= {"base_model": model, "optimizer": "paged_adamw_8bit", "bf16": True}
    directory = interrupt_at_step(3, config)
    saved_states = torch.load(directory / "checkpoint-2/optimizer.pt")["state"].values()
    moments = [
        next(filter(lambda moment: isinstance(moment, dict), state.values()))["state1"] for state in saved_states
    ]
    assert [moment.dtype for moment in moments if len(moment) == tiny.VOCAB_SIZE] == [torch.float32, torch.uint8]

    # On a GPU, `get_state_buffer` allocates the paged memory of each moment.
    buffer_calls = []
    get_state_buffer = bitsandbytes.optim.AdamW.get_state_buffer
    monkeypatch.setattr(
        bitsandbytes.optim.AdamW, "get_state_buffer", lambda *args: buffer_calls.append(args) or get_state_buffer(*args)
    )
    packtrain.train(config)
    assert len(buffer_calls) == 2 * len(moments)
