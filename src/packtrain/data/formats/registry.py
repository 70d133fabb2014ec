"""Maps a dataset's `type` to its row format."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from packtrain.config.schema.data import DataConfig, DatasetConfig, FieldMapping
from packtrain.data.chat.messages import is_chat
from packtrain.data.formats.base import FormatKind, RowFormat
from packtrain.data.formats.chat import ChatFormat
from packtrain.data.formats.chat_variants import ChatCompletionFormat, FieldMappingChatFormat
from packtrain.data.formats.instruction_types import INSTRUCTION_TYPES, InstructionFormat, InstructionType
from packtrain.data.formats.pretokenized import PretokenizedFormat
from packtrain.data.formats.row_fields import TOOL_FIELDS
from packtrain.data.formats.text import AlpacaFormat, FieldMappingFormat, InputOutputFormat, TextFormat
from packtrain.data.readers.rows import RawRow, normalize_key
from packtrain.data.tokenization.tokenizer import ModelTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_PROMPT_COMPLETION_MAPPING = FieldMapping(field_instruction="prompt", field_output="completion", format="{instruction}")


class FormatContext(NamedTuple):
    """The values from which a format is constructed."""

    config: DataConfig
    dataset: DatasetConfig
    model_tokenizer: ModelTokenizer
    first_row_fields: Mapping[str, object]
    """The values of the first row, by normalized field name."""

    @property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        """The tokenizer, which is loaded only if a format asks for it."""
        return self.model_tokenizer.hf_tokenizer

    @property
    def has_tools(self) -> bool:
        return any(map(self.first_row_fields.get, (self.dataset.field_tools, *TOOL_FIELDS)))


type FormatFactory = Callable[[FormatContext], RowFormat]


def _create_prompt_completion_format(context: FormatContext) -> RowFormat:
    if is_chat(context.first_row_fields.get("prompt")):
        return ChatCompletionFormat(context.config, context.dataset, context.tokenizer, context.has_tools)
    return FieldMappingFormat(
        _PROMPT_COMPLETION_MAPPING, context.config, context.tokenizer, FormatKind.PROMPT_COMPLETION
    )


def _create_instruction_factory(instruction_type: InstructionType) -> FormatFactory:
    return lambda context: InstructionFormat(instruction_type, context.config, context.tokenizer)


# Every `type` of supervised data. "input_ids" is only ever detected; a config cannot name it.
FACTORY_BY_TYPE: dict[str, FormatFactory] = {
    "alpaca": lambda context: AlpacaFormat(FormatKind.ALPACA, context.config, context.tokenizer),
    "alpaca:chat": lambda context: AlpacaFormat(FormatKind.ALPACA_CHAT, context.config, context.tokenizer),
    "chat_template": lambda context: ChatFormat(context.config, context.dataset, context.tokenizer, context.has_tools),
    "completion": lambda context: TextFormat(context.dataset),
    "input_ids": lambda context: PretokenizedFormat(),
    "input_output": lambda context: InputOutputFormat(context.config.train_on_inputs),
    "pretrain": lambda context: TextFormat(context.dataset),
    "prompt_completion": _create_prompt_completion_format,
    **{name: _create_instruction_factory(instruction_type) for name, instruction_type in INSTRUCTION_TYPES.items()},
}


def create_format(
    dataset_type: str | FieldMapping,
    config: DataConfig,
    dataset: DatasetConfig,
    tokenizer: ModelTokenizer,
    first_row: RawRow,
) -> RowFormat:
    """Return the format for `dataset_type`, which is the configured or detected `type` of `dataset`."""
    if isinstance(dataset_type, FieldMapping):
        mapping_format = FieldMappingFormat(dataset_type, config, tokenizer.hf_tokenizer)
        if dataset_type.as_chat:
            return FieldMappingChatFormat(mapping_format, config, dataset, tokenizer.hf_tokenizer)
        return mapping_format
    fields = {normalize_key(key): value for key, value in first_row.items()} if isinstance(first_row, dict) else {}
    return FACTORY_BY_TYPE[dataset_type](FormatContext(config, dataset, tokenizer, fields))
