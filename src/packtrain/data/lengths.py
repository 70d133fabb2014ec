"""Fits an unset `sequence_len` to the data, and detects a length limit that drops too much of a dataset."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import suppress

from packtrain.config.schema.root import Config
from packtrain.data.dataset import CachedDataset
from packtrain.data.tokenization.statistics import DatasetStats
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.utils.hub import resolve_model_directory

MAX_LOST_FRACTION = 0.1
_LENGTH_MULTIPLE = 64
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")


def read_context_length(config: Config, tokenizer: ModelTokenizer) -> int:
    """Return the base model's number of positions, or `sys.maxsize` if its config.json states no limit.

    The file is read directly, because AutoConfig would import torch in a launch that finds its data cached.
    """
    if tokenizer.is_external:
        directory = resolve_model_directory(config.base_model, config.revision_of_model, ["config.json"], "base_model")
    else:
        directory = tokenizer.directory
    sources = [config.overrides_of_model_config]
    # Loading the model reports a missing or malformed file.
    with suppress(OSError, ValueError):
        sources.append(json.loads((directory / "config.json").read_bytes()))
    for source in sources:
        for section in (source.get("text_config") or {}, source):
            for key in _CONTEXT_KEYS:
                if isinstance(length := section.get(key), int) and length > 0:
                    return length
    return sys.maxsize


def get_max_example_length(cached_datasets: Sequence[CachedDataset], has_pairs: bool) -> int:
    """Return the smallest `sequence_len` that fits every example. With `has_pairs`, it applies to each branch."""
    column = "longest" if has_pairs else "size"
    return max(int(cached_dataset.store.records[column].max()) for cached_dataset in cached_datasets)


def round_sequence_len(length: int, context_length: int) -> int:
    """Round `length` up to a multiple of _LENGTH_MULTIPLE, and cap it at `context_length`."""
    return min(math.ceil(length / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE, context_length)


def describe_excess_length_error(
    stats: DatasetStats, retained_supervised_count: int, max_length: int, is_context_length: bool
) -> str | None:
    """Return an error message if `max_length` drops over MAX_LOST_FRACTION of the rows or the supervised tokens.

    `is_context_length` indicates that `max_length` is the model's context length and not a configured `sequence_len`.
    """
    if not stats.overlong_supervised_token_count:
        return None
    row_fraction = stats.overlong_row_count / stats.read_count
    token_fraction = stats.overlong_supervised_token_count / (
        stats.overlong_supervised_token_count + retained_supervised_count
    )
    if max(row_fraction, token_fraction) <= MAX_LOST_FRACTION:
        return None
    cause = f"the model's context of {max_length} tokens" if is_context_length else f"sequence_len {max_length}"
    condition = " if the model can be trained beyond its context" if is_context_length else ""
    dropped_description = f"{token_fraction:.0%} of the supervised tokens"
    if stats.overlong_row_count:
        dropped_description += f" and {stats.overlong_row_count:,} of {stats.read_count:,} rows"
    if not stats.retained_count:
        dropped_description += ", so nothing is left to train on"
    return (
        f"{cause} would drop {dropped_description}. "
        f"Set sequence_len: {stats.max_overlong_length} to keep them{condition}, "
        "or set excess_length_strategy to drop or truncate"
    )
