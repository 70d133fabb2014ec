"""The config keys that determine a run's tokenized examples: datasets, row formats, tokenizer and chat template."""

import re
from datetime import date
from difflib import get_close_matches
from pathlib import Path
from string import Formatter
from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from packtrain.config.schema.base import BaseConfig, Integer, InvalidKeyError, KeyPath, NonEmptyStr, Number

TerminatorRule = Literal["turn", "all", "last", "none"]
FormatName = Literal[
    "alpaca", "alpaca:chat", "chat_template", "completion", "input_output", "prompt_completion", "pretrain",
    "jeopardy", "summarizetldr", "explainchoice", "concisechoice", "reflection",
    "alpaca_chat.load_qa", "alpaca_chat.load_camel_ai", "alpaca_w_system.load_open_orca",
    "context_qa", "context_qa.load_v2", "context_qa.load_404",
    "creative_acr.load_answer", "creative_acr.load_critique", "creative_acr.load_revise",
]  # fmt: skip

# The `path` of a dataset that was passed to the Python API as an object.
IN_MEMORY_PATH = "<data>"
DATASET_LIST_KEYS = ("datasets", "pretraining_dataset", "test_datasets")
# With this prefix, the named `chat_template` applies only if the tokenizer has no template of its own.
TEMPLATE_FALLBACK_PREFIX = "tokenizer_default_fallback_"
_TEMPLATE_NAMES = ("chatml", "llama3", "gemma", "mistral", "phi", "alpaca", "jinja", "tokenizer_default")
# The placeholders that each format string of a field mapping may contain.
_PLACEHOLDERS = {
    **dict.fromkeys(("system_format", "format", "no_input_format"), ("instruction", "input", "system")),
    "prompt_format": ("prompt", "system"),
    **{f"{name}_format": (name,) for name in ("chosen", "rejected", "completion")},
}


def parse_split(split: str) -> tuple[str, str | None, str | None]:
    """Return the name and the two slice bounds of `split`: `train[:10%]` gives `("train", None, "10%")`."""
    if not (match := re.fullmatch(r"([\w.]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?", split.replace(" ", ""))):
        raise ValueError("should be a name with at most one slice, such as train[:10%]")
    return match[1], match[2], match[3]


class ChatTemplateConfig(BaseConfig):
    """The chat template keys, which can be set at the top level and for each dataset."""

    chat_template: NonEmptyStr | None = None
    """Select the chat template. `tokenizer_default` is the tokenizer's own template, and `jinja` is the one in
    `chat_template_jinja`. The built-in templates are `chatml`, `llama3`, `gemma`, `mistral`, `phi` and `alpaca`."""
    chat_template_jinja: NonEmptyStr | None = None
    """Use a custom chat template, given as Jinja source or as the path of a template file."""

    @model_validator(mode="after")
    def _validate_template_source(self) -> Self:
        if self.chat_template == "jinja" and not self.chat_template_jinja:
            raise InvalidKeyError("chat_template", "chat_template: jinja needs chat_template_jinja.")
        if self.chat_template_jinja and self.chat_template not in (None, "jinja"):
            raise InvalidKeyError(
                "chat_template", "chat_template_jinja is set too. To use it, set chat_template: jinja."
            )
        return self


class SpecialTokens(BaseConfig):
    """The keys under `special_tokens`."""

    bos_token: NonEmptyStr | None = None
    """This token marks the beginning of a sequence."""
    eos_token: NonEmptyStr | None = None
    """This token marks the end of a sequence."""
    pad_token: NonEmptyStr | None = None
    """This padding token is saved with the tokenizer. Training itself uses no padding."""
    unk_token: NonEmptyStr | None = None
    """This token replaces text that is not in the vocabulary."""
    additional_special_tokens: tuple[NonEmptyStr, ...] = ()
    """These tokens are also marked as special, so that decoding can skip them."""


