"""Tests which files each `hub_strategy` pushes, with a mock of the hub client."""

from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import pytest

import packtrain
from packtrain.runs.reporting import hub

WEIGHTS = "adapter_model.safetensors"


class RecordingApi:
    def __init__(self):
        self.commits, self.private = [], True

    def create_repo(self, repo_id, **options):
        return SimpleNamespace(repo_id=repo_id)

    def model_info(self, repo_id):
        return SimpleNamespace(private=self.private)

    def upload_folder(self, folder_path, path_in_repo, allow_patterns, **options):
        paths = [
            path
            for path in Path(folder_path).iterdir()
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns)
        ]
        self.commits.append({str(Path(path_in_repo, path.name)): path.read_bytes() for path in paths})


@pytest.fixture
def api(monkeypatch):
    api = RecordingApi()
    monkeypatch.setattr(hub, "HfApi", lambda: api)
    monkeypatch.setattr(hub, "get_token", lambda: "token")
    return api


@pytest.fixture
def config(config):
    return config | {"adapter": "lora", "hub_model_id": "me/model", "max_steps": 2, "save_steps": 1}


@pytest.mark.parametrize(
    ("strategy", "model_steps", "checkpoint_directories"),
    [
        ("end", [2], []),
        ("every_save", [1, 2, 2], []),
        ("checkpoint", [1, 2, 2], ["last-checkpoint"] * 2),
        ("all_checkpoints", [1, 2, 2], ["checkpoint-1", "checkpoint-2"]),
    ],
)
def test_hub_strategy_selects_the_commits(config, api, strategy, model_steps, checkpoint_directories):
    output_directory = packtrain.train(config, hub_strategy=strategy)
    expected = [(output_directory / f"checkpoint-{step}" / WEIGHTS).read_bytes() for step in model_steps]
    assert [commit[WEIGHTS] for commit in api.commits if WEIGHTS in commit] == expected
    optimizers = [Path(name) for commit in api.commits for name in commit if name.endswith("optimizer.pt")]
    assert [str(path.parent) for path in optimizers] == checkpoint_directories


def test_public_repository_gets_no_checkpoint_and_training_finishes(config, api, capsys):
    api.private = False
    with pytest.raises(packtrain.RunError, match=r"is public.*The model is safe"):
        packtrain.train(config, hub_strategy="all_checkpoints")
    assert not api.commits
    assert "checkpoint-1 was not pushed" in capsys.readouterr().err
