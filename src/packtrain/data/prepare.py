"""Builds the training and evaluation examples of a config."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from packtrain.config.schema.data import IN_MEMORY_PATH, DatasetConfig
from packtrain.config.schema.root import Config
from packtrain.data.cache.token_shards import ShardStore
from packtrain.data.dataset import CachedDataset, TokenizedDataset
from packtrain.data.dataset_loading import DatasetLoader
from packtrain.data.lengths import get_max_example_length, read_context_length, round_sequence_len
from packtrain.data.prepared import RECIPE_KEY, TRAINING_KEY, UNRECORDED_RECIPE_VERSION, PreparedData
from packtrain.data.sources.in_memory import InMemoryData
from packtrain.data.splits import add_kto_pairing, mix_datasets, select_splits
from packtrain.data.tokenization.pipeline import StreamLimit
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError, redact_secrets

# The data recipe versions the rules that convert rows to tokens and splits. Increment it in each release that changes
# their result. A new run then ignores older caches, while a resumed run keeps the cache that it started with.
RECIPE_VERSION = 3

log = logging.getLogger(__name__)


def prepare_data(
    config: Config, world_size: int = 1, data: InMemoryData | None = None, run_identity: Mapping[str, Any] | None = None
) -> PreparedData:
    """Prepare the examples of `config`, and log the report.

    `data` holds the rows of the in-memory datasets. `world_size` only determines how much of a stream `max_steps`
    needs. `run_identity` identifies a run that has already started, whose recipe and cached tokens are then used.
    """
    builder = _DatasetBuilder(config, data, run_identity)
    prepared = builder.build_data(world_size)
    if (
        run_identity
        and builder.loader.is_original_cache_missing
        and (changed_keys := prepared.find_differences(run_identity))
    ):
        raise UserError(
            f"the run was started by an earlier version of packtrain, "
            f"and its tokens are not in {config.dataset_prepared_path}. "
            f"Tokenizing again changes the {' and the '.join(changed_keys)}: either the data changed, or this version "
            "reads it differently. To continue the run, restore its data and dataset_prepared_path, or use the "
            "version that started it. For a new run, choose another output_dir.",
            config.output_dir,
        )
    return log_report(prepared)


def find_run_data(
    config: Config,
    world_size: int,
    data: InMemoryData | None,
    run_identity: Mapping[str, Any],
    with_prompts: bool = False,
) -> PreparedData | None:
    """Return the data of the run that has `run_identity`, or None if `config` gives other training examples.

    `with_prompts` makes the result usable by `compute_prompt_keys` even if the run itself did not need that.
    """
    with suppress(UserError):
        prepared = _DatasetBuilder(config, data, run_identity, with_prompts).build_data(world_size)
        if TRAINING_KEY not in prepared.find_differences(run_identity):
            return prepared
    return None


def prepare_run_data(
    config: Config, world_size: int, data: InMemoryData | None, run_identity: Mapping[str, Any]
) -> PreparedData:
    """Return the data of the run with `run_identity` if `config` reproduces it, and otherwise that of a new run."""
    prepared = find_run_data(config, world_size, data, run_identity) if run_identity else None
    if prepared and not prepared.find_differences(run_identity):
        return log_report(prepared)
    return prepare_data(config, world_size, data)


def prepare_test_datasets(
    config: Config, data: InMemoryData | None, run_identity: Mapping[str, Any] | None = None
) -> PreparedData:
    """Prepare only `test_datasets`, so `train` is empty. With `run_identity`, that run's recipe is used."""
    builder = _DatasetBuilder(config, data, run_identity, with_prompts=True, is_test_only=True)
    return builder.build_data(world_size=1, with_training=False)


def log_report(prepared: PreparedData) -> PreparedData:
    for line in prepared.report:
        log.info("%s", line)
    return prepared


