"""Tests scripts/install on a copy of the files that it reads. No test here downloads a package."""

import os
import shutil
import sys
import venv
from pathlib import Path

import pytest

from tests import processes

ROOT = Path(__file__).parents[1]
CURRENT_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def install_script(tmp_path):
    for name in ("scripts", "src"):
        (tmp_path / name).mkdir()
    for name in ("scripts/install", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path / "scripts/install"


def create_venv(directory, uv_status=0):
    """Create a virtual environment whose pip and uv only append their arguments to `calls.log`."""
    venv.create(directory / ".venv", symlinks=True)
    for name, status in (("pip", 0), ("uv", uv_status)):
        path = directory / ".venv/bin" / name
        path.write_text(f'#!/bin/sh\necho "{name} $*" >>calls.log\nexit {status}\n')
        path.chmod(0o755)


def read_installs(directory):
    """Return the installer and the requirement of each editable install."""
    calls = map(str.split, (directory / "calls.log").read_text().splitlines())
    return [(argv[0], argv[-1]) for argv in calls if "--editable" in argv]


@pytest.mark.parametrize("has_venv", [False, True])
def test_wrong_python_exits_2_with_one_line(install_script, tmp_path, has_venv):
    (tmp_path / ".python-version").write_text("3.99\n")
    if has_venv:
        create_venv(tmp_path)
    result = processes.run_command(install_script, expected_status=2, env=os.environ | {"PYTHON": sys.executable})
    message_prefix = ".venv has" if has_venv else f"{sys.executable} is"
    assert result.stderr.startswith(f"error: packtrain needs Python 3.99, but {message_prefix} {CURRENT_VERSION}.")
    assert result.stderr.count("\n") == 1
    assert (tmp_path / ".venv").exists() == has_venv


@pytest.mark.parametrize(("uv_status", "installers"), [(0, ["uv"]), (1, ["uv", "pip"])])
def test_dev_extras_are_added_once_after_a_demo_install(install_script, tmp_path, uv_status, installers):
    (tmp_path / ".python-version").write_text(CURRENT_VERSION)
    create_venv(tmp_path, uv_status)
    for arguments in (["--no-dev"], ["--no-dev"], [], [], ["--no-dev"]):
        processes.run_command(install_script, *arguments)
    assert read_installs(tmp_path) == [(name, requirement) for requirement in (".", ".[dev]") for name in installers]
