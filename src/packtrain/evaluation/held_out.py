"""Prepares evaluation datasets that exclude every example that the evaluated runs trained on."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from packtrain.config.loading import remove_defaults, update_config
from packtrain.config.schema.data import DataConfig
from packtrain.config.schema.root import Config
from packtrain.data.dataset import TokenizedDataset
from packtrain.data.leakage import compute_prompt_keys
from packtrain.data.prepare import find_run_data, log_report, prepare_test_datasets
from packtrain.data.prepared import EVALUATION_KEY, PreparedData
from packtrain.data.sources.in_memory import InMemoryData
from packtrain.data.splits import LEAKAGE_OPT_OUT_HINT
from packtrain.errors import UserError
from packtrain.objectives.registry import get_objective_spec

RunMetadata = Mapping[str, Any]

# Keys that change the training examples. An evaluation on other test sets may override the first group.
_TEST_KEYS = ("test_datasets", "dataset_exact_deduplication", "excess_length_strategy", "sequence_len")
_SOURCE_KEYS = (
    *("datasets", "pretraining_dataset", "streaming", "max_steps", "max_tokens", "sample_packing"),
    *("batch_size", "micro_batch_size", "gradient_accumulation_steps"),
)
# These keys hold local paths and trust settings, so they are never taken from a run.json.
_LOCAL_KEYS = ("base_model", "revision_of_model", "trust_remote_code", "tokenizer_config", "dataset_prepared_path")
_PREPARATION_KEYS = ("rl", *(key for key in DataConfig.model_fields if key not in (*_SOURCE_KEYS, *_LOCAL_KEYS)))

log = logging.getLogger(__name__)


def prepare_held_out_data(
    config: Config, memory_data: InMemoryData, run_metadata_list: Sequence[RunMetadata]
) -> PreparedData:
    """Return the evaluation sets of `config`. `run_metadata_list` has the run.json of each evaluated run."""
    reconstructed_runs = [
        _reconstruct_run_data(config, memory_data, run_metadata, ()) for run_metadata in run_metadata_list
    ]
    if all(
        reconstructed and not reconstructed.find_differences(run_metadata["identity"])
        for reconstructed, run_metadata in zip(reconstructed_runs, run_metadata_list, strict=True)
    ):
        assert reconstructed_runs[0]
        return log_report(reconstructed_runs[0])

    reconstructed_runs = [
        reconstructed or _reconstruct_run_data(config, memory_data, run_metadata, _TEST_KEYS)
        for reconstructed, run_metadata in zip(reconstructed_runs, run_metadata_list, strict=True)
    ]
    if config.val_set_size and not all(reconstructed_runs):
        raise UserError(
            "the run split its data another way, so it may have trained on these examples. Use test_datasets.",
            "val_set_size",
        )
    validation_source = reconstructed_runs[0] if config.val_set_size else None
    if validation_source and not config.test_datasets:
        return replace(validation_source, evals={"validation": validation_source.evals["validation"]})

    data = log_report(prepare_test_datasets(config, memory_data))
    eval_datasets = data.evals
    for reconstructed, run_metadata in zip(reconstructed_runs, run_metadata_list, strict=True):
        if config.dataset_exact_deduplication is False:
            break
        is_same_test_data = data.compute_digests()[1] == run_metadata["identity"][EVALUATION_KEY]
        # The run has already checked its own test data for overlap with its training data.
        if is_same_test_data:
            continue
        run_data = reconstructed or _require_run_data(config, memory_data, run_metadata)
        eval_datasets = _remove_rows(eval_datasets, _find_trained_rows(data, run_data, run_metadata["identity"]))
    if not validation_source:
        return replace(data, evals=eval_datasets)
    return replace(
        data,
        evals=eval_datasets | {"validation": validation_source.evals["validation"]},
        cached_datasets=[*validation_source.cached_datasets, *data.cached_datasets],
        sequence_len=max(data.sequence_len, validation_source.sequence_len),
    )


def _reconstruct_run_data(
    config: Config, memory_data: InMemoryData, run_metadata: RunMetadata, keys: Sequence[str]
) -> PreparedData | None:
    """Return the run's data if `config` gives its training examples once `keys` have their recorded values."""
    recorded_config = remove_defaults(run_metadata.get("config", {}))
    overrides = {key: recorded_config.get(key) for key in keys}
    candidates = [overrides]
    if keys:
        # run.json does not say whether its sequence_len was configured or derived from the data.
        recorded_length = run_metadata.get("config", {}).get("sequence_len")
        lengths = [recorded_length, None] if "sequence_len" in config.model_fields_set else [None, recorded_length]
        candidates = [overrides | {"sequence_len": length} for length in lengths]
    # How much of a stream is read, and so what is held out, depends on the number of ranks.
    world_size = run_metadata.get("world_size", 1)
    for candidate in candidates:
        with suppress(UserError):
            run_config = update_config(config, candidate)
            if run_data := find_run_data(
                run_config, world_size, memory_data, run_metadata["identity"], with_prompts=True
            ):
                return run_data
    return None


