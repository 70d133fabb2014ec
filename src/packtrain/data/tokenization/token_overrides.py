"""Applies `added_tokens_overrides`, which gives reserved tokens new text and keeps their ids."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from packtrain.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_CONFIG_KEY = "added_tokens_overrides"


def override_added_tokens(
    tokenizer: "PreTrainedTokenizerFast", overrides: Mapping[int, str]
) -> "PreTrainedTokenizerFast":
    """Return a copy of `tokenizer` in which each added token of `overrides`, by id, has its new text.

    No library call renames a token, so the tokenizer is saved, edited and loaded again.
    """
    added_tokens = tokenizer.added_tokens_decoder
    vocabulary = tokenizer.get_vocab()
    replacements = {}
    for token_id, text in overrides.items():
        if token_id not in added_tokens:
            raise UserError(f"id {token_id} is not among the added_tokens of the model's tokenizer.json.", _CONFIG_KEY)
        if (existing_id := vocabulary.setdefault(text, token_id)) != token_id:
            raise UserError(f'"{text}" is already token {existing_id}, so it cannot be token {token_id}.', _CONFIG_KEY)
        replacements[added_tokens[token_id].content] = text

    def rename_tokens(value: object) -> object:
        if isinstance(value, dict):
            return {rename_tokens(key): rename_tokens(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(rename_tokens, value))
        return replacements.get(value, value) if isinstance(value, str) else value

    with TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        for path in Path(directory).glob("*.json"):
            path.write_text(json.dumps(rename_tokens(json.loads(path.read_bytes()))))
        overridden = type(tokenizer).from_pretrained(directory)
    overridden.name_or_path = tokenizer.name_or_path
    return overridden