class FieldMapping(BaseConfig):
    """A custom row format, given as a mapping under a dataset's `type`."""

    system_prompt: str = ""
    """This system prompt is placed before the prompt in rows that have no system prompt of their own."""
    field_system: NonEmptyStr = "system"
    """This field holds a row's system prompt."""
    field_instruction: NonEmptyStr = "instruction"
    """This field fills the `{instruction}` placeholder."""
    field_input: NonEmptyStr = "input"
    """This field fills the `{input}` placeholder."""
    field_output: NonEmptyStr = "output"
    """This field holds the completion, on which the loss is computed."""
    as_chat: bool = False
    """Render the prompt and the output with the chat template, as a user message and an assistant message."""
    system_format: str = "{system}"
    """This format string renders the system prompt."""
    format: str | None = None
    """This format string renders the prompt. The default is `{instruction} {input} `, including its spaces. With
    `as_chat`, the default joins the two fields with a blank line."""
    no_input_format: str | None = None
    """This format string renders the prompt of a row whose input is empty. The default is `format` if that is set, and
    otherwise `{instruction} `."""

    field_prompt: NonEmptyStr | None = None
    """With `rl`, this field fills the `{prompt}` placeholder."""
    field_chosen: NonEmptyStr | None = None
    """With `rl`, this field fills the `{chosen}` placeholder."""
    field_rejected: NonEmptyStr | None = None
    """With `rl`, this field fills the `{rejected}` placeholder."""
    field_completion: NonEmptyStr | None = None
    """With `rl: kto`, this field fills the `{completion}` placeholder."""
    field_label: NonEmptyStr | None = None
    """With `rl: kto`, this field says whether the completion is desirable."""
    prompt_format: str = "{prompt}"
    """With `rl`, this format string renders the prompt. It may also contain `{system}`."""
    chosen_format: str = "{chosen}"
    """With `rl`, this format string renders the chosen completion."""
    rejected_format: str = "{rejected}"
    """With `rl`, this format string renders the rejected completion."""
    completion_format: str = "{completion}"
    """With `rl: kto`, this format string renders the completion."""

    @model_validator(mode="after")
    def _validate_placeholders(self) -> Self:
        for key, names in _PLACEHOLDERS.items():
            # Formatter.parse yields (literal text, field name, format spec, conversion). Only a bare name is allowed.
            allowed = {(name, "", None) for name in names} | {(None, None, None)}
            try:
                is_valid = all(part[1:] in allowed for part in Formatter().parse(getattr(self, key) or ""))
            except ValueError:
                is_valid = False
            if not is_valid:
                placeholders = ", ".join(f"{{{name}}}" for name in names)
                raise InvalidKeyError(
                    key, f"{key} may contain only {placeholders}. Escape other braces by doubling them."
                )
        return self

    def get_objective_keys(self, is_preference: bool) -> list[str]:
        """Return the keys that are set and apply only to preference data, or only to supervised data."""
        # The fields are declared in three groups: those for every objective, supervised ones, and preference ones.
        keys = list(type(self).model_fields)
        supervised_start = keys.index("field_instruction")
        preference_start = keys.index("field_prompt")
        objective_keys = keys[preference_start:] if is_preference else keys[supervised_start:preference_start]
        return [key for key in objective_keys if key in self.model_fields_set]


