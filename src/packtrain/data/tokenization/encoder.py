"""Converts parsed examples to token ids and loss masks."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from packtrain.data.formats.annotations import (
    ParsedExample,
    PreferenceExample,
    Span,
    SpanAnnotatedText,
    TextSegments,
    TokenizedSequence,
)
from packtrain.data.readers.rows import BadRowError
from packtrain.data.tokenization.control_tokens import ESCAPE_CHARACTER, EscapedTextEncoder
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.data.tokenization.word_cache import WordCache, can_cache_words
from packtrain.errors import UserError

if TYPE_CHECKING:
    from tokenizers import Encoding


class ExampleEncoder:
    """Tokenizes examples in three steps, so that the texts of many examples form one batch.

    `extract_texts` lists an example's texts, the task from `create_encoding_task` encodes a batch of them, and
    `build_sequences` consumes the results in the same order.
    """

    def __init__(self, tokenizer: ModelTokenizer, is_legacy: bool = False) -> None:
        self.tokenizer = tokenizer
        self.is_legacy = is_legacy

    def extract_texts(self, parsed: ParsedExample | PreferenceExample) -> list[str]:
        """Return the texts to encode for `parsed`. Raise BadRowError if one is not valid Unicode."""
        if isinstance(parsed, PreferenceExample):
            return [text for completion in parsed.completions for text in self.extract_texts(completion)]
        if isinstance(parsed, TokenizedSequence):
            return []
        if isinstance(parsed, TextSegments):
            texts = [text for text, _ in parsed.segments if text is not None]
        else:
            texts = [branch.text for branch in parsed]
        for text in texts:
            if not text.isascii():
                try:
                    text.encode()
                except UnicodeEncodeError as error:
                    raise BadRowError(f"the text has half of a surrogate pair, {text[error.start]!a}.") from None
        if isinstance(parsed, TextSegments) and parsed.strip_prefix_space and self._newline_prefix_length:
            texts[1:] = [f"\n{text}" for text in texts[1:]]
        return texts

    @cached_property
    def _newline_prefix_length(self) -> int:
        """The token count of a leading newline if the tokenizer adds a prefix space to every text, and otherwise 0.

        To encode a text without that space, a newline is prepended and its tokens are then removed.
        """
        tokens = self.tokenizer.hf_tokenizer.backend_tokenizer.encode("\n", add_special_tokens=False).tokens
        return len(tokens) if tokens == ["▁", "<0x0A>"] else 0

    def create_encoding_task(self, texts: Sequence[str], return_offsets: bool) -> Callable[[], list[Any]]:
        """Return a function that encodes `texts`. It can run in another thread, as the tokenizer releases the GIL.

        For each text it returns an array of ids if the word cache applies, and otherwise an `Encoding`, which has
        character offsets only if `return_offsets`.
        """
        if not texts:
            return list
        if self._word_cache:
            return partial(self._word_cache.encode_texts, texts)
        backend = self.tokenizer.hf_tokenizer.backend_tokenizer
        return partial(
            backend.encode_batch if return_offsets else backend.encode_batch_fast, texts, add_special_tokens=False
        )

    @cached_property
    def _word_cache(self) -> WordCache | None:
        backend = self.tokenizer.hf_tokenizer.backend_tokenizer
        return WordCache(backend) if can_cache_words(backend) else None

    def encode_text(self, text: str) -> list[int]:
        """Return the token ids of one rendered `text`, in which control tokens may be escaped."""
        if ESCAPE_CHARACTER in text:
            return self._escaped_text_encoder.encode_text(text)[0].tolist()
        return self.tokenizer.hf_tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    @cached_property
    def _escaped_text_encoder(self) -> EscapedTextEncoder:
        return EscapedTextEncoder(self.tokenizer.hf_tokenizer.backend_tokenizer)

    @cached_property
    def eos_token_id(self) -> int:
        if (eos_token_id := self.tokenizer.hf_tokenizer.eos_token_id) is None:
            raise UserError("the tokenizer has no EOS token, so the model could not learn to stop.", "base_model")
        return eos_token_id

    @cached_property
    def bos_token_id(self) -> int | None:
        """The id of BOS if the tokenizer puts one before a text, and otherwise None."""
        tokenizer = self.tokenizer.hf_tokenizer
        adds_bos = tokenizer.bos_token_id in tokenizer.backend_tokenizer.encode("a").ids[:1]
        return tokenizer.bos_token_id if adds_bos else None

    def build_sequences(
        self, parsed: ParsedExample | PreferenceExample, encodings: Iterator[Any]
    ) -> list[TokenizedSequence]:
        """Return the branches of `parsed`, and consume one of `encodings` for each of its texts."""
        if isinstance(parsed, PreferenceExample):
            return [
                branch for completion in parsed.completions for branch in self.build_sequences(completion, encodings)
            ]
        if isinstance(parsed, TokenizedSequence):
            return [parsed]
        if isinstance(parsed, TextSegments):
            return [self._join_segments(parsed, encodings)]
        return [self._build_annotated_sequence(branch, next(encodings)) for branch in parsed]

    def _join_segments(self, parsed: TextSegments, encodings: Iterator[Any]) -> TokenizedSequence:
        ids = array("i")
        loss_mask = bytearray()
        for index, (text, is_trained) in enumerate(parsed.segments):
            prefix_length = self._newline_prefix_length if parsed.strip_prefix_space and index > 0 else 0
            if text is None:
                segment_ids = [self.eos_token_id]
            else:
                encoding = next(encodings)
                if ESCAPE_CHARACTER in text:
                    segment_ids = self.encode_text(f"\n{text}" if prefix_length else text)
                else:
                    segment_ids = encoding if self._word_cache else encoding.ids
            ids.extend(segment_ids[prefix_length:] if prefix_length else segment_ids)
            loss_mask += (b"\1" if is_trained else b"\0") * (len(ids) - len(loss_mask))
        if parsed.add_special_tokens:
            if self.bos_token_id is not None and self.bos_token_id not in ids[:1]:
                ids.insert(0, self.bos_token_id)
                loss_mask.insert(0, 0)
            if self.eos_token_id not in ids[-1:] and not (text and text[-1].isspace() and self._has_trailing_eos(text)):
                ids.append(self.eos_token_id)
                loss_mask.append(1)
        if parsed.train_on_inputs:
            return TokenizedSequence(ids, bytearray(b"\1") * len(ids), loss_mask)
        return TokenizedSequence(ids, loss_mask)

    def _has_trailing_eos(self, text: str) -> bool:
        """Return whether `text` ends with EOS and whitespace, as a rendered chat does."""
        return text.rstrip().endswith(self.tokenizer.hf_tokenizer.eos_token) and not self.is_legacy

    def _build_annotated_sequence(self, branch: SpanAnnotatedText, encoded: "array | Encoding") -> TokenizedSequence:
        """Return `branch` as tokens. `encoded` is the result of the encoding task for its text."""
        # One lookup serves both masks.
        spans = [*branch.spans, *branch.reply_spans] if branch.reply_spans else branch.spans
        if ESCAPE_CHARACTER in branch.text:
            ids, encoding = self._escaped_text_encoder.encode_text(branch.text)
        elif isinstance(encoded, array):
            assert self._word_cache
            if not branch.masked_spans:
                token_spans = self._word_cache.find_token_spans(branch.text, encoded, spans)
                if token_spans is not None:
                    return _build_masked_sequence(branch, encoded, token_spans, ())
            # The word cache cannot locate these spans, so the text is encoded again with offsets.
            encoding = self._word_cache.backend.encode(branch.text, add_special_tokens=False)
            ids = array("i", encoding.ids)
        else:
            encoding = encoded
            ids = array("i", encoding.ids)
        token_spans = _find_token_spans(encoding, branch.spans)
        if branch.reply_spans:
            token_spans += _find_token_spans(encoding, branch.reply_spans)
        masked_spans = _find_token_spans(encoding, branch.masked_spans) if branch.masked_spans else ()
        return _build_masked_sequence(branch, ids, token_spans, masked_spans)


def _build_masked_sequence(
    branch: SpanAnnotatedText, ids: array, token_spans: list[Span], masked_spans: Sequence[Span]
) -> TokenizedSequence:
    """Return `ids` with their masks. `token_spans` are those of `branch.spans`, then those of `branch.reply_spans`."""
    if branch.reply_spans is None:
        return TokenizedSequence(ids, _build_mask(len(ids), token_spans, masked_spans))
    loss_mask = _build_mask(len(ids), token_spans[: len(branch.spans)], masked_spans)
    reply_mask = _build_mask(len(ids), token_spans[len(branch.spans) :], masked_spans)
    return TokenizedSequence(ids, loss_mask, reply_mask)


def _build_mask(length: int, spans: Sequence[Span], masked_spans: Sequence[Span]) -> bytearray:
    """Return a byte per token, which is 1 within `spans` and outside `masked_spans`."""
    mask = bytearray(length)
    for start, end in spans:
        mask[start:end] = b"\1" * (end - start)
    for start, end in masked_spans:
        mask[start:end] = bytes(end - start)
    return mask


def _find_token_spans(encoding: "Encoding", spans: Sequence[Span]) -> list[Span]:
    """Return the range of tokens that overlaps each of the character `spans`, which are in ascending order."""
    token_indices = range(len(encoding))
    # It returns None only for special tokens that a post-processor adds, and `encoding` has none.
    token_to_chars: Callable[[int], Any] = encoding.token_to_chars
    token_spans = []
    token_end = 0
    for start, end in spans:
        token_start = bisect_right(
            token_indices, start, max(token_end - 1, 0), key=lambda index: token_to_chars(index)[1]
        )
        token_end = bisect_left(token_indices, end, token_start, key=lambda index: token_to_chars(index)[0])
        token_spans.append((token_start, token_end))
    return token_spans
