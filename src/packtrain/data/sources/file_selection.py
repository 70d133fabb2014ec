"""Finds the files of a dataset's split in a directory, a glob pattern, a URL or a zip archive."""

import logging
import re
import zipfile
from dataclasses import replace
from pathlib import Path

from fsspec.core import url_to_fs

from packtrain.config.schema.data import DatasetConfig
from packtrain.data.readers.rows import ReadOptions
from packtrain.data.sources.files import (
    READABLE_SUFFIXES,
    SUFFIX_BY_BUILDER,
    SUPPORTED_SUFFIXES,
    DataFile,
    translate_read_errors,
)
from packtrain.data.sources.split_names import infer_split_labels, normalize_split
from packtrain.errors import UserError, redact_secrets

_MAX_LOGGED_NAMES = 8
# "~$" marks the lock file of a workbook that is open in Excel.
_HIDDEN_PATH_PATTERN = re.compile(r"(^|/)(\.|__|~\$)")
_NON_DATA_FILE_PATTERN = re.compile(r"(^|/)((readme|license)\.txt|dataset_infos?\.json)$", re.IGNORECASE)

log = logging.getLogger(__name__)


def find_files(dataset: DatasetConfig, options: ReadOptions) -> list[DataFile]:
    """Return the files of `dataset` in name order, with zip archives expanded. The list is empty if nothing matches."""
    return [member for file in _match_files(dataset, options) for member in _expand_archive(file, dataset, options)]


def _match_files(dataset: DatasetConfig, options: ReadOptions) -> list[DataFile]:
    """Return the files that `dataset.path` and `dataset.data_files` match."""
    patterns = [dataset.data_files] if isinstance(dataset.data_files, str) else list(dataset.data_files or ())
    is_directory = Path(dataset.path).expanduser().is_dir()
    root = f"{dataset.path.rstrip('/')}/{dataset.name}" if dataset.name and is_directory else dataset.path.rstrip("/")
    if not patterns:
        files = _expand_location(root, options)
        if len(files) < 2 or is_directory:
            return files
        glob_prefix = _get_glob_prefix(redact_secrets(root))
        matches = {file.name.removeprefix(glob_prefix): file for file in files}
        if dataset.split:
            return _select_split(matches, root, options)
        splits = {label.split for label in infer_split_labels(matches, options.is_legacy).values()}
        if "train" in splits and len(splits) > 1:
            hint = "Set split, or list the files in data_files to use them all."
            raise UserError(f"the pattern matches files that are named for training and for evaluation. {hint}", root)
        return files
    # axolotl's configs also give full paths in data_files, with a `path` such as "json".
    has_full_paths = dataset.path in SUFFIX_BY_BUILDER or (
        dataset.ds_type and not Path(root).is_dir() and "://" not in root
    )
    files_by_pattern = {
        pattern: _expand_location(pattern if has_full_paths else f"{root}/{pattern}", options) for pattern in patterns
    }
    missing_patterns = [pattern for pattern, files in files_by_pattern.items() if not files]
    if missing_patterns and (len(missing_patterns) < len(files_by_pattern) or dataset.path in SUFFIX_BY_BUILDER):
        raise UserError("no such file.", missing_patterns[0])
    return [file for files in files_by_pattern.values() for file in files]


def _expand_location(location: str, options: ReadOptions) -> list[DataFile]:
    """Return the files at `location`, which is a file, a URL, a glob pattern or a directory."""
    display_name = redact_secrets(location)
    with translate_read_errors(display_name):
        try:
            filesystem, path = url_to_fs(location)
        except ValueError:
            raise UserError("the URL has an unsupported protocol.", display_name) from None
        if location.startswith(("http:", "https:")) or filesystem.isfile(path):
            return [DataFile(filesystem, path, display_name)]
        if not filesystem.isdir(path):
            if not re.search(r"[*?\[]", path):
                return []
            matches = sorted(match for match in filesystem.glob(path) if filesystem.isfile(match))
            # Each name starts with the pattern's prefix as the user wrote it, so a relative path stays relative.
            display_prefix = _get_glob_prefix(display_name)
            glob_prefix = _get_glob_prefix(path)
            return [DataFile(filesystem, match, display_prefix + match[len(glob_prefix) :]) for match in matches]
        paths_by_name = {file_path[len(path) :].lstrip("/"): file_path for file_path in sorted(filesystem.find(path))}
    files = {
        name: DataFile(filesystem, file_path, f"{display_name}/{name}")
        for name, file_path in paths_by_name.items()
        if not _HIDDEN_PATH_PATTERN.search(name)
    }
    return _select_data_files(files, display_name, options)


