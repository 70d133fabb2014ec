"""The reference model's log-probabilities. They are computed once and cached, so no second model is loaded."""

import json
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from packtrain.batching.dataloader import StepLoader
from packtrain.branch import Indices
from packtrain.config.normalize import RunSpec
from packtrain.data.dataset import TokenizedDataset
from packtrain.errors import UserError
from packtrain.objectives.logprobs import LogprobComputer
from packtrain.storage.atomic_io import write_atomic

REFERENCE_FILE = "packtrain_reference.npz"
FORMAT_VERSION = 1
# The interval at which a partly filled table is written to the cache.
_SAVE_INTERVAL_SECONDS = 60
_SEQUENCE_COUNT = 2

# [examples, 2] summed log-probabilities, with NaN for the examples that have not been scored.
LogprobTable = NDArray[np.float64]
LoaderFactory = Callable[[TokenizedDataset], StepLoader]

log = logging.getLogger(__name__)


class ReferenceProvider(Protocol):
    """Supplies the log-probabilities of the model that an objective compares the policy with."""

    def register_dataset(self, dataset: TokenizedDataset, required_indices: Indices) -> None:
        """Declare that `get_logprobs` will be called for `dataset` at the distinct `required_indices`."""

    def setup(self, logprob_computer: LogprobComputer, build_loader: LoaderFactory) -> None:
        """Prepare the registered datasets. Every rank calls this before the first update."""

    def get_logprobs(self, dataset: TokenizedDataset, example_indices: Indices) -> Tensor:
        """Return the summed log-probabilities as a float64 CPU tensor of [examples, sequences]."""

    def save_state(self, checkpoint_directory: Path) -> None:
        """Write what a run that resumes from `checkpoint_directory` needs."""


