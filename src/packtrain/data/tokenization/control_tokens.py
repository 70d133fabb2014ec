"""Keeps control tokens that occur in a message from being tokenized as control tokens.

Before rendering, the first character of each occurrence is replaced by `ESCAPE_CHARACTER`, which changes no offset.
Text that contains `ESCAPE_CHARACTER` is then tokenized by `EscapedTextEncoder`.
"""

import json
import re
from array import array
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Any

from packtrain.config.schema.data import DataConfig

if TYPE_CHECKING:
    from tokenizers import AddedToken, Encoding, Tokenizer
    from transformers import PreTrainedTokenizerFast

# A Linear B ideogram. It is printable, so `repr` and `tojson` in a template leave it unchanged.
ESCAPE_CHARACTER = "\U00010080"
_UNUSABLE_SCORE = -1e6


def escape_token(token: str) -> str:
    return ESCAPE_CHARACTER + token[1:]


class ControlTokenEscaper:
    """Escapes the special tokens of `tokenizer`, except for those that `config` adds for use in the data."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", config: DataConfig, template_source: str = "") -> None:
        extra_tokens = (*config.special_tokens.additional_special_tokens, *config.added_tokens_overrides.values())
        data_tokens = {*config.tokens, *(token for token in extra_tokens if token not in template_source)}
        tokens = [] if config.has_legacy_rows else _find_special_tokens(tokenizer.backend_tokenizer).values()
        self._pattern = _compile_alternatives({token.content for token in tokens} - data_tokens)
        self._eos_token = tokenizer.eos_token
        self._escaped_tokens: set[str] = set()

    def escape_text(self, text: str) -> str:
        return self._pattern.sub(self._escape_match, text)

    def escape_output(self, text: str) -> str:
        """Escape `text`, to which the caller appends EOS. An EOS that already ends `text` is therefore removed."""
        if not self._pattern.search(text):
            return text
        if self._eos_token and (stripped := text.rstrip()).endswith(self._eos_token):
            text = stripped.removesuffix(self._eos_token)
        return self.escape_text(text)

    def escape_json(self, value: Any) -> Any:  # noqa: ANN401
        """Escape every string in `value`, at any depth."""
        if isinstance(value, str):
            return self._pattern.sub(self._escape_match, value)
        if isinstance(value, dict):
            return {self.escape_json(key): self.escape_json(item) for key, item in value.items()}
        return list(map(self.escape_json, value)) if isinstance(value, list) else value

    def has_control_token(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def get_notices(self) -> list[str]:
        names = ", ".join(sorted(self._escaped_tokens))[:200]
        if not names:
            return []
        return [f"control tokens in the data are tokenized as text, unless `tokens` lists them: {names}"]

    def _escape_match(self, match: re.Match[str]) -> str:
        self._escaped_tokens.add(match[0])
        return escape_token(match[0])


class EscapedTextEncoder:
    """A copy of `backend` that matches each special token only by its escaped spelling.

    Exchanging the two spellings in the input then tokenizes an escaped token together with the text around it.
    """

    def __init__(self, backend: "Tokenizer") -> None:
        from tokenizers import AddedToken, Tokenizer

        tokens = _find_special_tokens(backend)
        state = json.loads(backend.to_str())
        if state["model"]["type"] == "Unigram":
            # A Unigram model would still match the special tokens, as they are also pieces of its vocabulary.
            for token_id in tokens.keys() & range(len(state["model"]["vocab"])):
                state["model"]["vocab"][token_id][1] = _UNUSABLE_SCORE
        self._backend = Tokenizer.from_str(json.dumps(state))
        self._backend.encode_special_tokens = True
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        self._backend.add_tokens(
            [
                AddedToken(escape_token(token.content), **{flag: getattr(token, flag) for flag in flags})
                for token in tokens.values()
            ]
        )
        self._original_ids = {
            self._backend.token_to_id(escape_token(token.content)): token_id for token_id, token in tokens.items()
        }
        escaped = {token.content: escape_token(token.content) for token in tokens.values()}
        self._replacements = escaped | {escaped_token: token for token, escaped_token in escaped.items()}
        self._pattern = _compile_alternatives(self._replacements)

    def encode_text(self, text: str) -> "tuple[array, Encoding]":
        """Return the token ids of `text`, and an encoding that has their offsets."""
        replaced_text = self._pattern.sub(lambda match: self._replacements[match[0]], text)
        encoding = self._backend.encode(replaced_text, add_special_tokens=False)
        return array("i", [self._original_ids.get(token_id, token_id) for token_id in encoding.ids]), encoding


def _find_special_tokens(backend: "Tokenizer") -> "dict[int, AddedToken]":
    """Return the special tokens by id. A token of one character has no escaped spelling, so it is omitted."""
    added_tokens = backend.get_added_tokens_decoder().items()
    return {token_id: token for token_id, token in added_tokens if token.special and len(token.content) > 1}


def _compile_alternatives(strings: Collection[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `strings`. It is a trie, as there can be 1,000 special tokens."""

    def build_pattern(suffixes: Iterable[str]) -> str:
        branches = [
            re.escape(first) + build_pattern(suffix[1:] for suffix in group) if first else ""
            for first, group in groupby(suffixes, key=lambda suffix: suffix[:1])
        ]
        return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

    return re.compile(build_pattern(sorted(strings, reverse=True)) if strings else "(?!)")