class _DatasetBuilder:
    """Loads every dataset of `config`, fits `sequence_len`, and then splits and mixes the examples."""

    def __init__(
        self,
        config: Config,
        data: InMemoryData | None,
        run_identity: Mapping[str, Any] | None,
        with_prompts: bool = False,
        is_test_only: bool = False,
    ) -> None:
        self.config = self.requested_config = config
        tokenizer = ModelTokenizer(config)
        recipe_version = run_identity.get(RECIPE_KEY, UNRECORDED_RECIPE_VERSION) if run_identity else RECIPE_VERSION
        is_legacy = recipe_version == UNRECORDED_RECIPE_VERSION
        splits_by_prompt = config.has_eval_data and not is_legacy and config.dataset_exact_deduplication is not False
        fits_length = "sequence_len" not in config.model_fields_set and not is_legacy
        self.loader = DatasetLoader(
            tokenizer,
            data or InMemoryData(),
            run_recipe_version=recipe_version,
            current_recipe_version=RECIPE_VERSION,
            context_length=read_context_length(config, tokenizer) if fits_length else None,
            checks_excess_length=not run_identity,
            checks_template_name=not (run_identity or is_test_only),
            with_prompts=with_prompts or splits_by_prompt,
        )
        if fits_length:
            self._set_sequence_len(config.sequence_len)

    def build_data(self, world_size: int, with_training: bool = True) -> PreparedData:
        datasets = self.config.training_datasets if with_training else ()
        cached_datasets, stream_limits = self._load_datasets(datasets, world_size)
        config = self.config
        report = list(map(_describe_dataset, cached_datasets))
        if self.loader.context_length:
            report.append(f"sequence_len is {config.sequence_len}, fitted to the data")
        train = TokenizedDataset(cached_datasets[: len(datasets)])
        evals = {
            cached_dataset.label: TokenizedDataset([cached_dataset])
            for cached_dataset in cached_datasets[len(datasets) :]
        }
        if with_training:
            train, evals, split_report = select_splits(config, train, evals, by_prompt=not self.loader.is_legacy)
            report += split_report
        weights = list(map(_compute_mixing_weight, datasets, cached_datasets, stream_limits))
        train = mix_datasets(train, weights, config.seed)
        if config.rl == "kto":
            train = add_kto_pairing(train, config.sequence_len, config.seed)
            evals = {
                name: add_kto_pairing(examples, config.sequence_len, config.seed) for name, examples in evals.items()
            }
        if config.rl == "kto" and with_training:
            desirable_count = int(train.desirable_mask.sum())
            report.append(f"{desirable_count:,} desirable and {len(train) - desirable_count:,} undesirable answers")
        return PreparedData(
            train,
            evals,
            cached_datasets,
            self.loader.tokenizer,
            report,
            config.sequence_len,
            self.loader.run_recipe_version,
            self.requested_config,
            self.loader.in_memory_data,
        )

    def _set_sequence_len(self, min_length: int) -> None:
        assert self.loader.context_length
        sequence_len = round_sequence_len(min_length, self.loader.context_length)
        self.config = self.config.model_copy(update={"sequence_len": sequence_len})

    def _load_datasets(
        self, datasets: tuple[DatasetConfig, ...], world_size: int
    ) -> tuple[list[CachedDataset], list[StreamLimit | None]]:
        """Return the training datasets followed by the test datasets, and their stream limits.

        This also fits `sequence_len`. Increasing it changes the chunks of raw text and the limit of a packed stream, so
        those datasets are prepared again. A stream that is read further may contain a longer example, hence the loop.
        """
        test_datasets = self.config.test_datasets
        labels = [
            *_build_dataset_labels(datasets),
            *_build_dataset_labels(test_datasets, reserves_validation=bool(self.config.val_set_size)),
        ]
        splits = ["train"] * len(datasets) + ["test"] * len(test_datasets)
        total_weight = sum(dataset.weight for dataset in datasets)
        reusable_datasets: dict[tuple[int, StreamLimit | None], CachedDataset] = {}
        while True:
            stream_limits = [
                _compute_stream_limit(self.config, dataset.weight / total_weight, world_size) for dataset in datasets
            ]
            stream_limits += [None] * len(test_datasets)
            cached_datasets = [
                reusable_datasets.get((index, stream_limits[index]))
                or self.loader.load_dataset(self.config, dataset, labels[index], splits[index], stream_limits[index])
                for index, dataset in enumerate((*datasets, *test_datasets))
            ]
            if not self.loader.context_length:
                return cached_datasets, stream_limits
            max_length = get_max_example_length(cached_datasets, self.config.has_pairs)
            if max_length <= self.config.sequence_len:
                return cached_datasets, stream_limits
            self._set_sequence_len(max_length)
            reusable_datasets = {
                (index, stream_limits[index]): cached_dataset
                for index, cached_dataset in enumerate(cached_datasets)
                if self.config.rl or not _is_chunked(cached_dataset)
            }


def _is_chunked(cached_dataset: CachedDataset) -> bool:
    """Return whether text was split into chunks, whose length depends on `sequence_len`."""
    return isinstance(cached_dataset.store, ShardStore) or cached_dataset.stats.split_count > 0


def _describe_dataset(cached_dataset: CachedDataset) -> str:
    file_count = len(cached_dataset.partition_names)
    file_count_suffix = f" ({file_count} files)" if file_count > 1 else ""
    lines = cached_dataset.stats.format_report(cached_dataset.partition_names)
    return f"{cached_dataset.name}{file_count_suffix}, " + "\n  ".join(lines)


def _compute_stream_limit(config: Config, fraction: float, world_size: int) -> StreamLimit | None:
    """Return how much to read from a stream that supplies `fraction` of the training and validation data."""
    if not config.is_streaming:
        return None
    row_count = (config.max_steps or 0) * math.prod(config.batch_factors) * world_size
    if config.uses_sample_packing:
        token_count = row_count * config.sequence_len
        example_count = 0
    else:
        token_count = 0
        example_count = row_count
    token_count = config.max_tokens or token_count
    if config.val_set_size >= 1:
        validation_count = int(config.val_set_size)
        example_count += validation_count
        if token_count:
            token_count += validation_count * config.sequence_len
    else:
        fraction /= 1 - config.val_set_size
    return StreamLimit(math.ceil(token_count * fraction), math.ceil(example_count * fraction))


def _compute_mixing_weight(
    dataset: DatasetConfig, cached_dataset: CachedDataset, stream_limit: StreamLimit | None
) -> float:
    """Return the weight of `dataset` for `mix_datasets`."""
    if stream_limit is None:
        return dataset.weight
    if not isinstance(cached_dataset.store, ShardStore):
        # The stream was read only up to its limit, which already reflects its weight.
        return 1
    # Token shards are mapped in full, so the fraction that meets the limit is sampled.
    sizes = cached_dataset.store.records["size"]
    required_count = max(math.ceil(stream_limit.token_count / sizes.mean()), stream_limit.example_count)
    return min(required_count / len(sizes), 1)


def _build_dataset_labels(datasets: tuple[DatasetConfig, ...], reserves_validation: bool = True) -> list[str]:
    """Return a unique label for each of `datasets`. A duplicate or reserved name gets the dataset's number."""
    names = [dataset.name or Path(redact_secrets(dataset.path)).name.partition(".")[0] for dataset in datasets]
    used_names = [*names, "train"]
    has_in_memory_validation = any(
        dataset.path == IN_MEMORY_PATH and dataset.name == "validation" for dataset in datasets
    )
    # A file named validation always gets a number, because stored metric names already contain it.
    if reserves_validation or not has_in_memory_validation:
        used_names.append("validation")
    return [name if used_names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
