"""Reads a dataset from the Hugging Face Hub."""

import json
from collections.abc import Iterator

from packtrain.config.schema.data import DatasetConfig, parse_split
from packtrain.data.partitions import DataPartition
from packtrain.data.readers.arrow import decode_class_labels, get_class_names, iter_dataset_rows, iter_schema_rows
from packtrain.data.readers.rows import ReadOptions, Row
from packtrain.data.sources.files import build_options_digest
from packtrain.errors import UserError, get_first_line
from packtrain.utils.hub import download_snapshot


def build_hub_partition(
    dataset: DatasetConfig, split: str, read_options: ReadOptions, streaming: bool
) -> DataPartition:
    """Return `split` of `dataset` as one partition. Its digest is the commit, so a cache hit downloads no data."""
    commit = download_snapshot(dataset.path, dataset.revision, ["README.md"], dataset.path, "dataset").name
    files = list(dataset.data_files) if isinstance(dataset.data_files, tuple) else dataset.data_files

    def iter_rows() -> Iterator[Row]:
        from datasets import load_dataset, load_dataset_builder
        from datasets.exceptions import DatasetsError
        from huggingface_hub.utils import httpx

        # Unless `data_files` names a split, `datasets` assigns all its files to "train".
        load_kwargs = {"data_files": {parse_split(split)[0]: files}} if files else {}
        try:
            # When the hub fails, `datasets` falls back to whichever commit it has cached.
            builder = load_dataset_builder(dataset.path, dataset.name, revision=commit, **load_kwargs)
            if type(builder).__name__ == "Cache" and builder.hash != commit:
                raise ConnectionError("the hub cannot be reached, and the cached copy is of another commit.")
            hub_dataset = load_dataset(
                dataset.path, dataset.name, split=split, revision=commit, streaming=streaming, **load_kwargs
            )
            class_names = get_class_names(hub_dataset.features.to_dict() if hub_dataset.features else {})
            rows = iter_schema_rows(hub_dataset if streaming else iter_dataset_rows(hub_dataset))
            yield from decode_class_labels(rows, class_names, read_options)
        except (DatasetsError, httpx.HTTPError, OSError, ValueError, RuntimeError) as error:
            raise UserError(get_first_line(error.__cause__ or error), dataset.path) from None

    digest = json.dumps([commit, dataset.name, split, files]) + build_options_digest(read_options)
    return DataPartition(dataset.path, digest, iter_rows)