class DatasetConfig(ChatTemplateConfig):
    """One entry of `datasets`, `pretraining_dataset` or `test_datasets`."""

    path: NonEmptyStr
    """Read the dataset from this file, directory, glob pattern, URL or Hugging Face Hub repository."""
    name: NonEmptyStr | None = None
    """Select a configuration (subset) of a Hub dataset, or a subdirectory of `path`."""
    split: NonEmptyStr | None = None
    """Select a split or a slice of one, such as `train[:10%]`. The default is `train`, or `test` in `test_datasets`."""
    data_files: tuple[NonEmptyStr, ...] | NonEmptyStr | None = None
    """Read only these files or glob patterns within `path`."""
    revision: NonEmptyStr | None = None
    """Read this branch, tag or commit of a Hub dataset."""
    ds_type: Literal["json", "csv", "parquet", "arrow", "text"] | None = None
    """Set the file format for files whose extensions do not identify it."""
    encoding: NonEmptyStr | None = None
    """Decode text files with this encoding, such as `cp1252` or `utf-16`. The default is UTF-8."""
    column_names: tuple[NonEmptyStr, ...] = ()
    """Use these column names for a table that has no header row."""
    sheet_name: NonEmptyStr | None = None
    """Read this worksheet of a workbook that has several."""
    sample_by: Literal["line", "paragraph", "document"] | None = None
    """Split a text file into one row per line, per paragraph (delimited by blank lines) or per file. The default is
    `line`."""
    weight: Annotated[Number, Field(gt=0, le=1000)] = 1
    """Each epoch includes the dataset this many times, so 0.5 includes half of it. For a streamed dataset, the weight
    sets its share of the tokens."""
    type: FormatName | FieldMapping | None = None
    """Name the row format, or give a field mapping. By default, the format is detected from the first row."""

    field: NonEmptyStr | None = None
    """This field holds the raw text. The default is `text`."""
    text_column: NonEmptyStr | None = None
    """This is an alias of `field`."""
    ignored_fields: tuple[NonEmptyStr, ...] = ()
    """Remove these fields from each row before it is parsed, such as a `history` column that is not a chat history."""
    field_messages: NonEmptyStr | None = None
    """This field holds the list of messages. The default is `messages` or `conversations`."""
    field_chosen: NonEmptyStr | None = None
    """With `rl`, this field holds the chosen completion. The default is `chosen`."""
    field_rejected: NonEmptyStr | None = None
    """With `rl`, this field holds the rejected completion. The default is `rejected`."""
    field_tools: NonEmptyStr = "tools"
    """This field holds the tool definitions of a conversation."""
    field_system: NonEmptyStr = "system"
    """This field holds a system prompt that is stored outside the list of messages."""
    field_thinking: NonEmptyStr | None = None
    """This message field holds the reasoning trace. The default is `reasoning_content`, `thinking` or `reasoning`."""
    drop_system_message: bool = False
    """Remove the system message at the start of each conversation."""
    message_property_mappings: dict[NonEmptyStr, NonEmptyStr] = Field(default_factory=dict)
    """Map `role`, `content` and the other message properties to their names in the dataset, as in `{role: speaker}`."""
    message_field_role: NonEmptyStr | None = None
    """This is shorthand for `message_property_mappings: {role: ...}`."""
    message_field_content: NonEmptyStr | None = None
    """This is shorthand for `message_property_mappings: {content: ...}`."""
    message_field_training: NonEmptyStr | None = None
    """This message field holds 1 or 0 to include the message in the loss or exclude it, overriding `roles_to_train`.
    The default is `weight`, `train` or `training`."""
    message_field_training_detail: NonEmptyStr | None = None
    """This message field lists the character ranges of the content that are included in the loss. The default is
    `train_detail`."""
    roles: dict[NonEmptyStr, tuple[NonEmptyStr, ...]] = Field(default_factory=dict)
    """Map each standard role to its other names in the dataset, as in `{assistant: [agent]}`."""
    roles_to_train: tuple[NonEmptyStr, ...] = ("assistant",)
    """The loss is computed on the messages of these roles."""
    train_on_eos: TerminatorRule = "turn"
    """Select the end-of-turn tokens that are included in the loss: `turn` for that of each trained turn, `all` for
    every one, `last` for that of the last trained turn, or `none`."""
    train_on_eot: TerminatorRule | None = None
    """Override `train_on_eos` for end-of-turn tokens other than the tokenizer's EOS token."""

    @model_validator(mode="before")
    @classmethod
    def _reject_sharegpt(cls, mapping: object) -> object:
        if isinstance(mapping, dict) and str(mapping.get("type")).startswith("sharegpt"):
            hint = "Set that, and a chat_template: packtrain does not have FastChat's conversation templates."
            raise InvalidKeyError("type", f"ShareGPT rows are read by type: chat_template. {hint}")
        return mapping

    @property
    def has_chat_mapping(self) -> bool:
        return isinstance(self.type, FieldMapping) and self.type.as_chat

    @property
    def can_contain_chats(self) -> bool:
        return self.has_chat_mapping or self.type in (None, "chat_template", "prompt_completion")

    @field_validator("split")
    @classmethod
    def _validate_split(cls, split: str | None) -> str | None:
        if split is not None:
            parse_split(split)
        return split

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("should be a text encoding, such as cp1252 or utf-16") from None
        return encoding

    @field_validator("column_names")
    @classmethod
    def _reject_duplicate_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len({name.strip().casefold() for name in names}) < len(names):
            raise ValueError("should have no duplicate names")
        return names

    @model_validator(mode="after")
    def _validate_text_field(self) -> Self:
        if self.field and self.text_column and self.field != self.text_column:
            raise InvalidKeyError("text_column", "field and text_column are aliases with different values. Keep one.")
        return self


