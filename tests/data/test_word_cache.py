"""Compares the ids and spans of `WordCache` with those of the tokenizer that it wraps."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from packtrain.data.tokenization import word_cache
from packtrain.data.tokenization.word_cache import WordCache, can_cache_words

# A pre-tokenizer pattern like those of Llama 3 and Qwen.
PRETOKENIZER_PATTERN = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXT_FRAGMENTS = [
    "the",
    "The",
    "'s",
    "12345",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    ".",
    "é",
    "e\u0301",
    "中文",
    "🙂",
    "\xa0",
    "\x1c",
    "\0",
    "<|im_end|>",
]
TEXT_STRATEGY = st.lists(st.sampled_from([*TEXT_FRAGMENTS, " ", " "]) | st.text(max_size=2), max_size=24).map("".join)


@pytest.fixture(scope="module")
def smollm_backend():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").backend_tokenizer


def copy_with_split_pattern(backend, pattern):
    backend_copy = copy.deepcopy(backend)
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
    backend_copy.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return backend_copy


@pytest.fixture(scope="module", params=["gpt2", "qwen"])
def cached_encoder(request, smollm_backend):
    backend = smollm_backend
    if request.param == "qwen":
        backend = copy_with_split_pattern(smollm_backend, PRETOKENIZER_PATTERN)
        backend.normalizer = normalizers.NFC()
    assert can_cache_words(backend)
    return WordCache(backend)


@settings(max_examples=500)
@given(TEXT_STRATEGY, TEXT_STRATEGY.filter(bool), TEXT_STRATEGY)
def test_ids_and_spans_match_tokenizer(cached_encoder, prefix, span_text, suffix):
    text = prefix + span_text + suffix
    start = len(prefix)
    end = start + len(span_text)
    expected = cached_encoder.backend.encode(text, add_special_tokens=False)
    ids, *fragment_ids = cached_encoder.encode_texts([text, prefix, "", suffix])
    assert ids.tolist() == expected.ids
    assert [encoded.tolist() for encoded in fragment_ids] == [
        cached_encoder.backend.encode(fragment).ids for fragment in (prefix, "", suffix)
    ]
    if spans := cached_encoder.find_token_spans(text, ids, [(start, end)]):
        overlapping = [index for index, (left, right) in enumerate(expected.offsets) if left < end and right > start]
        assert list(range(*spans[0])) == overlapping


def test_no_word_boundary_follows_whitespace():
    spaces = [chr(code) for code in range(0x10000) if chr(code).isspace()]
    assert len(word_cache._split_into_words([f"a{space} b" for space in spaces if space != " "])[0]) == len(spaces) - 1


def test_word_cache_size_is_bounded(cached_encoder, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_CACHE_BYTES", 1000)
    for index in range(50):
        cached_encoder.encode_texts([f"a word{index}"])
    assert len(cached_encoder._ids_by_word) < 10


def test_tokenizers_that_merge_across_words_bypass_cache(smollm_backend):
    rstrip_backend = copy.deepcopy(smollm_backend)
    rstrip_backend.add_tokens([AddedToken("<x>", rstrip=True)])
    normalizing_backend = copy.deepcopy(smollm_backend)
    normalizing_backend.normalizer = normalizers.Strip()
    merging_backend = copy_with_split_pattern(smollm_backend, r"\p{L}+(?: \p{L}+)?|.")
    assert not any(map(can_cache_words, (rstrip_backend, normalizing_backend, merging_backend)))
