"""Loads one dataset's examples from the cache, and tokenizes the dataset on a cache miss."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packtrain.config.schema.data import IN_MEMORY_PATH, DatasetConfig
from packtrain.config.schema.root import Config
from packtrain.data.cache.directory import find_store, load_or_build_store
from packtrain.data.cache.store import ExampleStore
from packtrain.data.cache.token_shards import ShardStore
from packtrain.data.chat.errors import UNRENDERABLE_ROWS_KEY, UnsupportedTemplateError
from packtrain.data.chat.template_selection import get_requested_template, require_template_family
from packtrain.data.dataset import CachedDataset
from packtrain.data.detection.row_format import choose_format, get_inherited_mapping
from packtrain.data.lengths import describe_excess_length_error
from packtrain.data.partitions import DataPartition, slice_partitions
from packtrain.data.prepared import UNRECORDED_RECIPE_VERSION
from packtrain.data.sources.in_memory import InMemoryData
from packtrain.data.sources.partitioning import build_read_options, find_partitions, locate_files
from packtrain.data.tokenization.encoder import ExampleEncoder
from packtrain.data.tokenization.pipeline import StreamLimit, TokenizationPipeline, supervises_prompts
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError, redact_secrets

_TOKENIZATION_KEYS = {"sequence_len", "excess_length_strategy", "train_on_inputs"}
_TEMPLATE_KEYS = {"eot_tokens", "chat_template_kwargs", "chat_template_date"}
# These dataset keys are left out of the cache key. `weight` does not affect the tokens, and the partition digests and
# the template's text cover the others.
_SOURCE_KEYS = {
    "path",
    "name",
    "split",
    "data_files",
    "revision",
    "ds_type",
    "weight",
    "chat_template",
    "chat_template_jinja",
}


@dataclass
class DatasetLoader:
    """Loads the datasets of one run.

    A data recipe is a numbered version of the rules that convert rows to tokens. See `prepare.RECIPE_VERSION`.
    """

    tokenizer: ModelTokenizer
    in_memory_data: InMemoryData
    run_recipe_version: int
    """The oldest recipe whose cached stores are accepted. Only `current_recipe_version` can be built."""
    current_recipe_version: int
    context_length: int | None
    """The model's context length if `sequence_len` is being fitted to the data, and otherwise None."""
    checks_excess_length: bool
    """Whether to raise UserError if the length limit drops too much of a dataset."""
    checks_template_name: bool
    """Whether to call `require_template_family`. A run that has already started keeps its template."""
    with_prompts: bool
    """Whether the datasets must be usable by `compute_prompt_keys`."""
    is_original_cache_missing: bool = False
    """Whether a store of `run_recipe_version` was missing and could not be rebuilt with that recipe."""

    @property
    def is_legacy(self) -> bool:
        return self.run_recipe_version == UNRECORDED_RECIPE_VERSION

    def load_dataset(
        self,
        config: Config,
        dataset: DatasetConfig,
        label: str,
        default_split: str,
        stream_limit: StreamLimit | None = None,
    ) -> CachedDataset:
        """Return the examples of `dataset`, of which `stream_limit` bounds how many are read.

        `default_split` is "train" or "test". Raise UserError if too many rows are malformed or too long.
        """
        name = redact_secrets(dataset.path)
        split = dataset.split or default_split
        options = build_read_options(config, dataset, split, self.is_legacy)
        files = [] if dataset.path == IN_MEMORY_PATH else locate_files(dataset, options)
        store: ExampleStore
        prompt_store = None
        if any(file.suffix == ".npy" for file in files):
            if config.rl:
                raise UserError(f"rl: {config.rl} needs rows with a prompt and completions, not token shards.", name)
            if "[" in split:
                raise UserError(f"token shards cannot be sliced by split: {split}. Use weight or max_tokens.", name)
            store = ShardStore(files, config.sequence_len, config.dataset_prepared_path, self.is_legacy)
            partition_names = [file.name for file in files]
        else:
            if dataset.path == IN_MEMORY_PATH:
                in_memory_partition = self.in_memory_data.get_partition(dataset, is_test=default_split == "test")
                partitions = slice_partitions([in_memory_partition.apply_options(options)], split)
                name = in_memory_partition.name
            else:
                required_tokens = None
                if stream_limit:
                    required_tokens = max(stream_limit.token_count, stream_limit.example_count * config.sequence_len)
                partitions = find_partitions(dataset, files, split, options, required_tokens)
            store = self._load_store(config, dataset, partitions, stream_limit)
            partition_names = [partition.name for partition in partitions]
            if self.with_prompts and supervises_prompts(config, dataset) and not store.metadata.get("has_reply_mask"):
                prompt_store = self._load_prompt_store(config, dataset, partitions, stream_limit)

        cached_dataset = CachedDataset(name, label, store, tuple(partition_names), prompt_store)
        self._check_dropped_rows(config, cached_dataset)
        return cached_dataset

    def _check_dropped_rows(self, config: Config, cached_dataset: CachedDataset) -> None:
        """Raise UserError if too many rows were dropped. A cached store is checked too, as the limits may differ."""
        stats = cached_dataset.stats
        report = "\n  ".join(stats.format_report(cached_dataset.partition_names))
        if self.checks_excess_length and not config.excess_length_strategy:
            max_length = self.context_length or config.sequence_len
            supervised_count = int(cached_dataset.store.records["supervised"].sum())
            if message := describe_excess_length_error(stats, supervised_count, max_length, bool(self.context_length)):
                raise UserError(f"{message}.\n  {report}", cached_dataset.name)
        if not stats.retained_count:
            has_unrenderable_rows = cached_dataset.store.metadata.get(UNRENDERABLE_ROWS_KEY)
            error_class = UnsupportedTemplateError if has_unrenderable_rows else UserError
            raise error_class(f"nothing is left to train on.\n  {report}", cached_dataset.name)
        if stats.bad_row_count > config.max_bad_rows:
            message = f"{stats.bad_row_count:,} rows are malformed, but max_bad_rows is {config.max_bad_rows}"
            raise UserError(f"{message}.\n  {report}", cached_dataset.name)

    def _load_prompt_store(
        self, config: Config, dataset: DatasetConfig, partitions: list[DataPartition], stream_limit: StreamLimit | None
    ) -> ExampleStore:
        """Tokenize the rows with only their replies supervised, for an older store that has no reply mask."""
        config = config.model_copy(update={"train_on_inputs": False})
        if config.excess_length_strategy == "raise":
            config = config.model_copy(update={"excess_length_strategy": "drop"})
        if supervises_prompts(config, dataset):
            dataset = dataset.model_copy(update={"roles_to_train": ("assistant",)})
        return self._load_store(config, dataset, partitions, stream_limit)

    def _load_store(
        self, config: Config, dataset: DatasetConfig, partitions: list[DataPartition], stream_limit: StreamLimit | None
    ) -> ExampleStore:
        """Return the cached store of `partitions`, and build it on a cache miss."""
        chunk_length = None
        if self.context_length:
            # While `sequence_len` is being fitted, it only sets the chunk length of raw text.
            chunk_length = config.sequence_len
            config = config.model_copy(update={"sequence_len": self.context_length})
        elif not config.excess_length_strategy:
            config = config.model_copy(update={"excess_length_strategy": "drop"})
        # A resumed run finds its store by these inputs, so existing entries must not change. Add a new entry only when
        # the config sets the corresponding key.
        key_inputs: dict[str, Any] = {
            "parts": [partition.digest for partition in partitions],
            "quota": stream_limit and [stream_limit.token_count, stream_limit.example_count],
            "tokenizer": self.tokenizer.digest,
            "dataset": dataset.model_dump(exclude=_SOURCE_KEYS, exclude_unset=True),
            "config": config.model_dump(include=_TOKENIZATION_KEYS),
        }
        if chunk_length:
            key_inputs["chunk_length"] = chunk_length
        if inherited_mapping := get_inherited_mapping(config, dataset):
            key_inputs["lent"] = inherited_mapping.model_dump(exclude_unset=True)
        key_inputs |= config.model_dump(include={"min_sample_len", "default_system_message"}, exclude_defaults=True)
        if config.rl:
            key_inputs["preference"] = "pairs" if config.has_pairs else "labels"
        if config.rl or dataset.can_contain_chats:
            key_inputs["template"] = [
                get_requested_template(config, dataset),
                config.model_dump(include=_TEMPLATE_KEYS),
            ]

        def build_store(directory: Path) -> None:
            row_format, notices = choose_format(config, dataset, partitions, self.tokenizer)
            if self.checks_template_name and (source := row_format.get_metadata().get("chat_template")):
                require_template_family(get_requested_template(config, dataset), source)
            encoder = ExampleEncoder(self.tokenizer, config.has_legacy_rows)
            pipeline = TokenizationPipeline(
                config, dataset, partitions, row_format, encoder, stream_limit, chunk_length
            )
            pipeline.stats.notices += notices
            pipeline.build_store(directory)

        for version in range(self.run_recipe_version, self.current_recipe_version):
            if store := find_store(config.dataset_prepared_path, key_inputs | {"recipe": version}):
                return store
            self.is_original_cache_missing = True
            if self.is_legacy:
                config = config.copy_with_legacy_rows()
                key_inputs["legacy_rows"] = True
        return load_or_build_store(
            config.dataset_prepared_path, key_inputs | {"recipe": self.current_recipe_version}, build_store
        )
