"""Infers which split a file belongs to from its name and the names of the other files."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from packtrain.data.readers.field_names import split_words

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_SET_SUFFIX = re.compile("(data|dataset|set)$")
# These words do not name a subject and are ignored, so that test_data_v2 is equivalent to test.
_FILLER_WORD = re.compile(
    "data|dataset|set|split|part|shard|chunk|of|v|final|full|all|clean|cleaned|examples|samples|rows"
    "|jsonl?|ndjson|[ct]sv|txt|xlsx|parquet|arrow|npy|zip|gz|bz|xz|zst"
)
_LEGACY_SPLIT_WORDS = {*_SPLIT_BY_WORD, "trainset", "valset", "devset", "testset"}


class SplitLabel(NamedTuple):
    split: str
    is_certain: bool = True
    """False if the word may name the file's subject instead, as in blood_test.jsonl."""


class _ParsedName(NamedTuple):
    split_word: str | None
    """The word that names a split."""
    other_words: tuple[str, ...]
    """The remaining words of the path, which name its subject."""
    is_only_word: bool = False
    """Whether `split_word` is the only word of its path component, apart from filler words."""
    is_last_word: bool = False
    """Whether `split_word` ends its path component."""


def normalize_split(name: str) -> str:
    """Return train, validation or test for any of their synonyms, and otherwise `name`."""
    return _SPLIT_BY_WORD.get(_SET_SUFFIX.sub("", name), name)


def infer_split_labels(paths: Collection[str], is_legacy: bool = False) -> dict[str, SplitLabel]:
    """Return a label for each of the relative `paths` that is named for a split.

    With `is_legacy`, a split word anywhere in a path counts, which is the rule of data recipe 2.
    """
    if is_legacy:
        words_by_path = {
            path: [word for word in re.split("[^a-z]+", path.lower()) if word in _LEGACY_SPLIT_WORDS] for path in paths
        }
        return {
            path: SplitLabel(normalize_split(matched_words[0]))
            for path, matched_words in words_by_path.items()
            if matched_words
        }
    parsed_names = {path: _parse_name(path) for path in paths}
    words_by_subject: dict[tuple[str, ...], set[str | None]] = {}
    for name in parsed_names.values():
        words_by_subject.setdefault(name.other_words, set()).add(name.split_word)
    # A word certainly names a split if it stands alone, or if another path differs only by that word.
    certain_paths = {
        path for path, name in parsed_names.items() if name.is_only_word or len(words_by_subject[name.other_words]) > 1
    }
    has_training_file = any(
        name.split_word == "train" or (name.split_word == "training" and path in certain_paths)
        for path, name in parsed_names.items()
    )
    return {
        path: SplitLabel(
            _SPLIT_BY_WORD[name.split_word], path in certain_paths or (name.is_last_word and has_training_file)
        )
        for path, name in parsed_names.items()
        if name.split_word and (path in certain_paths or name.is_last_word or has_training_file)
    }


def _parse_name(path: str) -> _ParsedName:
    components = [
        [_SET_SUFFIX.sub("", word) for word in split_words(component) if not _FILLER_WORD.fullmatch(word)]
        for component in PurePosixPath(path).parts
    ]
    all_words = [word for words in components for word in words]
    candidates = []
    for words in components:
        for index, word in enumerate(words):
            if word in _SPLIT_BY_WORD:
                other_words = tuple(other for other in all_words if other != word)
                candidates.append(_ParsedName(word, other_words, len(words) == 1, index == len(words) - 1))
    return max(
        candidates, key=lambda name: (name.is_only_word, name.is_last_word), default=_ParsedName(None, tuple(all_words))
    )
