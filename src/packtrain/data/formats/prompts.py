"""Turns a question into tokens in the format that a run was trained in, and writes that format as a chat template."""

import re
from collections.abc import Sequence
from typing import Any

from packtrain.config.schema.data import DatasetConfig, FieldMapping
from packtrain.config.schema.root import Config
from packtrain.data.chat.message_content import Message
from packtrain.data.chat.messages import MESSAGE_FIELDS, is_chat
from packtrain.data.chat.template import add_template_defaults, to_jinja_literal
from packtrain.data.formats.annotations import TextSegment, TextSegments
from packtrain.data.formats.base import FormatKind, get_format_kind
from packtrain.data.formats.chat import ChatFormat
from packtrain.data.formats.chat_variants import FieldMappingChatFormat
from packtrain.data.formats.instruction_types import INSTRUCTION_TYPES
from packtrain.data.formats.prompt_template import (
    QUESTION_PLACEHOLDER,
    SYSTEM_PLACEHOLDER,
    add_prompt,
    get_question_field,
    update_named_templates,
)
from packtrain.data.formats.row_fields import require_object
from packtrain.data.formats.text import AlpacaFormat, FieldMappingFormat
from packtrain.data.prepared import PreparedData
from packtrain.data.readers.rows import BadRowError, RawRow, get_field, get_text_field, has_field
from packtrain.data.tokenization.encoder import ExampleEncoder
from packtrain.data.tokenization.tokenizer import ModelTokenizer


def build_saved_template(config: Config, data: PreparedData) -> str | dict[str, str] | None:
    """Return the chat template that prompts a model in the format in which `data` trains it."""
    current_template = data.tokenizer.hf_tokenizer.chat_template
    for dataset, cached_dataset in zip(config.training_datasets, data.cached_datasets, strict=False):
        if source := cached_dataset.store.metadata.get("chat_template"):
            return update_named_templates(current_template, add_prompt(source, dataset))
    dataset = config.training_datasets[0]
    format_name = data.describe_datasets()[0]["format"]
    kind = get_format_kind(format_name)
    if prompt_builder := _find_text_prompt_builder(config, dataset, data.tokenizer, kind):
        return prompt_builder.template
    if kind is FormatKind.PROMPT_COMPLETION and not _has_rendered_prompt(data):
        return create_prompt_builder(config, dataset, data.tokenizer, format_name).template
    return update_named_templates(current_template, data.chat_template) if data.chat_template else current_template


def _has_rendered_prompt(data: PreparedData) -> bool:
    """Return whether the first example contains added tokens, which shows that a chat template has rendered it."""
    added_token_ids = data.tokenizer.hf_tokenizer.added_tokens_decoder.keys()
    branch = data.cached_datasets[0].store.get_example(0)[0]
    # The first token may be BOS, and the last is EOS.
    return not added_token_ids.isdisjoint(branch.ids[1:-1].tolist())


def create_prompt_builder(
    config: Config, dataset: DatasetConfig, tokenizer: ModelTokenizer, format_name: str
) -> "ChatPromptBuilder | TextPromptBuilder":
    """Return the prompt builder for a model that was trained on `dataset`.

    `format_name` is the stored name of its format or, for a model without run.json, the `type` in the config.
    """
    instruction_type = INSTRUCTION_TYPES.get(format_name)
    kind = instruction_type.kind if instruction_type else get_format_kind(format_name)
    if prompt_builder := _find_text_prompt_builder(config, dataset, tokenizer, kind):
        return prompt_builder
    uses_bare_prompt = kind in (FormatKind.RAW_TEXT, FormatKind.PROMPT_COMPLETION)
    if kind is FormatKind.CHAT or (not uses_bare_prompt and tokenizer.hf_tokenizer.chat_template):
        return ChatPromptBuilder(config, dataset, tokenizer)
    identity_format = FieldMappingFormat(FieldMapping(field_instruction="prompt", format="{instruction}"))
    return TextPromptBuilder(tokenizer, identity_format, "prompt", is_instruction=kind is FormatKind.PROMPT_COMPLETION)


def _find_text_prompt_builder(
    config: Config, dataset: DatasetConfig, tokenizer: ModelTokenizer, kind: FormatKind | None
) -> "TextPromptBuilder | None":
    """Return a builder if the format wraps each question in a text prompt of its own, and otherwise None."""
    mapping = dataset.type
    if isinstance(mapping, FieldMapping) and kind is not FormatKind.CHAT:
        if config.rl or mapping.get_objective_keys(is_preference=True):
            # This supervised mapping gives the same prompt as the preference mapping.
            supervised_keys = {
                "format": mapping.prompt_format.replace("{prompt}", "{instruction}"),
                "field_instruction": mapping.field_prompt or "prompt",
                "system_format": "",
            }
            mapping = mapping.model_copy(update=supervised_keys)
        mapping_format = FieldMappingFormat(mapping, config, tokenizer.hf_tokenizer)
        question_field = get_question_field(mapping_format)
        return TextPromptBuilder(tokenizer, mapping_format, question_field, mapping.field_output, mapping.field_system)
    if kind in (FormatKind.ALPACA, FormatKind.ALPACA_CHAT):
        return TextPromptBuilder(tokenizer, AlpacaFormat(kind, config, tokenizer.hf_tokenizer), "instruction")
    return None


