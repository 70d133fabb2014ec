"""Tests that checksums are verified wherever weights or cached tokens are consumed."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import packtrain
from packtrain.storage import checksums
from tests import reference, tiny


@pytest.fixture
def config(config):
    return config | {"adapter": "lora", "max_steps": 1}


def overwrite_bytes(path, offset, content):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(content)


def corrupt_weights(directory):
    (path,) = Path(directory).glob("*.safetensors")
    overwrite_bytes(path, path.stat().st_size - 8, b"\1" * 8)


def list_examples(data):
    return [(branch.ids.tolist(), branch.loss_mask.tolist()) for example in data.train for branch in example]


def test_corrupt_weights_are_refused_and_train_restores_them(config, tmp_path):
    config["val_set_size"] = 2
    output_directory = packtrain.train(config)
    merged_directory = packtrain.merge_lora(config).folder
    corrupt_weights(output_directory)
    corrupt_weights(merged_directory)
    for command in (packtrain.merge_lora, packtrain.export, packtrain.inference, packtrain.evaluate):
        with pytest.raises(packtrain.UserError, match=r"adapter_model\.safetensors is corrupt"):
            command(config)
    for overrides in ({"lora_model_dir": output_directory}, {"base_model": merged_directory}):
        with pytest.raises(packtrain.UserError, match=r"model\.safetensors is corrupt"):
            packtrain.train(config | overrides, output_dir=tmp_path / "second")

    reference.assert_identical_weights(packtrain.train(config), output_directory / "checkpoint-1")
    corrupt_weights(output_directory / "checkpoint-1")
    with pytest.raises(packtrain.UserError, match=r"checkpoint-1: .*is corrupt"):
        packtrain.merge_lora(config, checkpoint=1)


def test_base_model_that_is_a_result_is_read_once_per_command(config, tmp_path, monkeypatch):
    base_directory = packtrain.train(config, adapter=None, output_dir=tmp_path / "first")
    config["base_model"] = str(base_directory)
    read_paths, compute_checksum = [], checksums.compute_checksum
    monkeypatch.setattr(checksums, "compute_checksum", lambda path: read_paths.append(path) or compute_checksum(path))
    for command in (packtrain.train, packtrain.merge_lora):
        read_paths.clear()
        command(config)
        assert read_paths.count(base_directory / "model.safetensors") == 1
    # Without its manifest the checksum is computed, and must equal the recorded one.
    (base_directory / "packtrain_result.json").unlink()
    packtrain.merge_lora(config)


def test_changed_local_base_model_is_refused(config, tmp_path):
    config["base_model"] = base_directory = Path(tiny.make_model(tmp_path / "base", intermediate_size=2048))
    output_directory = packtrain.train(config)
    config_path = base_directory / "config.json"
    original = json.loads(config_path.read_text())

    def assert_rejected(difference):
        with pytest.raises(packtrain.UserError, match=difference):
            packtrain.train(config, max_steps=2, resume_from_checkpoint=output_directory / "checkpoint-1")
        with pytest.raises(packtrain.UserError, match=difference):
            packtrain.merge_lora(config)

    config_path.write_text(json.dumps(original | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}))
    assert_rejected(r"the base model config's rope_parameters \(was .*10000\.0.*, now .*500\.0")
    config_path.write_text(json.dumps(original | {"transformers_version": "5.0.0"}, indent=8))
    packtrain.merge_lora(config)
    # These bytes lie after the last block that the sampled digest reads.
    corrupt_weights(base_directory)
    assert_rejected("What differs: the base model checksum")


@pytest.mark.parametrize("name", ["tokens.bin", "trained.bin", "branch_ends.bin", "examples.bin"])
@pytest.mark.parametrize("has_checksums", [True, False])
def test_zeroed_cache_is_rebuilt(config, name, has_checksums):
    expected = list_examples(packtrain.preprocess(config))
    (path,) = Path(config["dataset_prepared_path"]).glob(f"*/{name}")
    if not has_checksums:
        manifest = json.loads(path.with_name("manifest.json").read_text())
        del manifest["checksums"]
        path.with_name("manifest.json").write_text(json.dumps(manifest))
    path.with_name("notes.txt").write_text("the user's notes")
    overwrite_bytes(path, 0, bytes(64))
    assert list_examples(packtrain.preprocess(config)) == expected
    assert [path.name for path in path.parents[1].glob("*.kept1/*")] == ["notes.txt"]


def test_train_and_plan_require_the_same_disk_space(config, monkeypatch):
    config |= {"adapter": None, "optimizer": "adamw_torch", "save_steps": 1000}
    monkeypatch.setattr("packtrain.planning.run_estimate.measure_peak_flops", lambda *_: 1e12)
    required_bytes = packtrain.plan(config).disk
    usage = SimpleNamespace(free=required_bytes - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(packtrain.UserError, match="the checkpoints and the final model need"):
        packtrain.train(config)
    usage.free = required_bytes
    paths = [path for path in packtrain.train(config).rglob("*") if path.suffix in (".safetensors", ".pt")]
    assert sum(path.stat().st_size for path in paths) == pytest.approx(required_bytes, rel=0.1)