def _expand_archive(file: DataFile, dataset: DatasetConfig, options: ReadOptions) -> list[DataFile]:
    """Return a zip archive's members as if it were a directory. Any other file is returned as it is."""
    if file.compression != "zip" or options.is_legacy:
        return [file]
    with file.open_stream() as stream, zipfile.ZipFile(stream) as archive:
        names = sorted(entry.filename for entry in archive.infolist() if not entry.is_dir())
    members = {
        name: replace(file, name=f"{file.name}/{name}", archive_member=name)
        for name in names
        if not _HIDDEN_PATH_PATTERN.search(name)
    }
    if len(members) == 1:
        return list(members.values())
    members = {name: member for name, member in members.items() if member.suffix != ".npy"}
    if dataset.ds_type and not any(member.suffix in READABLE_SUFFIXES for member in members.values()):
        return _select_split(members, file.name, options)
    return _select_data_files(members, file.name, options)


def _select_data_files(files: dict[str, DataFile], display_name: str, options: ReadOptions) -> list[DataFile]:
    """Return the data files of the split among a directory's `files`, which are keyed by relative path."""
    suffixes = {".npy"} if any(file.suffix == ".npy" for file in files.values()) else set(SUPPORTED_SUFFIXES)
    if options.is_legacy:
        suffixes.discard(".xlsx")
    data_files = {
        name: file
        for name, file in files.items()
        if file.suffix in suffixes and not _NON_DATA_FILE_PATTERN.search(name)
    }
    if not data_files:
        raise UserError(f"no file has a supported extension: {', '.join(SUPPORTED_SUFFIXES)}.", display_name)
    _log_skipped_files(display_name, "not data files", [name for name in files if name not in data_files])
    return _select_split(data_files, display_name, options)


def _get_glob_prefix(pattern: str) -> str:
    """Return the directories of `pattern` that precede its first wildcard."""
    return re.split(r"[^/]*[*?\[]", pattern, maxsplit=1)[0]


def _select_split(files: dict[str, DataFile], display_name: str, options: ReadOptions) -> list[DataFile]:
    """Return the `files` that belong to `options.split`.

    If no name indicates a split, all files are returned. Otherwise a file whose name indicates none is training data.
    """
    labels = infer_split_labels(files, options.is_legacy)
    split = options.split
    if not labels:
        return list(files.values())
    expected_split = normalize_split(split)
    for name, label in labels.items():
        if expected_split == "train" and label.split != "train" and not label.is_certain:
            hint = "List the files to train on in data_files."
            raise UserError(
                f"cannot tell whether {name} is training data or the {label.split} split. {hint}", display_name
            )
    selected_names = [name for name in files if (labels[name].split if name in labels else "train") == expected_split]
    if not selected_names:
        raise UserError(
            f'no file belongs to the split "{split}". Set split, or list the files in data_files.', display_name
        )
    _log_skipped_files(
        display_name, f"named for a split other than {split}", sorted(files.keys() - set(selected_names))
    )
    return [files[name] for name in selected_names]


def _log_skipped_files(display_name: str, reason: str, names: list[str]) -> None:
    if not names:
        return
    name_list = ", ".join(names[:_MAX_LOGGED_NAMES])
    if len(names) > _MAX_LOGGED_NAMES:
        name_list += f" and {len(names) - _MAX_LOGGED_NAMES:,} more"
    log.info("%s: skipped files that are %s: %s", redact_secrets(display_name), reason, name_list)
