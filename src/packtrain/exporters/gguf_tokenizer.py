"""Writes a tokenizer as GGUF metadata, from which llama.cpp builds its own implementation."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from packtrain.data.tokenization.encoder import ExampleEncoder
from packtrain.errors import UserError
from packtrain.results.saved_model import SavedModel

_WORD_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_NON_WORD_PATTERN = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPERCASE_PATTERN = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWERCASE_PATTERN = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# This maps the result of `_get_pre_tokenizer_signature` to llama.cpp's name for that pre-tokenizer.
_PRE_TOKENIZER_NAMES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORD_PATTERN + r"\p{N}{1,3}" + _NON_WORD_PATTERN,): "llama-bpe",
    (_WORD_PATTERN + r"\p{N}" + _NON_WORD_PATTERN,): "qwen2",
    (
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPERCASE_PATTERN}*{_LOWERCASE_PATTERN}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPERCASE_PATTERN}+{_LOWERCASE_PATTERN}*|\p{{N}}"
        + _NON_WORD_PATTERN.replace(r"+[\r\n]*", r"+[\r\n/]*"),
    ): "tekken",
}
_PROBE_MESSAGES = [{"role": "user", "content": "a"}]


def should_add_bos(saved_model: SavedModel) -> bool:
    """Return whether the model's prompts start with the BOS token."""
    first_token_id = saved_model.prompt_builder.encode_prompt(_PROBE_MESSAGES)[0]
    return first_token_id == ExampleEncoder(saved_model.tokenizer).bos_token_id


def add_vocabulary(writer: GGUFWriter, saved_model: SavedModel, vocab_size: int, hint: str) -> None:
    """Add the tokens, the special token IDs and the chat template of `saved_model` to `writer`.

    `vocab_size` is the number of embedding rows, which may exceed the tokenizer's size. Raise UserError, ending with
    `hint`, if the tokenizer is unsupported.
    """
    tokenizer = saved_model.tokenizer.hf_tokenizer
    stop_token_ids = saved_model.generation_config.eos_token_id
    backend = tokenizer.backend_tokenizer
    tokenizer_json = json.loads(backend.to_str())
    tokenizer_model = tokenizer_json["model"]
    tokens_by_id = {token_id: text for text, token_id in backend.get_vocab().items()}
    pre_tokenizer_name = _PRE_TOKENIZER_NAMES.get(_get_pre_tokenizer_signature(tokenizer_json["pre_tokenizer"]))
    if tokenizer_model["type"] != "BPE" or not (pre_tokenizer_name or tokenizer_model.get("byte_fallback")):
        raise UserError(f"packtrain does not know llama.cpp's name for this tokenizer. {hint}")

    token_types = dict.fromkeys(tokens_by_id, TokenType.NORMAL)
    if pre_tokenizer_name:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer_name)
        writer.add_token_merges([" ".join(pair) for pair in tokenizer_model["merges"]])
    else:
        # llama.cpp merges the pair whose result has the highest score, so a token's score is minus its merge rank.
        merge_ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(tokenizer_model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(
            [-float(merge_ranks.get(tokens_by_id.get(token_id, ""), 1e9)) for token_id in range(vocab_size)]
        )
        # llama.cpp adds a prefix space after every special token or after none. In a chat, text always follows one.
        special_prefix = tokenizer.eos_token if saved_model.prompt_builder.supports_multi_turn else ""
        writer.add_add_space_prefix(backend.encode(f"{special_prefix}a", add_special_tokens=False).tokens[-1] != "a")
        token_types |= {
            token_id: TokenType.BYTE
            for token_id, text in tokens_by_id.items()
            if re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        }
    for added_token in tokenizer_json["added_tokens"]:
        is_control = added_token["special"] or added_token["id"] in stop_token_ids
        token_types[added_token["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    writer.add_token_list([tokens_by_id.get(token_id, f"[PAD{token_id}]") for token_id in range(vocab_size)])
    writer.add_token_types([token_types.get(token_id, TokenType.UNUSED) for token_id in range(vocab_size)])

    # GGUF has three fields for stop tokens: eos, eot and eom.
    extra_stop_ids = [token_id for token_id in reversed(stop_token_ids) if token_id != tokenizer.eos_token_id]
    special_token_ids = {role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "unk", "pad")}
    special_token_ids.update(zip(("eot", "eom"), extra_stop_ids, strict=False))
    for role, token_id in special_token_ids.items():
        if token_id is not None:
            getattr(writer, f"add_{role}_token_id")(token_id)
    writer.add_add_bos_token(should_add_bos(saved_model))
    writer.add_add_eos_token(False)
    template = saved_model.prompt_builder.template or tokenizer.chat_template
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def _get_pre_tokenizer_signature(pre_tokenizer: dict[str, Any] | None) -> tuple[str, ...]:
    """Return the splitting rules of the `pre_tokenizer` entry of tokenizer.json, each as a regex or a type name."""
    if not pre_tokenizer:
        return ()
    if pre_tokenizer["type"] == "Sequence":
        return tuple(rule for child in pre_tokenizer["pretokenizers"] for rule in _get_pre_tokenizer_signature(child))
    if pre_tokenizer["type"] == "Split":
        return (pre_tokenizer["pattern"].get("Regex", ""),)
    if pre_tokenizer["type"] == "ByteLevel" and not pre_tokenizer["add_prefix_space"]:
        return ("ByteLevel",) if pre_tokenizer["use_regex"] else ()
    return ("Digits",) if pre_tokenizer.get("individual_digits") else ("other",)
