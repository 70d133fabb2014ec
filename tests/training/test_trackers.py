"""Tests the real experiment trackers with local stores."""

import json
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

import packtrain
from packtrain.training.trainer import PackTrainer
from tests import forks, interruption, processes, reference

SECRETS = {"WANDB_API_KEY": "0123456789abcdef" * 2 + "01234567", "HF_TOKEN": "hf_" + "s3cret" * 6}


def iter_wandb_records(output_directory):
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(output_directory.glob("wandb/offline-run-*/*.wandb")):
        # The file is a LevelDB log: after its header, blocks of 32 KiB contain fragments with a 7-byte header each.
        content = file.read_bytes()
        offset = 7
        data = b""
        while offset + 7 <= len(content):
            length = int.from_bytes(content[offset + 4 : offset + 6], "little")
            kind = content[offset + 6]
            data = data + content[offset + 7 : offset + 7 + length]
            offset = offset + 7 + length
            offset += -offset % 32768 if -offset % 32768 < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(data)
                data = b""


@pytest.mark.slow
def test_trackers_match_metrics_jsonl_across_resume(config, tmp_path):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config |= {"use_wandb": True, "wandb_project": "p", "wandb_entity": "e", "wandb_name": "n", "wandb_mode": "offline"}
    config |= {"wandb_group": "g", "wandb_tags": ["t"], "use_tensorboard": True, "use_mlflow": True}
    config |= {"num_epochs": 4, "val_set_size": 2, "save_steps": 4, "learning_rate": 0.01}
    config_path = processes.write_config(tmp_path / "config.yml", config)
    output_directory = Path(config["output_dir"])
    variables = SECRETS | {"WANDB_CACHE_DIR": str(tmp_path), "WANDB_CONFIG_DIR": str(tmp_path)}
    process = forks.ForkedProcess(
        forks.TRAIN_MODULE, config_path, preexec_fn=partial(forks.update_environment, variables)
    )
    interruption.wait_until(lambda: interruption.read_last_step(output_directory) >= 6, process)
    process.terminate()
    # This runs in a new process, because the trackers must also flush at interpreter exit.
    stderr = (
        process.communicate()[1]
        + processes.run_packtrain("train", config_path, env=processes.ENVIRONMENT | variables).stderr
    )
    assert "Resuming from" in stderr and "Continuing without" not in stderr, stderr

    records = list(iter_wandb_records(output_directory))
    runs = {
        (run.run_id, run.project, run.entity, run.display_name, run.run_group, *run.tags)
        for record in records
        if (run := record.run).run_id
    }
    assert runs == {(reference.read_run_record(output_directory)["tracker_id"], "p", "e", "n", "g", "t")}
    logged = next(
        {item.key: item.value_json for item in record.run.config.update} for record in records if record.run.run_id
    )
    assert (logged["sequence_len"], logged["pack_tokens"]) == ("48", "48")
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    (accumulator,) = (EventAccumulator(str(directory)).Reload() for directory in output_directory.glob("runs/*"))
    mlflow_client = MlflowClient(f"sqlite:///{output_directory}/mlflow.db")
    (run,) = mlflow_client.search_runs([mlflow_client.get_experiment_by_name("packtrain").experiment_id])
    for key, name in (("loss", "train/loss"), ("eval_loss", "eval/loss")):
        expected = [(line["step"], pytest.approx(line[key])) for line in reference.read_metrics(output_directory, key)]
        assert [(row["train/global_step"], row[name]) for row in rows if name in row] == expected
        assert [(point.step, point.value) for point in accumulator.Scalars(name)] == expected
        assert (
            sorted((point.step, point.value) for point in mlflow_client.get_metric_history(run.info.run_id, key))
            == expected
        )
    for path in (path for path in output_directory.rglob("*") if path.is_file()):
        assert not [
            secret for secret in SECRETS.values() if secret.encode() in path.read_bytes() or secret in stderr
        ], path


def test_prometheus_and_profiler_work_when_another_tracker_fails(config, monkeypatch, capsys):
    port = processes.find_free_port()
    pages = []
    run_step_boundary = PackTrainer.run_step_boundary

    def scrape_metrics(self):
        pages.append(build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read().decode())
        run_step_boundary(self)

    monkeypatch.setattr(PackTrainer, "run_step_boundary", scrape_metrics)
    assert packtrain.check(config).otel_metrics_host == "127.0.0.1"
    config |= {"use_otel_metrics": True, "otel_metrics_port": port, "profiler_steps": 1, "profiler_steps_start": 1}
    output_directory = packtrain.train(config, max_steps=3, mlflow_tracking_uri="nothing://me:pa55word@127.0.0.1/x")
    assert f"packtrain_loss {reference.read_metrics(output_directory)[1]['loss']}" in pages[2]
    assert "packtrain::attention" in (output_directory / "profiler_trace.json").read_text()
    stderr = capsys.readouterr().err
    assert "Continuing without mlflow" in stderr
    assert "pa55word" not in stderr + "".join(
        (output_directory / name).read_text() for name in ("run.json", "README.md", "report.html")
    )
    assert not list(output_directory.glob("wandb")) + list(output_directory.glob("runs"))


@pytest.mark.slow
def test_wandb_run_id_is_used(config, tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    output_directory = packtrain.train(
        config, max_steps=1, wandb_project="p", wandb_mode="offline", wandb_run_id="mine"
    )
    assert list(output_directory.glob("wandb/offline-run-*-mine"))