class ReferenceLogprobCache:
    """The `ReferenceProvider` that scores every example once with the initial weights and keeps a table per dataset.

    The tables are cached in `dataset_prepared_path` for other runs of the same model. Every checkpoint also has a
    copy, because they cannot be recomputed from the checkpoint's weights.
    """

    def __init__(
        self, spec: RunSpec, model: PreTrainedModel | PeftModel, weights_digest: str, checkpoint_path: str | None
    ) -> None:
        """`weights_digest` identifies the initial weights. `checkpoint_path` is set if the run is resumed."""
        self.checkpoint_path = checkpoint_path
        self.model_key = _compute_model_key(spec, model, weights_digest)
        self.cache_directory = Path(spec.config.dataset_prepared_path).expanduser()
        self._tables: dict[str, LogprobTable] = {}
        self._data_keys: dict[TokenizedDataset, str] = {}
        self._pending_datasets: list[tuple[TokenizedDataset, Indices]] = []

    def register_dataset(self, dataset: TokenizedDataset, required_indices: Indices) -> None:
        """Load the stored table of `dataset`. Raise UserError if a resumed run lacks any of `required_indices`."""
        data_key = _compute_data_key(dataset)
        if data_key not in self._tables:
            self._tables[data_key] = self._load_table(data_key, len(dataset))
        missing_count = np.isnan(self._tables[data_key][required_indices]).any(axis=1).sum()
        if self.checkpoint_path and missing_count:
            raise UserError(
                f"cannot extend the run: {missing_count:,} examples have no stored reference log-probabilities. "
                "Start a new run in another output_dir.",
                self.checkpoint_path,
            )
        self._data_keys[dataset] = data_key
        self._pending_datasets.append((dataset, required_indices))

    def setup(self, logprob_computer: LogprobComputer, build_loader: LoaderFactory) -> None:
        """Score the registered examples that no stored table covers."""
        while self._pending_datasets:
            dataset, required_indices = self._pending_datasets.pop(0)
            self._fill_table(dataset, required_indices, logprob_computer, build_loader)

    def get_logprobs(self, dataset: TokenizedDataset, example_indices: Indices) -> Tensor:
        return torch.from_numpy(self._tables[self._data_keys[dataset]][example_indices])

    def save_state(self, checkpoint_directory: Path) -> None:
        _write_tables(checkpoint_directory / REFERENCE_FILE, self._tables)

    def _load_table(self, data_key: str, example_count: int) -> LogprobTable:
        """Merge the checkpoint's table with the cached one. The checkpoint's values take precedence."""
        paths = [self._get_cache_path(data_key)]
        if self.checkpoint_path:
            paths.insert(0, Path(self.checkpoint_path, REFERENCE_FILE))
        table = np.full((example_count, _SEQUENCE_COUNT), np.nan)
        for path in paths:
            np.copyto(table, _read_tables(path).get(data_key, table), where=np.isnan(table))
        return table

    def _fill_table(
        self,
        dataset: TokenizedDataset,
        required_indices: Indices,
        logprob_computer: LogprobComputer,
        build_loader: LoaderFactory,
    ) -> None:
        dist_context = logprob_computer.dist_context
        data_key = self._data_keys[dataset]
        table = self._tables[data_key]
        # Machines may have different caches, so all ranks start from the table of rank 0.
        table[:] = dist_context.run_on_rank_zero(lambda: table)
        missing_indices = required_indices[np.isnan(table[required_indices, 0])]
        if not len(missing_indices):
            return
        log.info("Computing reference log-probabilities for %s examples.", f"{len(missing_indices):,}")
        last_save_time = time.monotonic()
        try:
            for batch in build_loader(dataset.select_examples(missing_indices)).iter_batches():
                scores = logprob_computer.score_batch(batch, _SEQUENCE_COUNT)
                table[missing_indices[batch.example_indices]] = scores.logprobs.numpy()
                if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                    last_save_time = time.monotonic()
                    missing_fraction = np.isnan(table[missing_indices, 0]).mean()
                    log.info("Reference log-probabilities: %.0f%% done.", 100 * (1 - missing_fraction))
                    if dist_context.is_rank_zero:
                        self._write_cache(data_key)
        finally:
            if dist_context.is_rank_zero:
                self._write_cache(data_key)

    def _get_cache_path(self, data_key: str) -> Path:
        digest = xxhash.xxh3_128_hexdigest((self.model_key + data_key).encode())
        return self.cache_directory / f"reference-{digest}.npz"

    def _write_cache(self, data_key: str) -> None:
        temporary_path = self.cache_directory / f"reference-{uuid4().hex}.partial"
        # The run does not depend on the cache, which may be read-only.
        with suppress(OSError), write_atomic(self._get_cache_path(data_key), temporary_path):
            _write_tables(temporary_path, {data_key: self._tables[data_key]})


def _compute_model_key(spec: RunSpec, model: PreTrainedModel | PeftModel, weights_digest: str) -> str:
    """Return a string that covers every property of the initial model that affects its log-probabilities."""
    config = spec.config
    adapter_config = {}
    if config.lora_model_dir:
        assert isinstance(model, PeftModel)
        adapter_config = {key: value for key, value in model.active_peft_config.to_dict().items() if "name" not in key}
    model_configs = [model.config.to_diff_dict(), adapter_config]
    return json.dumps(
        [weights_digest, spec.precision, config.tf32, model_configs], sort_keys=True, default=_to_json_value
    )


def _to_json_value(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _compute_data_key(dataset: TokenizedDataset) -> str:
    """Return a digest of the examples in `dataset` and, for KTO, of their mismatched completions."""
    digest = xxhash.xxh3_128(dataset.get_column("digest").tobytes())
    if kto_pairing := dataset.kto_pairing:
        paired_dataset = TokenizedDataset(dataset.cached_datasets, kto_pairing.example_indices)
        digest.update(paired_dataset.get_column("digest").tobytes() + b"%d" % kto_pairing.sequence_len)
    return digest.hexdigest()


def _write_tables(path: Path, tables: Mapping[str, LogprobTable]) -> None:
    arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, **tables}
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _read_tables(path: Path) -> dict[str, LogprobTable]:
    """Return the tables in `path` by data key, or none if the file is missing, corrupt or of another version."""
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(path) as arrays:
        if arrays["format_version"] == FORMAT_VERSION:
            return dict(arrays)
    return {}