class ChatPromptBuilder:
    """Builds inference prompts with the chat template that `dataset` is trained with."""

    def __init__(self, config: Config, dataset: DatasetConfig, tokenizer: ModelTokenizer) -> None:
        self.tokenizer = tokenizer.hf_tokenizer
        self.encoder = ExampleEncoder(tokenizer)
        self.mapping_chat_format: FieldMappingChatFormat | None = None
        """The format of rows with mapped fields, whose messages already contain the mapping's prompt."""
        if isinstance(dataset.type, FieldMapping) and dataset.type.as_chat:
            mapping_format = FieldMappingFormat(dataset.type)
            self.mapping_chat_format = FieldMappingChatFormat(mapping_format, config, dataset, self.tokenizer)
        self.chat_format = self._build_chat_format(config, dataset, with_tools=False)
        self.tool_chat_format = self._build_chat_format(config, dataset, with_tools=True)
        source = add_template_defaults(self.chat_format.template.source, config.chat_template_kwargs)
        self.template = update_named_templates(self.tokenizer.chat_template, source)
        self.supports_multi_turn = self.chat_format.capabilities.supports_multi_turn
        terminator = self.chat_format.capabilities.terminator or self.chat_format.capabilities.fallback_terminator
        self.stop_strings = [terminator] if terminator else []

    def _build_chat_format(self, config: Config, dataset: DatasetConfig, with_tools: bool) -> ChatFormat:
        """Return the format whose template applies the prompt of `dataset`, as the saved one does."""
        chat_format = ChatFormat(config, dataset, self.tokenizer, with_tools)
        if (source := add_prompt(chat_format.template.source, dataset)) == chat_format.template.source:
            return chat_format
        overrides = {"type": "chat_template", "chat_template": None, "chat_template_jinja": source}
        return ChatFormat(config, dataset.model_copy(update=overrides), self.tokenizer)

    def render_prompt(self, messages: Sequence[Message]) -> str:
        """Return the text of the prompt for the next reply after `messages`."""
        return self._render_row(self._remap_message_keys(messages))

    def encode_prompt(self, row: object, system: str | None = None) -> list[int]:
        """Return the token ids of the prompt in `row`, with `system` as the default system prompt.

        `row` is a list of messages, or an object with messages, a `prompt` or the mapped fields. Replies at the end of
        the messages are omitted.
        """
        if isinstance(row, list):
            return self.encoder.encode_text(self._render_row(self._remap_message_keys(row), system))
        row = require_object(row)
        reader = self.chat_format.reader
        if self.mapping_chat_format and get_field(row, reader.messages_field) is None:
            mapped_row = _fill_question(self.mapping_chat_format.mapping_format, row, system)
            chat = self.mapping_chat_format.read_prompt(mapped_row)
            return self.encoder.encode_text(self.mapping_chat_format.render_prompt(chat))
        if not has_field(row, *reader.fields):
            if (prompt := get_field(row, "prompt")) in (None, "", []):
                raise BadRowError(f'the row needs a "prompt" that is not empty, or "{reader.messages_field}".')
            messages = prompt if is_chat(prompt) else [reader.build_message("user", get_text_field(row, "prompt"))]
            row = {**row, reader.messages_field: messages}
        return self.encoder.encode_text(self._render_row(row, system))

    def _remap_message_keys(self, messages: Sequence[Message]) -> list[Message]:
        """Return `messages` under the dataset's own keys, if each has only `role` and `content`."""
        if not _is_plain_chat(messages):
            return [*messages]
        return [self.chat_format.reader.build_message(message["role"], message["content"]) for message in messages]

    def _render_row(self, row: RawRow, system: str | None = None) -> str:
        chat = self.chat_format.reader.read_chat(row)
        while chat.messages and chat.messages[-1]["role"] == "assistant":
            chat.messages.pop()
        if not chat.messages:
            raise BadRowError("there is no message to answer.")
        if not self.supports_multi_turn:
            chat.messages[:-1] = [message for message in chat.messages[:-1] if message["role"] == "system"]
        if system and chat.messages[0]["role"] != "system":
            chat.messages.insert(0, {"role": "system", "content": system})
        chat_format = self.tool_chat_format if chat.tools else self.chat_format
        return chat_format.render_prompt(chat)


