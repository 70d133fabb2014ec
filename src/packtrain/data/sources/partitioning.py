"""Resolves a dataset's config to its files and partitions."""

import json
import re
from pathlib import Path

from packtrain.config.schema.data import DatasetConfig, FieldMapping, parse_split
from packtrain.config.schema.root import Config
from packtrain.data.detection.row_format import get_inherited_mapping
from packtrain.data.partitions import DataPartition, slice_partitions
from packtrain.data.readers.rows import ReadOptions, normalize_key
from packtrain.data.sources.file_selection import find_files
from packtrain.data.sources.files import (
    SUFFIX_BY_BUILDER,
    SUPPORTED_SUFFIXES,
    DataFile,
    build_file_partitions,
)
from packtrain.data.sources.hub import build_hub_partition
from packtrain.errors import UserError

_HUB_REPO_ID_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def build_read_options(config: Config, dataset: DatasetConfig, split: str, is_legacy: bool = False) -> ReadOptions:
    """Return the options with which to read `split` of `dataset`."""
    mapping = dataset.type if isinstance(dataset.type, FieldMapping) else get_inherited_mapping(config, dataset)
    configured_values = dataset.model_dump(exclude_unset=True)
    if mapping:
        configured_values |= mapping.model_dump(exclude_unset=True)
    names = [name for key, name in configured_values.items() if name and key.startswith(("field", "text_column"))]
    return ReadOptions(
        split=parse_split(split)[0],
        encoding=dataset.encoding,
        column_names=dataset.column_names,
        sheet_name=dataset.sheet_name,
        sample_by=dataset.sample_by,
        has_ds_type=bool(dataset.ds_type) or dataset.path in SUFFIX_BY_BUILDER,
        configured_names=frozenset(map(normalize_key, names)),
        # KTO's label is 0 or 1, whatever its classes are called.
        decodes_class_labels=not config.rl and not is_legacy,
        is_legacy=is_legacy,
    )


def locate_files(dataset: DatasetConfig, options: ReadOptions) -> list[DataFile]:
    """Return the files of `dataset`, or an empty list if its path is the ID of a hub repository."""
    directory = Path(dataset.path).expanduser()
    if (directory / "dataset_dict.json").is_file():
        directory /= options.split
        if not directory.is_dir():
            raise UserError(f'the saved DatasetDict has no split "{directory.name}". Set split.', dataset.path)
    if (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file():
        # `Dataset.save_to_disk` wrote this directory. Arrow files that state.json does not list are caches of `map`.
        filenames = tuple(
            entry["filename"] for entry in json.loads((directory / "state.json").read_text())["_data_files"]
        )
        dataset = DatasetConfig(path=str(directory), data_files=filenames)
    files = find_files(dataset, options)
    has_data_suffix = any(suffix in SUPPORTED_SUFFIXES for suffix in directory.suffixes)
    is_hub_candidate = _HUB_REPO_ID_PATTERN.fullmatch(dataset.path) and not has_data_suffix
    if not files and (directory.exists() or not is_hub_candidate):
        raise UserError("no such file or directory.", str(dataset.data_files or dataset.path))
    return files


def find_partitions(
    dataset: DatasetConfig, files: list[DataFile], split: str, options: ReadOptions, required_tokens: int | None
) -> list[DataPartition]:
    """Return the partitions of `split`, from `files` or, if there are none, from the hub.

    `required_tokens` is the number of tokens that the run reads from a streamed dataset, and None for any other.
    """
    if files:
        # Even as JSON, a token seldom takes 16 bytes.
        required_bytes = 16 * required_tokens if required_tokens else float("inf")
        return slice_partitions(build_file_partitions(files, dataset, options, required_bytes), split)
    if file_keys := sorted(dataset.model_fields_set & {"encoding", "column_names", "sheet_name", "sample_by"}):
        raise UserError(f"{file_keys[0]} applies to files and URLs, not to a dataset on the hub.", dataset.path)
    if required_tokens:
        return slice_partitions([build_hub_partition(dataset, options.split, options, streaming=True)], split)
    return [build_hub_partition(dataset, split, options, streaming=False)]
