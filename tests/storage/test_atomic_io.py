"""Tests the order of syncs and renames in an atomic write, and the cleanup after an error."""

import os

import pytest

from packtrain.storage.atomic_io import write_atomic


def write_content(path, is_directory):
    if is_directory:
        path.mkdir()
        path = path / "file"
    path.write_text("new")


@pytest.mark.parametrize("is_directory", [False, True])
def test_content_is_synced_before_rename_and_parent_after(tmp_path, monkeypatch, is_directory):
    target = tmp_path / "target"
    target_exists_by_inode = {}

    def record_sync(descriptor):
        target_exists_by_inode[os.fstat(descriptor).st_ino] = target.exists()

    monkeypatch.setattr(os, "fsync", record_sync)
    with write_atomic(target) as temporary_path:
        write_content(temporary_path, is_directory)
    expected = {path.stat().st_ino: False for path in tmp_path.rglob("*")} | {tmp_path.stat().st_ino: True}
    assert target_exists_by_inode == expected
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("is_directory", [False, True])
def test_error_keeps_target_and_deletes_temporary_path(tmp_path, is_directory):
    target = tmp_path / "target"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomic(target) as temporary_path:
        write_content(temporary_path, is_directory)
        raise KeyboardInterrupt
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {target: "old"}
