"""Tokenizes each distinct word once, for byte-level tokenizers in which a word's tokens never depend on its neighbors.

Looking a word up is several times faster than encoding it, and most words of a dataset have been seen before.
"""

import json
from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, filterfalse, pairwise, product
from typing import TYPE_CHECKING
from unicodedata import is_normalized

import numpy as np
from numpy.typing import NDArray

from packtrain.data.formats.annotations import Span

if TYPE_CHECKING:
    import pyarrow
    from tokenizers import Tokenizer

# A word starts at a space that follows one of these bytes. No white space ends with one of them in UTF-8.
_IS_WORD_END_BYTE = np.zeros(256, dtype=bool)
_IS_WORD_END_BYTE[[*range(0x21, 0x7F), *range(0x8B, 0x9F), *range(0xA1, 0xA8), *range(0xB0, 0xC0)]] = True
_PROBE_CHARACTERS = "aZs1.' \n\t\xa0\xe4\u4e30"
# The cache is cleared when its estimated size exceeds this.
_MAX_CACHE_BYTES = 64 << 20
_ENTRY_OVERHEAD_BYTES = 200
# The probe takes 0.1 s, so its result is kept for each serialized pre-tokenizer.
_probe_results: dict[bytes, bool] = {}


def can_cache_words(backend: "Tokenizer") -> bool:
    """Return whether `backend` tokenizes each word independently of its neighbors.

    Its components must be of types that do, and its pre-tokenizer must pass a probe with every class of character.
    """
    if type(backend.model).__name__ != "BPE" or backend.model.dropout or not backend.pre_tokenizer:
        return False
    serialized_pre_tokenizer = backend.pre_tokenizer.__getstate__()
    state = json.loads(serialized_pre_tokenizer)
    steps = state.get("pretokenizers", [state])
    step_types = {step["type"] for step in steps}
    if (
        "ByteLevel" not in step_types
        or step_types - {"ByteLevel", "Split", "Digits"}
        or any(step.get("add_prefix_space") for step in steps)
    ):
        return False
    if backend.normalizer and type(backend.normalizer).__name__ != "NFC":
        return False
    for token in backend.get_added_tokens_decoder().values():
        if token.lstrip or token.rstrip or token.single_word or " " in token.content.lstrip(" "):
            return False
    if serialized_pre_tokenizer not in _probe_results:
        _probe_results[serialized_pre_tokenizer] = _probe_pre_tokenizer(backend)
    return _probe_results[serialized_pre_tokenizer]


