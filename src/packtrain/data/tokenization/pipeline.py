"""Parses and tokenizes one dataset's rows, writes them to a store, and counts the rows that are dropped."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import is_normalized

from packtrain.config.schema.data import DatasetConfig
from packtrain.config.schema.root import Config
from packtrain.data.cache.store import StoreWriter, compute_example_size
from packtrain.data.chat.errors import UNRENDERABLE_ROWS_KEY, UnrenderableRowError, UnsupportedTemplateError
from packtrain.data.formats.annotations import (
    OverlongChat,
    ParsedExample,
    PreferenceExample,
    TextSegments,
    TokenizedSequence,
)
from packtrain.data.formats.base import (
    EMPTY_ANSWER_REASON,
    IDENTICAL_ANSWERS_REASON,
    NOTHING_TO_TRAIN_REASON,
    RowFormat,
)
from packtrain.data.formats.row_fields import FieldValidator
from packtrain.data.partitions import DataPartition
from packtrain.data.readers.rows import BadRowError, UntrainableRowError, normalize_key
from packtrain.data.tokenization.encoder import ExampleEncoder
from packtrain.data.tokenization.statistics import MALFORMED_REASON, DatasetStats
from packtrain.data.tokenization.truncation import filter_trainable_branches, split_sequence, truncate_branches
from packtrain.errors import UserError

# A batch ends at either limit, which keeps it in the processor's cache and still gives every core work.
_MAX_BATCH_ROWS = 2048
_MAX_BATCH_CHARS = 1 << 18
_MAX_TRACKED_FIELDS = 1000

# The branches, the number of tokens in their trie, and the KTO label.
_TokenizedExample = tuple[list[TokenizedSequence], int, bool | None]
_PROMPT_ROLES = {"user", "human", "system"}


def supervises_prompts(config: Config, dataset: DatasetConfig) -> bool:
    """Return whether the loss mask of `dataset` covers prompts, and so does not show where its replies start."""
    return config.train_on_inputs or not _PROMPT_ROLES.isdisjoint(map(str.lower, dataset.roles_to_train))


class StreamLimit(NamedTuple):
    """How much of a streamed dataset a run needs. Reading stops when both counts are reached."""

    token_count: int
    example_count: int


class _TokenCounts(NamedTuple):
    """The number of tokens in an example's trie, and the number that are supervised."""

    total: int
    supervised: int


# A row's example or error, the index of its partition, and its line number.
_ParsedRow = tuple[ParsedExample | PreferenceExample | BadRowError | UntrainableRowError, int, int]


@dataclass
class _Batch:
    parsed_rows: list[_ParsedRow] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    char_count: int = 0


