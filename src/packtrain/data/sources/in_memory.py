"""Collects the datasets that are passed to the Python API as objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from packtrain.config.schema.data import IN_MEMORY_PATH, DataConfig, DatasetConfig, parse_split
from packtrain.config.schema.root import Config
from packtrain.errors import UserError

if TYPE_CHECKING:
    from packtrain.data.sources.in_memory_partition import InMemoryPartition

# The config keys that determine the examples. `revision_of_model` is excluded, because a resumed run fills it in later.
_EXAMPLE_KEYS = {*DataConfig.model_fields, "rl"} - {"dataset_prepared_path", "max_bad_rows", "revision_of_model"}


@dataclass(frozen=True)
class InMemoryData:
    """Copies of the objects' rows, so that changing an object afterwards changes no prepared data."""

    train: "InMemoryPartition | None" = None
    splits: dict[str, "InMemoryPartition"] = field(default_factory=dict)
    """The other splits of a `DatasetDict` or mapping, which are evaluation sets."""
    test_partitions: dict[str, "InMemoryPartition"] = field(default_factory=dict)
    """The objects in `test_datasets`, by name."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """`test_datasets`, with each object replaced by IN_MEMORY_PATH and a name. It is empty if there are no objects."""

    def get_partition(self, dataset: DatasetConfig, is_test: bool) -> "InMemoryPartition":
        partition = (self.splits | self.test_partitions).get(dataset.name or "") if is_test else self.train
        if not partition:
            raise UserError("the config refers to in-memory rows, but none were passed. Pass them as data.", "data")
        return partition

    def check_training_split(self, config: Config) -> None:
        """Raise UserError if `config` selects a split other than "train" from a `DatasetDict`."""
        if self.splits and (split := parse_split(config.datasets[0].split or "train")[0]) != "train":
            raise UserError(f'only the split "train" of data is trained. Pass data["{split}"] instead.', "split")


def read_training_data(data: object) -> InMemoryData:
    """Copy `data`, which is None, a list, a DataFrame, a `Dataset`, or a mapping of those by split."""
    if data is None:
        return InMemoryData()
    if not isinstance(data, Mapping):
        return InMemoryData(_read_partition(IN_MEMORY_PATH, data))
    if "train" not in data:
        key_list = ", ".join(map(str, data))[:200] or "none"
        raise UserError(f'the mapping needs the split "train", but has: {key_list}.', "data")
    splits = {str(name): _read_partition(f"<{name}>", rows) for name, rows in data.items() if name != "train"}
    return InMemoryData(_read_partition(IN_MEMORY_PATH, data["train"]), splits)


def add_test_data(in_memory_data: InMemoryData, test_datasets: object) -> InMemoryData:
    """Return `in_memory_data` with copies of the objects in `test_datasets`.

    An object is `test_datasets` itself, an entry of that list, or an entry's `path`.
    """
    entries = [test_datasets] if _is_table(test_datasets) else test_datasets
    if not isinstance(entries, list | tuple):
        return replace(in_memory_data, test_partitions={}, overrides={})
    test_partitions: dict[str, InMemoryPartition] = {}
    resolved_entries = []
    for entry_number, entry in enumerate(entries, 1):
        entry_config = entry if isinstance(entry, Mapping) else {"path": entry}
        rows = entry_config.get("path")
        if not (_is_table(rows) or isinstance(rows, list | tuple)):
            resolved_entries.append(entry)
            continue
        name = str(entry_config.get("name") or ("test" if len(entries) == 1 else f"test_{entry_number}"))
        if name in test_partitions or name in in_memory_data.splits:
            raise UserError(f'two in-memory datasets are named "{name}". Rename one.', "test_datasets")
        test_partitions[name] = _read_partition(f"<{name}>", rows)
        resolved_entries.append({**entry_config, "path": IN_MEMORY_PATH, "name": name})
    return replace(
        in_memory_data,
        test_partitions=test_partitions,
        overrides={"test_datasets": resolved_entries} if test_partitions else {},
    )


def check_same_examples(config: Config, prepared_config: Config, overrides: Mapping[str, Any]) -> None:
    """Raise UserError if `prepared_config` differs from `config` in a data key that is not in `overrides`."""
    expected = prepared_config.model_dump(include=_EXAMPLE_KEYS - overrides.keys())
    actual = config.model_dump(include=set(expected))
    if changed_keys := [key for key in expected if expected[key] != actual[key]]:
        raise UserError(
            f"the data was prepared with a different value of {', '.join(changed_keys)} than the config has. "
            "Pass the intended value as a keyword argument.",
            "data",
        )


def _is_table(value: object) -> bool:
    return hasattr(value, "features") or hasattr(value, "columns")


def _read_partition(name: str, rows: object) -> "InMemoryPartition":
    # The readers are slow to import, and a call without in-memory objects does not need them here.
    from packtrain.data.sources.in_memory_partition import build_in_memory_partition

    return build_in_memory_partition(name, rows)