class DataConfig(ChatTemplateConfig):
    """The top-level keys that determine the tokenized examples."""

    base_model: NonEmptyStr
    """Fine-tune this model, given as a Hugging Face Hub id or a local directory."""
    revision_of_model: NonEmptyStr | None = None
    """Load this branch, tag or commit of the Hub model. By default, a resumed run uses the commit that it started
    with."""
    trust_remote_code: bool = False
    """Run the code in the model's repository if transformers has no implementation of the model."""
    tokenizer_config: NonEmptyStr | None = None
    """Load the tokenizer from this Hub id or directory. The default is `base_model`."""
    tokenizer_legacy: bool | None = None
    """Enable the legacy behavior of the Llama tokenizer, which also adds a space after special tokens. By default, the
    tokenizer's own setting applies."""
    tokenizer_use_mistral_common: bool = False
    """Take the vocabulary and the chat template from the model's `tekken.json`, as mistral-common does."""
    special_tokens: SpecialTokens = SpecialTokens()
    """Set the tokenizer's special tokens. Tokens that are not in the vocabulary are added, and their embeddings are
    trained."""
    tokens: tuple[NonEmptyStr, ...] = ()
    """Add these regular tokens to the vocabulary, and train their embeddings."""
    added_tokens_overrides: dict[Annotated[Integer, Field(ge=0)], NonEmptyStr] = Field(default_factory=dict)
    """Rename reserved tokens by id, as in `{128011: <think>}`. Their embeddings are trained even with an adapter."""
    datasets: tuple[DatasetConfig, ...] = ()
    """Train on this list of datasets."""
    pretraining_dataset: tuple[DatasetConfig, ...] = ()
    """Stream this training data, instead of loading `datasets`. The value is a list of datasets or a single path."""
    streaming: bool = False
    """Stream `datasets`, reading only as much as `max_steps` or `max_tokens` requires."""
    test_datasets: tuple[DatasetConfig, ...] = ()
    """Evaluate on this list of datasets. The loss is reported separately for each one."""
    dataset_exact_deduplication: bool | None = None
    """By default, no prompt that occurs in `test_datasets` or in the validation split is trained on. `true` also
    removes duplicate training examples. `false` removes nothing, and selects the validation split by example instead of
    by prompt."""
    sequence_len: Annotated[Integer, Field(ge=3)] = 512
    """This is the maximum length in tokens of an example, of each side of a preference pair, and of a packed row. If it
    is unset, the default is raised to fit the longest example, up to the model's context length."""
    excess_length_strategy: Literal["drop", "truncate", "raise"] | None = None
    """Select how an example longer than `sequence_len` is handled. By default, it is dropped, but dropping more than
    10% of a dataset's rows or supervised tokens is an error."""
    min_sample_len: Annotated[Integer, Field(ge=0)] = 0
    """Drop supervised examples that have fewer tokens than this, and report their count."""
    default_system_message: NonEmptyStr | None = None
    """Add this system message to conversations that have none. The saved chat template also adds it."""
    train_on_inputs: bool = False
    """Compute the loss on prompt tokens as well as on completion tokens."""
    eot_tokens: tuple[NonEmptyStr, ...] = ()
    """These tokens end a turn. Set them if the ones that are detected from the chat template are wrong."""
    chat_template_kwargs: dict[NonEmptyStr, bool | int | float | str] = Field(default_factory=dict)
    """Pass these variables, such as `enable_thinking`, to the chat template."""
    chat_template_date: date = date(2026, 1, 1)
    """The chat template renders this date as the current date. It is fixed so that tokenization does not depend on the
    clock."""
    max_bad_rows: Annotated[Integer, Field(ge=0)] = 0
    """Skip up to this many malformed rows in each dataset, and report their count."""
    val_set_size: Annotated[Number, Field(ge=0)] = 0
    """Hold out this much of the training data as the validation split. A value below 1 is a fraction, and any other
    value is a number of examples."""
    dataset_prepared_path: NonEmptyStr = "last_run_prepared"
    """Tokenized datasets are cached in this directory."""
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 42
    """This random seed determines the validation split, the order of examples, the adapter's initial weights and
    dropout."""

    _has_legacy_rows: bool = PrivateAttr(default=False)

    @property
    def has_legacy_rows(self) -> bool:
        """Whether rows are tokenized as in the releases whose runs recorded no data recipe."""
        return self._has_legacy_rows

    def copy_with_legacy_rows(self) -> Self:
        """Return a copy with `has_legacy_rows` set, for the data of a run that recorded no data recipe."""
        config = self.model_copy()
        config._has_legacy_rows = True
        return config

    @field_validator("base_model", "tokenizer_config", "lora_model_dir", check_fields=False)
    @classmethod
    def _expand_home(cls, name: str | None) -> str | None:
        return str(Path(name).expanduser()) if name and name.startswith("~") else name

    @field_validator("pretraining_dataset", mode="before")
    @classmethod
    def _wrap_dataset_path(cls, value: object) -> object:
        return [{"path": value}] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_training_data(self) -> Self:
        if bool(self.datasets) == bool(self.pretraining_dataset):
            raise InvalidKeyError("datasets", 'set exactly one of "datasets" and "pretraining_dataset".')
        return self

    @model_validator(mode="after")
    def _validate_template_name(self) -> Self:
        """Reject a `chat_template` that resembles a built-in name, as a likely misspelling.

        A later version of a family, such as `llama4`, is not a misspelling. Names that are not built in are checked
        later, against the model's own template.
        """
        template_configs: list[tuple[KeyPath, ChatTemplateConfig]] = [((), self), *self.index_datasets().items()]
        for path, template_config in template_configs:
            name = (template_config.chat_template or "").removeprefix(TEMPLATE_FALLBACK_PREFIX)
            is_known = name in _TEMPLATE_NAMES or re.fullmatch(r"(llama\d|gemma\d|mistral_|phi[\d_])\w*", name)
            if not is_known and (matches := get_close_matches(name.lower(), _TEMPLATE_NAMES, 1, 0.8)):
                hint = "The model's own template is tokenizer_default."
                message = f'unknown chat_template "{name}". Did you mean "{matches[0]}"? {hint}'
                raise InvalidKeyError((*path, "chat_template"), message)
        return self

    def index_datasets(self) -> dict[tuple[str, int], DatasetConfig]:
        """Return every dataset by its key path in the config, such as `("test_datasets", 0)`."""
        return {(key, index): dataset for key in DATASET_LIST_KEYS for index, dataset in enumerate(getattr(self, key))}

    @property
    def training_datasets(self) -> tuple[DatasetConfig, ...]:
        return self.datasets or self.pretraining_dataset

    @property
    def all_datasets(self) -> tuple[DatasetConfig, ...]:
        return (*self.training_datasets, *self.test_datasets)

    @property
    def is_streaming(self) -> bool:
        return self.streaming or bool(self.pretraining_dataset)

    @model_validator(mode="after")
    def _validate_val_set_size(self) -> Self:
        if self.val_set_size > 1 and self.val_set_size % 1:
            raise InvalidKeyError("val_set_size", "val_set_size should be a fraction below 1 or an integer.")
        return self
