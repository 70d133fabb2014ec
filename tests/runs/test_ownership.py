"""Tests that packtrain replaces or deletes only files that it wrote and that are unchanged."""

import json
import os
import shutil
from pathlib import Path

import pytest

import packtrain
from packtrain.data.export import export_jsonl
from packtrain.storage import checksums, ownership
from tests import reference, tiny

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/commit_43bea89"


@pytest.fixture
def config(config):
    return config | {"adapter": "lora", "max_steps": 1}


def write_files(directory, names):
    """Write a distinct text to each of `names`, and return the contents by name."""
    contents = {name: f"the user's {name}".encode() for name in names}
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return contents


def edit_files(directory, names):
    """Append whitespace to each of `names`, and return the new contents by name."""
    contents = {name: (directory / name).read_bytes() + b"\t" * count + b"\n" for count, name in enumerate(names, 1)}
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return contents


def list_lost_files(directory, contents):
    stored = {path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return [name for name, content in contents.items() if content not in stored]


def test_data_file_named_samples_json_keeps_its_path(config):
    output_directory = Path(config["output_dir"])
    output_directory.mkdir()
    data_file, expected = output_directory / "samples.json", json.dumps(tiny.make_shared_prefix_rows())
    data_file.write_text(expected)
    config |= {"datasets": [{"path": data_file}], "val_set_size": 2, "eval_table_size": 1, "eval_max_new_tokens": 1}
    for overwrite in (False, True):
        packtrain.train(config, overwrite=overwrite)
        assert data_file.read_text() == expected
        assert list(json.loads((output_directory / "packtrain_samples.json").read_text())["steps"]) == ["0", "1"]
    assert not list(output_directory.glob("*.kept*"))

    config["datasets"] = [{"path": data_file.replace(output_directory / "run.json")}]
    with pytest.raises(packtrain.UserError, match=r"run\.json: the run writes a file at this path"):
        packtrain.train(config, overwrite=True)


def test_user_files_survive_first_run(config):
    output_directory = Path(config["output_dir"])
    unmoved = write_files(output_directory, [".staging/notes.txt", ".staging/result/a", "merged/a", "gguf/a", ".lock"])
    names = ["run.json", "metrics.jsonl", "report.html", "profiler_trace.json", "packtrain_result.json"]
    renamed = write_files(output_directory, names)
    for _ in range(2):
        packtrain.train(config, overwrite=True, max_steps=2, profiler_steps=1)
    assert {name: (output_directory / name).read_bytes() for name in unmoved} == unmoved
    assert {path.stem: path.read_bytes() for path in output_directory.glob("*.kept*")} == renamed
    assert len(reference.read_metrics(output_directory)) == 2


def test_edits_survive_export_merge_extension_and_overwrite(config):
    config |= {"chat_template": "chatml", "save_total_limit": 1}
    config["datasets"] = [{"path": FIXTURE_DIRECTORY / "chats.jsonl"}]
    config["sequence_len"] = 200
    output_directory = packtrain.train(config)
    for _ in range(2):
        packtrain.merge_lora(config)
        packtrain.export(config)
    assert not list(output_directory.rglob("*.kept*"))

    contents = edit_files(output_directory, ["gguf/Modelfile", "gguf/model-f16.gguf", "merged/generation_config.json"])
    packtrain.merge_lora(config)
    packtrain.export(config)
    assert list_lost_files(output_directory, contents) == []
    assert not any((output_directory / name).read_bytes() == content for name, content in contents.items())

    contents |= edit_files(output_directory, ["README.md", "report.html", "generation_config.json", "run.json"])
    contents |= write_files(output_directory, ["checkpoint-1/scores/mmlu.json"])
    packtrain.train(config, max_steps=2, resume_from_checkpoint=output_directory / "checkpoint-1")
    assert (output_directory / "README.md").read_bytes() == contents["README.md"]
    assert "2 of 2" in (output_directory / "model_card.md").read_text()

    contents |= edit_files(output_directory, ["metrics.jsonl", "checkpoint-2/tokenizer_config.json"])
    packtrain.train(config, overwrite=True)
    assert list_lost_files(output_directory, contents) == []
    assert {path.name for path in output_directory.glob("checkpoint-*.kept1/*")} == {"scores", "tokenizer_config.json"}


def test_run_without_ownership_records_extends_and_keeps_edits(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixture"))
    output_directory = Path("finished/lora")
    contents = edit_files(output_directory, ["README.md", "generation_config.json"])
    (output_directory / ".staging/removed-checkpoint-4").mkdir(parents=True)
    packtrain.train("lora.yml", max_steps=9, num_epochs=3, resume_from_checkpoint=output_directory / "checkpoint-8")
    assert list_lost_files(output_directory, contents) == []
    assert "9 of 9" in (output_directory / "README.md").read_text()
    assert [line["step"] for line in reference.read_metrics(output_directory)] == list(range(1, 10))
    assert sorted(path.stem for path in output_directory.glob("*.kept1")) == sorted([*contents, "report.html"])
    assert not (output_directory / ".staging").exists()


def test_edited_token_export_is_renamed(config, tmp_path):
    examples = packtrain.preprocess(config).train
    for _ in range(2):
        export_jsonl(examples, str(tmp_path / "tokens.jsonl"), [])
    contents = edit_files(tmp_path, ["tokens.jsonl"])
    export_jsonl(examples, str(tmp_path / "tokens.jsonl"), [])
    assert {path.stem: path.read_bytes() for path in tmp_path.glob("*.kept*")} == contents


def test_large_file_edited_in_place_is_renamed(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_LARGE_FILE_BYTES", 1)
    path = tmp_path / "weights"
    for text in ("one", "two"):
        ownership.write_text(path, text)
    modified_time = path.stat().st_mtime + 1
    path.write_text("six")
    os.utime(path, (modified_time, modified_time))
    ownership.write_text(path, "ten")
    assert {path.name: path.read_text() for path in tmp_path.glob("w*")} == {"weights": "ten", "weights.kept1": "six"}
