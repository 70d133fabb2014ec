"""Loads the run's tokenizer, and computes a digest of its files without importing transformers."""

import io
import re
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from packtrain.config.schema.data import DataConfig, SpecialTokens
from packtrain.data.partitions import compute_stream_digest
from packtrain.data.tokenization.token_overrides import override_added_tokens
from packtrain.errors import UserError, get_first_line, require_extra
from packtrain.utils.hub import resolve_model_directory, translate_download_errors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_TOKENIZER_FILE_PATTERNS = (
    "tokenizer*",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
_PROCESSOR_FILE_PATTERN = "*processor_config.json"


class ModelTokenizer:
    """The tokenizer that `config` names. It is loaded on first use, so that cached data needs only its `digest`."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.name = config.tokenizer_config or config.base_model
        self.is_external = self.name != config.base_model
        self._config_key = "tokenizer_config" if self.is_external else "base_model"
        self._revision = None if self.is_external else config.revision_of_model

    @classmethod
    def from_directory(cls, directory: str | Path, config: DataConfig) -> "ModelTokenizer":
        """Return the tokenizer that a run saved in `directory`, which already has the tokens that `config` adds."""
        overrides = {
            "tokenizer_config": str(directory),
            "tokens": (),
            "special_tokens": SpecialTokens(),
            "added_tokens_overrides": {},
            "tokenizer_use_mistral_common": False,
        }
        return cls(config.model_copy(update=overrides))

    @cached_property
    def digest(self) -> list[str]:
        """Strings that identify the files and settings that decide the token ids. It is empty if there are no files."""
        files = {
            file for pattern in _TOKENIZER_FILE_PATTERNS for file in self.directory.glob(pattern) if file.is_file()
        }
        digests = [f"{file.name}:{compute_stream_digest(io.BytesIO(file.read_bytes()))}" for file in sorted(files)]
        # These two keys of the model's config pick the tokenizer's class.
        config_text = "".join(path.read_text(errors="replace") for path in self.directory.glob("config.json"))
        class_names = sorted(re.findall(r'"(?:model_type|tokenizer_class)":\s*"([^"]*)"', config_text))
        keys = {
            "special_tokens",
            "tokens",
            "added_tokens_overrides",
            "tokenizer_legacy",
            "tokenizer_use_mistral_common",
        }
        token_settings = self.config.model_dump(mode="json", include=keys, exclude_defaults=True)
        return digests and [*digests, *class_names, *map(repr, token_settings.items())]

    @cached_property
    def directory(self) -> Path:
        return resolve_model_directory(
            self.name,
            self._revision,
            [*_TOKENIZER_FILE_PATTERNS, "config.json", _PROCESSOR_FILE_PATTERN],
            self._config_key,
        )

    @property
    def processor_files(self) -> list[Path]:
        """The processor configs, without which a server cannot load a multimodal checkpoint."""
        return sorted(self.directory.glob(_PROCESSOR_FILE_PATTERN))

    @cached_property
    def hf_tokenizer(self) -> "PreTrainedTokenizerFast":
        """The transformers tokenizer, with the tokens that the config adds or overrides."""
        from tokenizers import AddedToken

        tokenizer = self._load_tokenizer()
        if self.config.added_tokens_overrides:
            tokenizer = override_added_tokens(tokenizer, self.config.added_tokens_overrides)
        self._first_added_id = len(tokenizer)
        original_bos_id = tokenizer.bos_token_id
        # With `normalized=False`, a token matches the text exactly as written.
        create_token = partial(AddedToken, normalized=False)
        special_tokens = self.config.special_tokens.model_dump(exclude_none=True)
        additional_tokens = special_tokens.pop("additional_special_tokens")
        tokenizer.add_special_tokens({role: create_token(text, special=True) for role, text in special_tokens.items()})
        tokenizer.add_tokens(list(map(create_token, self.config.tokens)))
        if additional_tokens:
            extra_tokens = [create_token(text, special=True) for text in additional_tokens]
            tokenizer.add_special_tokens({"extra_special_tokens": extra_tokens}, replace_extra_special_tokens=False)
        if (
            original_bos_id != tokenizer.bos_token_id
            and tokenizer.backend_tokenizer.encode("a").ids[0] == original_bos_id
        ):
            # The setter rebuilds the post-processor, which still adds the old BOS. mypy does not see that setter.
            tokenizer.add_bos_token = True  # type: ignore[misc]
        return tokenizer

    @property
    def added_ids(self) -> range:
        """The ids of the tokens that the config adds."""
        # Loading the tokenizer sets `_first_added_id`.
        vocab_size = len(self.hf_tokenizer)
        return range(self._first_added_id, vocab_size)

    def _load_tokenizer(self) -> "PreTrainedTokenizerFast":
        # AutoTokenizer's choice of class can change the ids, so tokenizer.json cannot be loaded directly.
        from transformers.models.auto.tokenization_auto import AutoTokenizer

        if not self.digest:
            raise UserError(f"{self.name} has no tokenizer files.", self._config_key)
        if self.config.tokenizer_use_mistral_common:
            return self._load_tekken_tokenizer()
        legacy_kwargs = {} if self.config.tokenizer_legacy is None else {"legacy": self.config.tokenizer_legacy}
        # As with the model, a checkpoint's own code runs only where transformers has none.
        trust_attempts = (False, True) if self.config.trust_remote_code else (False,)
        for trust_remote_code in trust_attempts:
            try:
                with translate_download_errors(self.name, self._config_key):
                    tokenizer = AutoTokenizer.from_pretrained(
                        self.name,
                        revision=self._revision,
                        trust_remote_code=trust_remote_code,
                        # Only remote code is not downloaded yet. The name is passed, as it can decide the class.
                        local_files_only=not trust_remote_code,
                        mistral_format=False,
                        **legacy_kwargs,
                    )
                break
            except (OSError, ValueError) as error:
                reason = (
                    "it needs trust_remote_code: true." if "trust_remote_code" in str(error) else get_first_line(error)
                )
        else:
            raise UserError(f"cannot load the tokenizer: {reason}", self._config_key)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"{type(tokenizer).__name__} is not built on the tokenizers library.", self._config_key)
        # A tokenizer.json can enable either, and transformers disables them only in calls that go through it.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        return cast("PreTrainedTokenizerFast", tokenizer)

    def _load_tekken_tokenizer(self) -> "PreTrainedTokenizerFast":
        """Return the tokenizer in Mistral's tekken.json, with the chat template that mistral-common generates."""
        key = "tokenizer_use_mistral_common"
        file = self.directory / "tekken.json"
        require_extra("mistral_common", "mistral", key)
        if not file.is_file():
            raise UserError(f"{self.name} has no tekken.json. Set it to false to use its other tokenizer files.", key)
        from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        tokenizer = convert_tekken_tokenizer(str(file), convert_tokenizer_to_chat_template(file))
        tokenizer.add_bos_token = True  # type: ignore[misc]
        return tokenizer