def _probe_pre_tokenizer(backend: "Tokenizer") -> bool:
    """Return whether the pre-tokenizer splits a text into the same pieces as it splits the text's words."""

    def pretokenize_text(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    pairs = list(map("".join, product(_PROBE_CHARACTERS, repeat=2)))
    text = "".join(f"{before} {after}" for before, after in product(pairs, pairs[::5]))
    words, _ = _split_into_words([text])
    return pretokenize_text(text) == list(chain.from_iterable(map(pretokenize_text, words.to_pylist())))


def _split_into_words(texts: Sequence[str]) -> "tuple[pyarrow.LargeStringArray, NDArray[np.int64]]":
    """Return the words of all `texts` as one array, and the `len(texts) + 1` indices that delimit the texts in it."""
    import pyarrow

    encoded = [text.encode() for text in texts]
    data = np.frombuffer(b"".join(encoded), dtype=np.uint8)
    text_offsets = np.cumsum([0, *map(len, encoded)])
    is_word_start = np.zeros(len(data) + 1, dtype=bool)
    is_word_start[1:-1] = (data[1:] == ord(" ")) & _IS_WORD_END_BYTE.take(data[:-1])
    is_word_start[text_offsets] = True
    offsets = np.flatnonzero(is_word_start).astype(np.int64)
    words = pyarrow.LargeStringArray.from_buffers(len(offsets) - 1, pyarrow.py_buffer(offsets), pyarrow.py_buffer(data))
    return words, offsets.searchsorted(text_offsets)


class WordCache:
    """Encodes texts word by word with `backend`, for which `can_cache_words` must be true."""

    def __init__(self, backend: "Tokenizer") -> None:
        self.backend = backend
        self._ids_by_word: dict[str, bytes] = {}
        self._size_bytes = 0

    def encode_texts(self, texts: Sequence[str]) -> list[array]:
        """Return the int32 token ids of each of `texts`."""
        if self._size_bytes > _MAX_CACHE_BYTES:
            self._ids_by_word = {}
            self._size_bytes = 0
        words, text_boundaries = _split_into_words(texts)
        dictionary_array = words.dictionary_encode()
        distinct_words = dictionary_array.dictionary.to_pylist()
        ids_by_word = self._ids_by_word
        new_words = list(filterfalse(ids_by_word.__contains__, distinct_words))
        encodings = self.backend.encode_batch_fast(new_words, add_special_tokens=False)
        for word, encoding in zip(new_words, encodings, strict=True):
            ids_by_word[word] = array("i", encoding.ids).tobytes()
        self._size_bytes += 3 * sum(map(len, new_words)) + _ENTRY_OVERHEAD_BYTES * len(new_words)

        # Gather each word's run of ids from the table of the distinct words.
        entries = list(map(ids_by_word.__getitem__, distinct_words))
        table = np.frombuffer(b"".join(entries), dtype=np.int32)
        sizes = np.fromiter(map(len, entries), np.int64, len(entries)) // table.itemsize
        word_indices = np.from_dlpack(dictionary_array.indices).astype(np.int64)
        token_counts = sizes[word_indices]
        output_offsets = np.concatenate([[0], token_counts.cumsum()])
        table_offsets = sizes.cumsum() - sizes
        # A token's index in the table is its index in the output plus its word's shift.
        shifts = table_offsets[word_indices] - output_offsets[:-1]
        gather_indices = np.repeat(shifts, token_counts) + np.arange(output_offsets[-1])
        ids = array("i", table[gather_indices].tobytes())
        return [ids[start:end] for start, end in pairwise(output_offsets[text_boundaries].tolist())]

    def find_token_spans(self, text: str, ids: array, spans: Sequence[Span]) -> list[Span] | None:
        """Return the range of tokens in `ids` that overlaps each of the character `spans` of `text`.

        Return None if the tokens do not spell `text` byte for byte, as after normalization.
        """
        token_end_offsets = self._token_byte_lengths.take(ids).cumsum()
        boundaries = list(chain.from_iterable(spans))
        length = len(text)
        if not text.isascii():
            if self.backend.normalizer and not is_normalized("NFC", text):
                return None
            # Convert the character offsets, which need not be in order, to byte offsets.
            *boundaries, length = accumulate(
                len(text[start:end].encode()) if start <= end else -len(text[end:start].encode())
                for start, end in pairwise([0, *boundaries, len(text)])
            )
        if not len(token_end_offsets) or token_end_offsets[-1] != length:
            return None
        boundaries[1::2] = [end - 1 for end in boundaries[1::2]]
        token_indices = token_end_offsets.searchsorted(boundaries, side="right").tolist()
        return [(first, last + 1) for first, last in zip(token_indices[::2], token_indices[1::2], strict=True)]

    @cached_property
    def _token_byte_lengths(self) -> NDArray[np.int64]:
        """The number of bytes in each token, by id. A byte-level vocabulary spells a byte with one character."""
        vocabulary = self.backend.get_vocab()
        byte_lengths = np.zeros(max(vocabulary.values()) + 1, dtype=np.int64)
        byte_lengths[list(vocabulary.values())] = list(map(len, vocabulary))
        for token_id, added_token in self.backend.get_added_tokens_decoder().items():
            byte_lengths[token_id] = len(added_token.content.encode())
        return byte_lengths