def _require_run_data(config: Config, memory_data: InMemoryData, run_metadata: RunMetadata) -> PreparedData:
    """Return the run's data by restoring more of its recorded keys. Raise UserError if that does not reproduce it."""
    for keys in (_PREPARATION_KEYS, (*_PREPARATION_KEYS, *_SOURCE_KEYS)):
        if run_data := _reconstruct_run_data(config, memory_data, run_metadata, keys):
            return run_data
    raise UserError(
        "the run may have trained on these examples, and its training data is missing or changed, so that cannot be "
        "checked. Name that data in datasets, or set dataset_exact_deduplication: false to skip the check.",
        "test_datasets",
    )


def _find_trained_rows(test_data: PreparedData, run_data: PreparedData, run_identity: RunMetadata) -> list[list[int]]:
    """Return, for each set in `test_data`, the numbers of the rows whose prompt or text `run_data` trained on.

    The run may have had another template, mapping, length or recipe, so the rows are also tokenized with its settings.
    """
    variants = [test_data]
    overrides = {"test_datasets": test_data.config.test_datasets, "excess_length_strategy": "truncate"}
    # The run's settings may not be able to parse the test rows.
    with suppress(UserError):
        run_config = run_data.resolve_config(run_data.config).model_copy(update=overrides)
        variants.append(prepare_test_datasets(run_config, test_data.in_memory_data, run_identity))
    splits = [examples for variant in variants for examples in variant.evals.values()]
    multi_turn = get_objective_spec(run_data.config).supervises_all_turns
    train_keys, *split_keys = compute_prompt_keys(run_data.train, splits, multi_turn=multi_turn)
    trained_rows: list[list[int]] = [[] for _ in test_data.evals]
    for index, examples in enumerate(splits):
        is_trained = np.isin(split_keys[index], train_keys)
        trained_rows[index % len(test_data.evals)] += examples.get_column("row")[is_trained].tolist()
    return trained_rows


def _remove_rows(
    eval_datasets: Mapping[str, TokenizedDataset], trained_rows: Sequence[Sequence[int]]
) -> dict[str, TokenizedDataset]:
    """Return `eval_datasets` without the row numbers in `trained_rows`. Raise UserError if one would be empty."""
    remaining = {}
    for (name, examples), row_numbers in zip(eval_datasets.items(), trained_rows, strict=True):
        leak_mask = np.isin(examples.get_column("row"), row_numbers)
        if leak_mask.all():
            raise UserError(
                f"the run trained on every prompt or text in {name}. {LEAKAGE_OPT_OUT_HINT}", "test_datasets"
            )
        if leak_mask.any():
            log.info(
                "%s examples left out of %s: the run trained on their prompt or text", f"{leak_mask.sum():,}", name
            )
        remaining[name] = examples.select_examples(~leak_mask)
    return remaining