def _is_plain_chat(messages: Sequence[object]) -> bool:
    return all(isinstance(message, dict) and message.keys() == {"role", "content"} for message in messages)


def _fill_question(mapping_format: FieldMappingFormat, row: dict[str, Any], system: str | None) -> dict[str, Any]:
    """Return `row` with its `prompt`, and the default `system`, in the fields of the mapping."""
    question_field = get_question_field(mapping_format)
    system_field = mapping_format.mapping.field_system
    fields = {
        question_field: get_text_field(row, question_field, "prompt", required=True),
        system_field: get_text_field(row, system_field) or system,
    }
    return {**row, **fields}


class TextPromptBuilder:
    """Builds inference prompts in `row_format`, a text format of one question and one answer."""

    supports_multi_turn = False

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        row_format: AlpacaFormat | FieldMappingFormat,
        question_field: str,
        answer_field: str = "output",
        system_field: str = "system",
        is_instruction: bool = True,
    ) -> None:
        self.tokenizer = tokenizer.hf_tokenizer
        self.encoder = ExampleEncoder(tokenizer)
        self.row_format = row_format
        self.question_field = question_field
        self.answer_field = answer_field
        self.system_field = system_field
        self.stop_strings: list[str] = []
        # Training on raw text teaches no prompt format, so the model keeps its own template.
        self.template = self._build_chat_template() if is_instruction else None

    def render_prompt(self, messages: Sequence[Message]) -> str:
        """Return the text of the prompt for the last user message in `messages`."""
        bos_token = "" if self.encoder.bos_token_id is None else self.tokenizer.bos_token
        return bos_token + "".join(text or self.tokenizer.eos_token for text, _ in self._build_segments(list(messages)))

    def encode_prompt(self, row: object, system: str | None = None) -> list[int]:
        """Return the token ids of the prompt in `row`, with `system` as the default system prompt.

        `row` is a list of messages, or an object with messages, a `prompt` or the fields of a training row.
        """
        parsed = TextSegments(self._build_segments(row, system), add_special_tokens=False)
        encode_texts = self.encoder.create_encoding_task(self.encoder.extract_texts(parsed), return_offsets=False)
        (branch,) = self.encoder.build_sequences(parsed, iter(encode_texts()))
        ids = branch.ids.tolist()
        bos_token_id = self.encoder.bos_token_id
        return ids if bos_token_id is None or bos_token_id in ids[:1] else [bos_token_id, *ids]

    def _build_segments(self, row: object, system: str | None = None) -> list[TextSegment]:
        """Return the segments that precede the answer when `row` is parsed as a training row."""
        if isinstance(row, list):
            messages = row
        else:
            messages = next(filter(None, (get_field(row, key) for key in MESSAGE_FIELDS)), [])
        if messages:
            if not all(isinstance(message, dict) and {"role", "content"} <= message.keys() for message in messages):
                raise BadRowError('each message needs a "role" and a "content".')
            last_content_by_role = {message["role"]: message["content"] for message in messages}
            row = {
                self.question_field: last_content_by_role.get("user"),
                self.system_field: last_content_by_role.get("system"),
            }
        else:
            row = require_object(row)
            if not has_field(row, self.question_field) and has_field(row, "prompt"):
                row = {**row, self.question_field: get_field(row, "prompt")}
        extra_fields = {self.system_field: get_text_field(row, self.system_field) or system, self.answer_field: "-"}
        return self.row_format.parse_row({**row, **extra_fields}).segments[:-1]

    def _build_chat_template(self) -> str:
        """Return a Jinja chat template that renders the same prompt as `render_prompt`."""

        def build_expression(*messages: tuple[str, str]) -> str:
            variables = {SYSTEM_PLACEHOLDER: "messages[0]['content']", QUESTION_PLACEHOLDER: "question"}
            text = self.render_prompt([{"role": role, "content": content} for role, content in messages])
            return " + ".join(
                variables.get(part) or to_jinja_literal(part)
                for part in re.split(f"([{SYSTEM_PLACEHOLDER}{QUESTION_PLACEHOLDER}])", text)
            )

        return (
            "{%- set question = (messages | selectattr('role', 'equalto', 'user') | list)[-1]['content'] -%}\n"
            "{%- if messages[0]['role'] == 'system' -%}\n"
            f"  {{{{- {build_expression(('system', SYSTEM_PLACEHOLDER), ('user', QUESTION_PLACEHOLDER))} -}}}}\n"
            "{%- else -%}\n"
            f"  {{{{- {build_expression(('user', QUESTION_PLACEHOLDER))} -}}}}\n"
            "{%- endif -%}\n"
            "{%- if messages[-1]['role'] == 'assistant' -%}\n"
            "  {{- messages[-1]['content'] + eos_token -}}\n"
            "{%- endif -%}\n"
        )
