"""Selects the training and validation examples, and repeats training examples according to dataset weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.branch import Indices
from packtrain.config.schema.root import Config
from packtrain.data.dataset import KTOPairing, TokenizedDataset
from packtrain.data.leakage import compute_prompt_keys
from packtrain.errors import UserError

# Each use of the seed has its own random stream.
_VALIDATION_RNG_STREAM = 1
_MIXING_RNG_STREAM = 2
_KTO_PAIRING_RNG_STREAM = 3
LEAKAGE_OPT_OUT_HINT = "To evaluate on training data, set dataset_exact_deduplication: false."


class Splits(NamedTuple):
    train: TokenizedDataset
    evals: dict[str, TokenizedDataset]
    report: list[str]


def select_splits(
    config: Config, train: TokenizedDataset, test_datasets: Mapping[str, TokenizedDataset], by_prompt: bool
) -> Splits:
    """Remove duplicates and the examples of `test_datasets` from `train`, then hold out the validation split.

    With `by_prompt`, examples that share a prompt go to the same split. Data recipe 2 compared only whole examples.
    """
    deduplication = config.dataset_exact_deduplication
    evals = dict(test_datasets)
    report = []
    by_prompt = by_prompt and config.has_eval_data and deduplication is not False
    if by_prompt:
        keys, *test_keys = compute_prompt_keys(train, list(test_datasets.values()), multi_turn=not config.rl)
    else:
        keys, *test_keys = (examples.get_column("digest") for examples in (train, *test_datasets.values()))

    train_mask = np.ones(len(train), dtype=bool)
    if deduplication:
        _, first_indices = np.unique(train.get_column("digest"), return_index=True)
        train_mask[:] = False
        train_mask[first_indices] = True
        report.append(f"{(~train_mask).sum():,} duplicate examples removed")
    for name, excluded_keys in zip(test_datasets, test_keys, strict=True):
        if (by_prompt or deduplication) and (leaked_mask := train_mask & np.isin(keys, excluded_keys)).any():
            train_mask &= ~leaked_mask
            report.append(f"{leaked_mask.sum():,} examples removed from training: their prompt or text is in {name}")
    if not train_mask.any():
        raise UserError(
            f"every training example has its prompt or text in a test set. {LEAKAGE_OPT_OUT_HINT}", "test_datasets"
        )
    train = train.select_examples(train_mask)
    keys = keys[train_mask]

    if config.val_set_size:
        validation_mask = _sample_validation_mask(train, keys if by_prompt else np.arange(len(train)), config)
        train_mask = ~validation_mask if deduplication is False else ~np.isin(keys, keys[validation_mask])
        if not train_mask.any():
            raise UserError(
                f"every training example duplicates a validation example. {LEAKAGE_OPT_OUT_HINT}", "val_set_size"
            )
        if duplicate_count := (~train_mask & ~validation_mask).sum():
            report.append(f"{duplicate_count:,} copies of held-out examples removed from training")
        evals["validation"] = train.select_examples(validation_mask)
        train = train.select_examples(train_mask)

    if not by_prompt:
        cause = "dataset_exact_deduplication is false" if deduplication is False else "the run began with them"
        for name, examples in evals.items():
            if overlap_count := np.isin(examples.get_column("digest"), train.get_column("digest")).sum():
                report.append(
                    f"{overlap_count:,} of the {len(examples):,} examples in {name} are also trained on: {cause}"
                )
    return Splits(train, evals, report)


def _sample_validation_mask(examples: TokenizedDataset, keys: Indices, config: Config) -> NDArray[np.bool_]:
    """Return a mask of whole groups of examples with equal `keys`, taken in seeded order up to `val_set_size`."""
    val_set_size = config.val_set_size
    validation_count = max(round(val_set_size * len(examples)), 1) if val_set_size < 1 else int(val_set_size)
    if validation_count >= len(examples):
        raise UserError(
            f"holding out {validation_count} of {len(examples)} examples leaves none to train on.", "val_set_size"
        )
    _, first_indices, group_indices, group_sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    random_keys = _generate_random_keys(examples, config.seed, _VALIDATION_RNG_STREAM)
    order = np.lexsort((first_indices, random_keys[first_indices]))
    group_mask = np.zeros(len(group_sizes), dtype=bool)
    # A group that would exceed the count is skipped. If all would, the first of the smallest is taken.
    min_size = int(group_sizes.min())
    remaining_count = max(validation_count, min_size)
    for group_index in order:
        if group_sizes[group_index] <= remaining_count:
            group_mask[group_index] = True
            remaining_count -= int(group_sizes[group_index])
            if remaining_count < min_size:
                break
    return group_mask[group_indices]


def mix_datasets(examples: TokenizedDataset, weights: Sequence[float], seed: int) -> TokenizedDataset:
    """Repeat each dataset by its entry in `weights`. The fractional part of a weight selects a seeded sample."""
    if all(weight == 1 for weight in weights):
        return examples
    random_keys = _generate_random_keys(examples, seed, _MIXING_RNG_STREAM)
    dataset_indices = examples.dataset_indices
    repeat_counts = np.zeros(len(examples), dtype=np.int64)
    for dataset_index in np.unique(dataset_indices).tolist():
        example_indices = np.flatnonzero(dataset_indices == dataset_index)
        target_count = max(round(weights[dataset_index] * len(example_indices)), 1)
        full_repeat_count, remainder_count = divmod(target_count, len(example_indices))
        shuffled_indices = example_indices[np.argsort(random_keys[example_indices], kind="stable")]
        repeat_counts[example_indices] = full_repeat_count
        repeat_counts[shuffled_indices[:remainder_count]] += 1
    return examples.select_examples(np.repeat(np.arange(len(examples)), repeat_counts))


def add_kto_pairing(examples: TokenizedDataset, sequence_len: int, seed: int) -> TokenizedDataset:
    """Pair each of `examples` with its successor in a seeded cyclic permutation.

    File order would not do, because adjacent rows often have the same prompt.
    """
    permutation = np.random.default_rng([seed, _KTO_PAIRING_RNG_STREAM]).permutation(len(examples))
    paired_indices = np.empty_like(examples.example_indices)
    paired_indices[permutation] = examples.example_indices[np.roll(permutation, -1)]
    return TokenizedDataset(
        examples.cached_datasets, examples.example_indices, KTOPairing(paired_indices, sequence_len)
    )


def _generate_random_keys(examples: TokenizedDataset, seed: int, rng_stream: int) -> NDArray[np.float64]:
    """Return a random number per example that depends only on the seed, its dataset and its row number.

    The number is therefore unchanged when the tokenizer changes or rows are appended.
    """
    random_keys = np.empty(len(examples))
    row_numbers = examples.get_column("row")
    dataset_indices = examples.dataset_indices
    for dataset_index in np.unique(dataset_indices).tolist():
        dataset_mask = dataset_indices == dataset_index
        dataset_row_numbers = row_numbers[dataset_mask]
        rng = np.random.default_rng([seed, dataset_index, rng_stream])
        random_keys[dataset_mask] = rng.random(dataset_row_numbers.max() + 1)[dataset_row_numbers]
    return random_keys
