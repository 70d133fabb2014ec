"""Saves a tokenizer so that transformers 4 and 5 both load it and produce the same token ids."""

import json
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

# Slow tokenizers and llama.cpp's converter read these, and transformers 5 does not write them.
_VOCABULARY_FILES = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt")
_TOKEN_ATTRIBUTES = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, directory: Path, source_directory: Path) -> None:
    """Save `tokenizer`, which was loaded from `source_directory`, in `directory`."""
    tokenizer.save_pretrained(directory)
    for name in _VOCABULARY_FILES:
        if (source_directory / name).is_file() and not (directory / name).exists():
            shutil.copyfile(source_directory / name, directory / name)

    path = directory / "tokenizer_config.json"
    source_path = source_directory / "tokenizer_config.json"
    tokenizer_config = json.loads(path.read_bytes())
    source_config = json.loads(source_path.read_bytes()) if source_path.is_file() else {}
    if tokenizer_config["tokenizer_class"] == "TokenizersBackend":
        tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # In transformers 4 this key makes a Llama tokenizer ignore tokenizer.json.
    if "add_prefix_space" not in source_config:
        tokenizer_config.pop("add_prefix_space", None)
    # In transformers 4, `extra_special_tokens` holds only named tokens.
    if unnamed_tokens := tokenizer_config.pop("extra_special_tokens", None):
        tokenizer_config["additional_special_tokens"] = unnamed_tokens
    if named_tokens := tokenizer_config.pop("model_specific_special_tokens", None):
        tokenizer_config["extra_special_tokens"] = named_tokens
    # transformers 4 takes the following from this file or from its class, where 5 reads tokenizer.json.
    token_ids = tokenizer.backend_tokenizer.encode("a").ids
    tokenizer_config["add_bos_token"] = token_ids[0] == tokenizer.bos_token_id
    tokenizer_config["add_eos_token"] = token_ids[-1] == tokenizer.eos_token_id
    tokenizer_config["model_input_names"] = tokenizer.model_input_names
    tokenizer_config["added_tokens_decoder"] = {
        str(token_id): {name: getattr(token, name) for name in _TOKEN_ATTRIBUTES}
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    path.write_text(json.dumps(tokenizer_config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
