"""Defines the result of data preparation, which `packtrain.preprocess` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import xxhash

from packtrain.config.schema.root import Config
from packtrain.data import preview
from packtrain.data.dataset import CachedDataset, TokenizedDataset
from packtrain.data.export import iter_branch_rows
from packtrain.data.sources.in_memory import InMemoryData
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError
from packtrain.utils.logging import configure_logging, escape_control_characters

if TYPE_CHECKING:
    from datasets import Dataset

# These keys are stored in a run's identity.
TRAINING_KEY = "training data"
EVALUATION_KEY = "evaluation data"
RECIPE_KEY = "data recipe"
# The recipe of a run whose identity has no RECIPE_KEY. It did not fit `sequence_len` or split by prompt.
UNRECORDED_RECIPE_VERSION = 2


@dataclass(frozen=True, repr=False)
class PreparedData:
    """The tokenized training and evaluation examples of a config."""

    train: TokenizedDataset
    evals: dict[str, TokenizedDataset]
    cached_datasets: list[CachedDataset]
    tokenizer: ModelTokenizer
    report: list[str]
    """The messages that report how many rows were read, kept and dropped."""
    sequence_len: int
    """The configured value, or the value that was fitted to the data."""
    recipe_version: int
    config: Config
    """The config that the examples were prepared from, without a fitted `sequence_len`."""
    in_memory_data: InMemoryData

    @property
    def max_branch_length(self) -> int:
        max_length = max(
            int(examples.get_column("longest").max(initial=0)) for examples in (self.train, *self.evals.values())
        )
        if kto_pairing := self.train.kto_pairing:
            # A mismatched example joins parts of two examples, so it can be longer than either.
            return min(2 * max_length, kto_pairing.sequence_len)
        return max_length

    @property
    def max_token_id(self) -> int:
        return max(self._collect_metadata("highest_token"))

    @property
    def stop_token_ids(self) -> list[int]:
        return sorted({token_id for token_ids in self._collect_metadata("stop_tokens") for token_id in token_ids})

    @property
    def chat_template(self) -> str | None:
        return next(iter(self._collect_metadata("chat_template")), None)

    def describe_datasets(self) -> list[dict[str, Any]]:
        """Return the name, format and row counts of each training dataset and then of each test dataset."""
        return [
            {
                "name": cached_dataset.name,
                "chat": "chat_template" in cached_dataset.store.metadata,
                "format": cached_dataset.stats.format_name,
                "read": cached_dataset.stats.read_count,
                "kept": cached_dataset.stats.retained_count,
            }
            for cached_dataset in self.cached_datasets
        ]

    def compute_digests(self) -> tuple[str, str]:
        """Return the digests of the training examples and of the evaluation examples. Both depend on the order."""
        train_digests, *eval_digests = (
            examples.get_column("digest").tobytes() for examples in (self.train, *self.evals.values())
        )
        return xxhash.xxh3_64_hexdigest(train_digests), xxhash.xxh3_64_hexdigest(b"".join(eval_digests))

    def get_identity(self) -> dict[str, Any]:
        """Return the entries of a run's identity that identify its data."""
        identity: dict[str, Any] = dict(zip((TRAINING_KEY, EVALUATION_KEY), self.compute_digests(), strict=True))
        if self.recipe_version != UNRECORDED_RECIPE_VERSION:
            identity[RECIPE_KEY] = self.recipe_version
        return identity

    def find_differences(self, run_identity: Mapping[str, Any]) -> list[str]:
        """Return the keys of `get_identity` that have other values in `run_identity`."""
        return [key for key, value in self.get_identity().items() if run_identity.get(key) != value]

    def resolve_config(self, config: Config) -> Config:
        """Return `config` with the `sequence_len` of these examples."""
        return config.model_copy(update={"sequence_len": self.sequence_len})

    def to_dataset(self, split: str = "train") -> "Dataset":
        """Return `split`, which is "train" or a key of `evals`, as a `datasets.Dataset` with one row per branch."""
        from datasets import Dataset

        splits = {"train": self.train, **self.evals}
        if split not in splits:
            raise UserError(f'there is no split "{split}". The splits are: {", ".join(splits)}.')
        return Dataset.from_list(list(iter_branch_rows(splits[split])))

    def __repr__(self) -> str:
        return escape_control_characters("\n".join([*self.report, preview.format_totals(self.train, self.evals)]))

    @configure_logging()
    def _repr_html_(self) -> str:
        return preview.render_html(repr(self), self.train, self.tokenizer.hf_tokenizer)

    def _collect_metadata(self, key: str) -> list[Any]:
        return [
            cached_dataset.store.metadata[key]
            for cached_dataset in self.cached_datasets
            if key in cached_dataset.store.metadata
        ]
