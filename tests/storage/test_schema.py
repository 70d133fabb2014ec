"""Tests the JSON schemas of stored dataclasses."""

import json
from dataclasses import fields
from pathlib import Path
from typing import get_args

import pytest

from packtrain import UserError
from packtrain.data.tokenization.statistics import DatasetStats
from packtrain.diagnostics.results import DiagnosticReport
from packtrain.exporters.safetensors import MergeResult
from packtrain.planning.run_estimate import RunEstimate
from packtrain.runs.checkpoints import CheckpointManifest
from packtrain.storage.schema import JsonRecord
from packtrain.training.progress import TrainingProgress

FIXTURES = Path(__file__).parents[1] / "fixtures"


def list_subclasses(base):
    return [descendant for child in base.__subclasses__() for descendant in (child, *list_subclasses(child))]


def test_every_field_declares_a_json_key():
    record_types = list_subclasses(JsonRecord)
    assert {DatasetStats, DiagnosticReport, CheckpointManifest, MergeResult, RunEstimate, TrainingProgress} <= set(
        record_types
    )
    for record_type in record_types:
        for field in fields(record_type):
            aliases = [getattr(annotation, "alias", None) for annotation in get_args(field.type)]
            assert any(aliases), f"{record_type.__name__}.{field.name} has no json_key"


def test_released_manifests_round_trip_to_the_same_json():
    paths = list(FIXTURES.rglob("packtrain_checkpoint.json"))
    assert paths
    for path in paths:
        content = json.loads(path.read_bytes())
        del content["format_version"]
        assert json.dumps(CheckpointManifest.from_dict(content, str(path)).to_dict()) == json.dumps(content)
        assert json.dumps(TrainingProgress.from_dict(content["progress"], str(path)).to_dict()) == json.dumps(
            content["progress"]
        )


def test_parsing_preserves_integer_counts():
    content = {"unlogged": {"steps": 2}, "tallies": {"accuracy": [1.0, 3]}, "loss_scaler": {"growth_interval": 2000}}
    actual = TrainingProgress.from_dict(content, "manifest").to_dict()
    assert json.dumps({key: actual[key] for key in content}) == json.dumps(content)


def test_lone_surrogate_from_a_bad_row_round_trips():
    stats = DatasetStats(notices=["\ud800"])
    stats.record_drop("\ud800", 0, 1, "\ud800")
    assert DatasetStats.from_dict(json.loads(json.dumps(stats.to_dict())), "manifest") == stats


@pytest.mark.parametrize(
    ("content", "key"), [({"last_eval_step": 1}, "last_eval_step"), ({"best_step": []}, "best_step")]
)
def test_invalid_content_error_names_the_location_and_key(content, key):
    with pytest.raises(UserError, match=f'^manifest: the stored key "{key}" is invalid'):
        TrainingProgress.from_dict(content, "manifest")