class TokenizationPipeline:
    """Builds the store of one dataset from its `partitions`.

    While `sequence_len` is being fitted, `config.sequence_len` is the model's context length, and `chunk_length` is the
    length at which raw text is split. Only then may `excess_length_strategy` be None, which truncates supervised data
    and drops preference data.
    """

    def __init__(
        self,
        config: Config,
        dataset: DatasetConfig,
        partitions: Sequence[DataPartition],
        row_format: RowFormat,
        encoder: ExampleEncoder,
        stream_limit: StreamLimit | None,
        chunk_length: int | None = None,
    ) -> None:
        self.chunk_length = chunk_length or config.sequence_len
        limit_name = "the model's context of" if chunk_length else "sequence_len"
        self.limit_description = f"{limit_name} {config.sequence_len}"
        self.config = config
        self.partitions = partitions
        self.row_format = row_format
        self.encoder = encoder
        self.stream_limit = stream_limit
        self.field_validator = FieldValidator(config, dataset, row_format.fields, row_format.optional_fields)
        self.has_reply_mask = supervises_prompts(config, dataset)
        self.stats = DatasetStats(format_name=row_format.name)
        self.stored_token_count = 0
        self.stored_example_count = 0
        self.first_non_nfc_location = ""
        self.has_unrenderable_rows = False
        self.seen_fields: set[str] = set()

    def build_store(self, directory: Path) -> None:
        """Write the examples, the statistics and the format's metadata to `directory`."""
        writer = StoreWriter(directory, self.has_reply_mask)
        for batch, encodings in self._iter_encoded_batches():
            self._write_batch(batch, iter(encodings), writer)
            if self._is_stream_limit_reached():
                break
        self._check_seen_fields()
        if self.first_non_nfc_location:
            notice = "some text has decomposed characters (not Unicode NFC), which are tokenized as written"
            self.stats.notices.append(f"{notice} (first at {self.first_non_nfc_location})")
        self.stats.notices += self.row_format.get_notices()
        metadata = {"account": self.stats.to_dict(), **self.row_format.get_metadata()}
        if self.has_unrenderable_rows:
            metadata[UNRENDERABLE_ROWS_KEY] = True
        writer.finalize_store(metadata)

    def _check_seen_fields(self) -> None:
        """Raise UserError if no row had a field that the config names, and add a notice for the unused fields."""
        seen_names = set(map(normalize_key, self.seen_fields))
        for name in self.row_format.expected_fields:
            if seen_names and normalize_key(name) not in seen_names:
                raise UserError(
                    f'no row has the field "{name}". They have: {", ".join(sorted(seen_names))[:200]}.',
                    self.partitions[0].name,
                )
        used_names = set(map(normalize_key, (*self.row_format.fields, *self.row_format.optional_fields)))
        if unused_names := sorted(seen_names - used_names):
            self.stats.notices.append(f"fields not used: {', '.join(unused_names)[:200]}")

    def _iter_encoded_batches(self) -> Iterator[tuple[_Batch, list[Any]]]:
        """Yield each batch with the encodings of its texts.

        While a worker thread encodes one batch, this thread stores the previous batch and parses the next one.
        """
        with ThreadPoolExecutor(1) as executor:
            pending: deque[tuple[_Batch, Future[list[Any]]]] = deque()
            for batch in self._iter_batches():
                first_completions = (
                    parsed.completions[0] if isinstance(parsed, PreferenceExample) else parsed
                    for parsed, _, _ in batch.parsed_rows
                )
                needs_offsets = any(isinstance(parsed, list) for parsed in first_completions)
                pending.append((batch, executor.submit(self.encoder.create_encoding_task(batch.texts, needs_offsets))))
                if len(pending) > 1:
                    yield _pop_encoded_batch(pending)
            yield _pop_encoded_batch(pending)

    def _iter_batches(self) -> Iterator[_Batch]:
        """Yield the parsed rows in batches. There is always at least one, which may be empty."""
        batch = _Batch()
        for partition_index, partition in enumerate(self.partitions):
            for line, value in partition.iter_rows():
                try:
                    if isinstance(value, Exception):
                        raise value
                    row = self.field_validator.remove_ignored_fields(value)
                    parsed = self.row_format.parse_row(row)
                    texts = self.encoder.extract_texts(parsed)
                    self.field_validator.check_row(row, texts)
                except (BadRowError, UntrainableRowError) as error:
                    # Store a copy, as the error's traceback would keep the batch alive.
                    batch.parsed_rows.append((type(error)(str(error)), partition_index, line))
                else:
                    batch.parsed_rows.append((parsed, partition_index, line))
                    batch.texts += texts
                    if isinstance(value, dict) and len(self.seen_fields) < _MAX_TRACKED_FIELDS:
                        self.seen_fields.update(value)
                    if not self.first_non_nfc_location and not all(
                        text.isascii() or is_normalized("NFC", text) for text in texts
                    ):
                        self.first_non_nfc_location = f"line {line}"
                    batch.char_count += (
                        len(parsed.ids) if isinstance(parsed, TokenizedSequence) else sum(map(len, texts))
                    )
                if len(batch.parsed_rows) >= _MAX_BATCH_ROWS or batch.char_count >= _MAX_BATCH_CHARS:
                    yield batch
                    batch = _Batch()
        yield batch

    def _write_batch(self, batch: _Batch, encodings: Iterator[Any], writer: StoreWriter) -> None:
        for parsed, partition_index, line in batch.parsed_rows:
            self.stats.read_count += 1
            if isinstance(parsed, Exception):
                self._drop_row(parsed, partition_index, line)
                continue
            try:
                for branches, size, is_desirable in self._build_examples(parsed, encodings, partition_index, line):
                    writer.add_example(branches, size, self.stats.read_count, partition_index, line, is_desirable)
                    self.stored_token_count += size
                    self.stored_example_count += 1
                    if self._is_stream_limit_reached():
                        break
                self.stats.retained_count += 1
            except UntrainableRowError as error:
                self._drop_row(error, partition_index, line)
            if self._is_stream_limit_reached():
                break
        writer.flush_buffers()

    def _drop_row(self, error: BadRowError | UntrainableRowError, partition_index: int, line: int) -> None:
        """Count a dropped row. Raise UserError if it is one more malformed row than `max_bad_rows` allows."""
        if isinstance(error, UntrainableRowError):
            self.stats.record_drop(str(error), partition_index, line)
            return
        self.stats.record_drop(MALFORMED_REASON, partition_index, line, str(error))
        if isinstance(error, UnrenderableRowError):
            self.has_unrenderable_rows = True
        if self.stats.bad_row_count > (max_bad_rows := self.config.max_bad_rows):
            hint = f" That is one more bad row than max_bad_rows ({max_bad_rows})." if max_bad_rows else ""
            error_class = UnsupportedTemplateError if self.has_unrenderable_rows else UserError
            raise error_class(f"{error}{hint}", f"{self.partitions[partition_index].name}:{line}")

    def _is_stream_limit_reached(self) -> bool:
        limit = self.stream_limit
        return (
            limit is not None
            and self.stored_token_count >= limit.token_count
            and self.stored_example_count >= limit.example_count
        )

    def _build_examples(
        self, parsed: ParsedExample | PreferenceExample, encodings: Iterator[Any], partition_index: int, line: int
    ) -> list[_TokenizedExample]:
        """Return the examples of one row, within the length limits. Raise UntrainableRowError if there are none."""
        branches = filter_trainable_branches(self.encoder.build_sequences(parsed, encodings))
        max_length = self.config.sequence_len
        if isinstance(parsed, PreferenceExample):
            return self._build_preference_examples(parsed, branches, partition_index, line)
        if isinstance(parsed, OverlongChat):
            token_counts = _TokenCounts(parsed.length, parsed.supervised_token_count)
            branches = self._apply_excess_length_strategy(
                parsed.length, token_counts, truncate_branches(branches, max_length), partition_index, line
            )
            return [(branches, compute_example_size(branches), None)]
        if not branches:
            raise UntrainableRowError(NOTHING_TO_TRAIN_REASON)
        size = compute_example_size(branches)
        if size < self.config.min_sample_len:
            raise UntrainableRowError(f"shorter than min_sample_len {self.config.min_sample_len}")
        if size > self.chunk_length and isinstance(parsed, TextSegments) and parsed.is_raw_text:
            self.stats.split_count += 1
            return [([chunk], len(chunk.ids), None) for chunk in split_sequence(branches[0], self.chunk_length)]
        if size <= max_length:
            return [(branches, size, None)]
        branches = self._apply_excess_length_strategy(
            size, _count_tokens(branches), truncate_branches(branches, max_length), partition_index, line
        )
        return [(branches, compute_example_size(branches), None)]

    def _build_preference_examples(
        self, parsed: PreferenceExample, completions: list[TokenizedSequence], partition_index: int, line: int
    ) -> list[_TokenizedExample]:
        """Return the examples of one preference row. `sequence_len` limits each of its `completions` separately.

        For KTO, a pair becomes a desirable example and an undesirable one.
        """
        if len(completions) < len(parsed.completions):
            raise UntrainableRowError(EMPTY_ANSWER_REASON)
        length = max(len(completion.ids) for completion in completions)
        max_length = self.config.sequence_len
        if length > max_length:
            truncated = [branch for completion in completions for branch in truncate_branches([completion], max_length)]
            # Truncation must leave a trained token in each completion, and must not make them identical.
            can_truncate = (
                self.config.excess_length_strategy
                and len(truncated) == len(completions)
                and truncated[1:] != truncated[:1]
            )
            completions = self._apply_excess_length_strategy(
                length, _count_tokens(completions), truncated if can_truncate else [], partition_index, line
            )
        if completions[1:] == completions[:1]:
            raise UntrainableRowError(IDENTICAL_ANSWERS_REASON)
        if self.config.has_pairs:
            return [(completions, compute_example_size(completions), None)]
        if len(completions) > 1:
            self.stats.split_count += 1
        return [
            ([completion], len(completion.ids), label)
            for completion, label in zip(completions, (parsed.is_desirable, False), strict=False)
        ]

    def _apply_excess_length_strategy(
        self,
        length: int,
        token_counts: _TokenCounts,
        truncated: list[TokenizedSequence],
        partition_index: int,
        line: int,
    ) -> list[TokenizedSequence]:
        """Return the branches to keep of an example whose `length` exceeds the limit, and count the lost tokens.

        `token_counts` are those of the complete example, and `truncated` is what truncation leaves of it. Raise
        UntrainableRowError if nothing is kept, and UserError if the strategy is "raise".
        """
        strategy = self.config.excess_length_strategy
        if strategy == "raise":
            hint = "Raise sequence_len, or set excess_length_strategy to drop or truncate."
            raise UserError(
                f"the example has {length} tokens, more than {self.limit_description}. {hint}",
                f"{self.partitions[partition_index].name}:{line}",
            )
        retained = [] if strategy == "drop" else truncated
        retained_counts = _count_tokens(retained)
        self.stats.dropped_token_count += token_counts.total - retained_counts.total
        self.stats.record_overlong_row(length, token_counts.supervised - retained_counts.supervised, bool(retained))
        if retained:
            self.stats.truncated_count += 1
            return retained
        if strategy == "truncate":
            raise UntrainableRowError(f"{NOTHING_TO_TRAIN_REASON} after truncation")
        raise UntrainableRowError(f"longer than {self.limit_description}")


def _pop_encoded_batch(pending: deque[tuple[_Batch, Future[list[Any]]]]) -> tuple[_Batch, list[Any]]:
    """Remove the oldest batch from `pending`, and wait for its encodings."""
    batch, future = pending.popleft()
    return batch, future.result()


def _count_tokens(branches: list[TokenizedSequence]) -> _TokenCounts:
    return _TokenCounts(compute_example_size(branches), sum(branch.loss_mask.count(1) for branch in branches))
