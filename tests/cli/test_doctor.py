"""`doctor` reports version, storage, kernel and rank problems."""

import json
from types import SimpleNamespace

import pytest

import packtrain
from packtrain.config.normalize import Topology, normalize_config
from packtrain.diagnostics import runner, software, storage
from packtrain.diagnostics.results import DiagnosticReport
from tests import processes


@pytest.mark.slow
def test_two_ranks_print_one_json_report_with_all_benchmarks(tmp_path):
    result = processes.run_command(
        *processes.build_launcher_command("torchrun", 2), "-m", "packtrain.cli.doctor", "--json", cwd=tmp_path
    )
    report = json.loads(result.stdout)
    assert [report["facts"][name] for name in ("bitsandbytes", "fast attention", "deepspeed")] == [
        "works",
        "works",
        "imports",
    ]
    benchmark_names = {name.partition(",")[0] for name, value in report["measures"].items() if value > 0}
    assert benchmark_names >= {
        "fp32 matmul",
        "bf16 matmul",
        "kernel launch",
        "memory bandwidth",
        "disk write",
        "all-reduce",
    }
    assert not list(tmp_path.iterdir())


def test_public_api_functions_are_not_shadowed_by_submodules():
    assert [name for name in packtrain.__all__ if not callable(getattr(packtrain, name))] == []


def test_incompatible_library_version_is_reported(monkeypatch):
    get_version = software._get_version
    report = DiagnosticReport()
    monkeypatch.setattr(
        software, "_get_version", lambda name: "4.40.0" if name == "transformers" else get_version(name)
    )
    software.check_versions(report)
    assert {
        "problem": "packtrain requires transformers<6,>=5.27, but the installed version is 4.40.0.",
        "fix": "pip install 'transformers<6,>=5.27'",
    } in report.problems


def test_only_directories_on_overlay_filesystem_are_reported(config, tmp_path):
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="overlay"),
        SimpleNamespace(mountpoint=str(tmp_path), fstype="fuse"),
    ]
    report = DiagnosticReport()
    storage.check_directories(report, normalize_config(packtrain.check(config), Topology()), mounts)
    (problem,) = report.problems
    assert "would lose the model cache" in problem["problem"] and "HF_HOME" in problem["fix"]


def test_slow_rank_and_remote_rank_problem_are_reported():
    rank_reports = [DiagnosticReport(measures={"speed": speed}) for speed in (100, 97, 60, 103)]
    rank_reports[3].add_problem("Import failed.", "Reinstall the package.")
    report = DiagnosticReport()
    runner.compare_ranks(report, rank_reports, "speed")
    assert [problem["problem"][:21] for problem in report.problems] == [
        "Rank 2 runs at 60% of",
        "On rank 3: Import fai",
    ]


def test_correct_kernels_pass_the_checks(config, monkeypatch):
    monkeypatch.setattr(software, "find_spec", lambda name: None)
    report = DiagnosticReport()
    software.check_kernels(report, normalize_config(packtrain.check(config), Topology()))
    assert report.problems == []
    assert report.facts["fast attention"] == "works"


def test_incorrect_kernel_output_is_reported(config, monkeypatch):
    monkeypatch.setattr(software, "compute_trie_attention", lambda query, *args: query * 2)
    monkeypatch.setattr(software, "find_spec", lambda name: None)
    software.check_kernels(report := DiagnosticReport(), normalize_config(packtrain.check(config), Topology()))
    assert (report.facts["fast attention"], report.facts["bitsandbytes"]) == ("fails", "works")
    assert "the relative error is" in report.problems[0]["problem"]
