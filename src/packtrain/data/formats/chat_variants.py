"""The chat formats whose rows are not one list of messages, and the raw text format whose rows are."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, override

from packtrain.config.schema.data import DataConfig, DatasetConfig
from packtrain.data.chat.message_content import Message
from packtrain.data.chat.messages import Chat, ChatReader
from packtrain.data.formats.annotations import TextSegments
from packtrain.data.formats.base import NOTHING_TO_TRAIN_REASON, FormatKind, RowFormat
from packtrain.data.formats.chat import ChatFormat
from packtrain.data.formats.row_fields import (
    TEMPLATE_FIELDS,
    TOOL_FIELDS,
    exclude_names,
    require_object,
    select_fields,
)
from packtrain.data.formats.text import FieldMappingFormat
from packtrain.data.partitions import DataPartition
from packtrain.data.readers.json import parse_list
from packtrain.data.readers.rows import BadRowError, RawRow, UntrainableRowError, get_field

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_SAMPLED_ROW_COUNT = 200


class FieldMappingChatFormat(ChatFormat):
    """A field mapping with `as_chat`: its prompt is the user's message, and its output is the reply."""

    def __init__(
        self,
        mapping_format: FieldMappingFormat,
        config: DataConfig,
        dataset: DatasetConfig,
        tokenizer: "PreTrainedTokenizerFast",
    ) -> None:
        super().__init__(config, dataset, tokenizer)
        self.mapping_format = mapping_format
        mapping_format.escaper = self.escaper
        chat_fields = (dataset.field_tools, *TOOL_FIELDS, *TEMPLATE_FIELDS)
        self._chat_fields = exclude_names(chat_fields, mapping_format.fields)
        self.fields = mapping_format.fields
        self.optional_fields = (*mapping_format.optional_fields, *self._chat_fields)
        self.expected_fields = mapping_format.expected_fields

    @override
    def read_chat(self, row: RawRow) -> Chat:
        return self._read_mapped_chat(require_object(row), with_output=True)

    def read_prompt(self, row: dict[str, Any]) -> Chat:
        """Return the chat in `row` without its reply."""
        return self._read_mapped_chat(row, with_output=False)

    def _read_mapped_chat(self, row: dict[str, Any], with_output: bool) -> Chat:
        messages = [self.reader.build_message(*turn) for turn in self.mapping_format.build_turns(row, with_output)]
        return self.reader.read_chat({**select_fields(row, self._chat_fields), self.reader.messages_field: messages})

    @override
    def _escape_message(self, message: Message) -> Message:
        # The mapping has already escaped the values in its prompts, and the tokens in its `format` must stay tokens.
        return super()._escape_message(message) if message["role"] == "assistant" else message


class ChatCompletionFormat(ChatFormat):
    """Rows whose `prompt` and `completion` are lists of messages. Only the completion is trained."""

    kind = FormatKind.PROMPT_COMPLETION

    def __init__(
        self, config: DataConfig, dataset: DatasetConfig, tokenizer: "PreTrainedTokenizerFast", with_tools: bool
    ) -> None:
        super().__init__(config, dataset, tokenizer, with_tools)
        self.fields = ("prompt", "completion", *self.fields)

    @override
    def read_chat(self, row: RawRow) -> Chat:
        row = require_object(row)
        raw_prompt = get_field(row, "prompt")
        prompt = parse_list(raw_prompt, "prompt")
        completion = get_field(row, "completion")
        if isinstance(completion, str):
            # In a table, both lists of messages are JSON text.
            is_serialized_list = isinstance(raw_prompt, str) and completion.startswith("[")
            if not is_serialized_list:
                completion = [self.reader.build_message("assistant", completion)]
        return self.reader.read_chat({**row, self.reader.messages_field: prompt}, parse_list(completion, "completion"))


class AssistantTextFormat(RowFormat):
    """ms-swift's pre-training rows, whose only message is the assistant's. It is raw text, and no template applies."""

    kind = FormatKind.RAW_TEXT

    def __init__(self, config: DataConfig, dataset: DatasetConfig) -> None:
        self.reader = ChatReader(config, dataset)
        self.fields = self.reader.fields

    @override
    def parse_row(self, row: RawRow) -> TextSegments:
        chat = self.read_chat(row)
        text = chat.messages[0]["content"]
        if not text.strip():
            raise UntrainableRowError("empty text")
        if not chat.train_flags[0]:
            raise UntrainableRowError(NOTHING_TO_TRAIN_REASON)
        return TextSegments([(text, True)], is_raw_text=True)

    def read_chat(self, row: RawRow) -> Chat:
        """Return the chat in `row`. Raise BadRowError unless it is one assistant message with only content."""
        chat = self.reader.read_chat(row)
        if [(message["role"], len(message)) for message in chat.messages] != [("assistant", 2)]:
            raise BadRowError("the first rows are raw text in one assistant message, but this row is not.")
        return chat


def detect_assistant_text_format(
    config: DataConfig, dataset: DatasetConfig, partitions: Sequence[DataPartition]
) -> AssistantTextFormat | None:
    """Return an `AssistantTextFormat` if it reads all the first rows of `partitions`, and otherwise None."""
    row_format = AssistantTextFormat(config, dataset)
    rows = (row for partition in partitions for _, row in partition.iter_rows() if not isinstance(row, Exception))
    try:
        for row in islice(rows, _SAMPLED_ROW_COUNT):
            row_format.read_chat(row)
    except BadRowError:
        return None
    if config.has_legacy_rows or dataset.field or dataset.text_column:
        return None
    return row_format
