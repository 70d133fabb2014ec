"""The preference formats: a prompt with a chosen and a rejected answer, or with one answer and its label."""

from abc import abstractmethod
from array import array
from typing import TYPE_CHECKING, Any, override

from packtrain.config.schema.data import DataConfig, FieldMapping
from packtrain.data.chat.message_content import normalize_tools
from packtrain.data.chat.messages import Chat, is_chat, mask_prompt
from packtrain.data.formats.annotations import (
    OverlongChat,
    ParsedExample,
    PreferenceExample,
    TextSegment,
    TextSegments,
    TokenizedSequence,
    count_common_prefix,
)
from packtrain.data.formats.base import (
    EMPTY_ANSWER_REASON,
    EMPTY_QUESTION_REASON,
    IDENTICAL_ANSWERS_REASON,
    FormatKind,
    PreferenceLayout,
    RowFormat,
)
from packtrain.data.formats.chat import ChatFormat
from packtrain.data.formats.pretokenized import read_token_ids
from packtrain.data.formats.row_fields import (
    SYSTEM_FIELDS,
    exclude_names,
    read_system_prompt,
    require_object,
    select_fields,
)
from packtrain.data.formats.text import AlpacaFormat
from packtrain.data.readers.json import parse_json, parse_list
from packtrain.data.readers.rows import (
    BadRowError,
    RawRow,
    UntrainableRowError,
    get_field,
    get_text_field,
    has_field,
    normalize_key,
    to_text,
)
from packtrain.data.tokenization.control_tokens import ControlTokenEscaper

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# This field holds a list of objects with an `answer` and its `rank`, where 1 is the best.
RANKED_ANSWERS_FIELD = "answers"
_LABEL_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_NO_PROMPT_MESSAGE = "the row has no prompt."


class PreferenceFormat(RowFormat):
    """Reads and validates a row's answers and label. A subclass joins each answer to the prompt.

    `answer_fields` names the chosen and the rejected answer, or one answer if there is a `label_field`.
    `other_fields` are the further fields that the subclass reads, in which None is skipped.
    """

    def __init__(
        self, answer_fields: tuple[str, ...], label_field: str | None, kind: FormatKind, *other_fields: str | None
    ) -> None:
        self.kind = kind
        self.preference_layout = PreferenceLayout.LABELED if label_field else PreferenceLayout.PAIRS
        self.answer_fields = answer_fields
        self.label_field = label_field
        self._required_fields = (*answer_fields, label_field) if label_field else answer_fields
        self.fields = (*self._required_fields, *filter(None, other_fields))

    @abstractmethod
    def build_completions(self, row: dict[str, Any], answers: list[Any]) -> list[ParsedExample]:
        """Return one branch for each of `answers`, in which only the answer is trained."""

    @override
    def parse_row(self, row: RawRow) -> PreferenceExample:
        row = require_object(row)
        answers = [get_field(row, name) for name in self.answer_fields]
        for name in self._required_fields:
            if not has_field(row, name):
                raise BadRowError(f'no field "{name}". The row has: {", ".join(map(str, row))}.')
        if self.answer_fields == (RANKED_ANSWERS_FIELD, RANKED_ANSWERS_FIELD):
            answers = _select_best_and_worst(answers[0])
        is_desirable = _LABEL_VALUES.get(normalize_key(get_field(row, self.label_field))) if self.label_field else True
        if is_desirable is None:
            raise BadRowError(f'"{self.label_field}" should be true or false.')
        if any(answer in (None, []) or (isinstance(answer, str) and not answer.strip()) for answer in answers):
            raise UntrainableRowError(EMPTY_ANSWER_REASON)
        if answers[1:] == answers[:1]:
            raise UntrainableRowError(IDENTICAL_ANSWERS_REASON)
        return PreferenceExample(self.build_completions(row, answers), is_desirable)


def _select_best_and_worst(raw_answers: object) -> list[Any]:
    answers = parse_list(raw_answers, RANKED_ANSWERS_FIELD)
    if not all(
        isinstance(entry, dict) and "answer" in entry and type(entry.get("rank")) in (int, float) for entry in answers
    ):
        raise BadRowError(f'each entry of "{RANKED_ANSWERS_FIELD}" needs an "answer" and a numeric "rank".')
    ranked = sorted(answers, key=lambda entry: entry["rank"])
    if not ranked or ranked[0]["rank"] == ranked[-1]["rank"]:
        raise UntrainableRowError("equally ranked answers")
    return [ranked[0]["answer"], ranked[-1]["answer"]]


class PretokenizedPreferenceFormat(PreferenceFormat):
    """Rows of `prompt_ids` and the token ids of each answer."""

    def __init__(self, answer_fields: tuple[str, ...], label_field: str | None) -> None:
        super().__init__(answer_fields, label_field, FormatKind.PRETOKENIZED, "prompt_ids")

    @override
    def build_completions(self, row: dict[str, Any], answers: list[Any]) -> list[ParsedExample]:
        prompt_ids = read_token_ids(row, "prompt_ids").tolist()
        completions: list[ParsedExample] = []
        for name in self.answer_fields:
            answer_ids = read_token_ids(row, name).tolist()
            loss_mask = bytearray(len(prompt_ids)) + b"\1" * len(answer_ids)
            completions.append(TokenizedSequence(array("i", prompt_ids + answer_ids), loss_mask))
        return completions


class AlpacaPreferenceFormat(PreferenceFormat):
    """Alpaca rows in which each answer takes the place of `output`."""

    def __init__(self, answer_fields: tuple[str, ...], label_field: str | None, alpaca_format: AlpacaFormat) -> None:
        super().__init__(answer_fields, label_field, alpaca_format.kind, "instruction", "input", "system", "history")
        self.alpaca_format = alpaca_format
        self.optional_fields = alpaca_format.optional_fields

    @override
    def get_notices(self) -> list[str]:
        return self.alpaca_format.get_notices()

    @override
    def build_completions(self, row: dict[str, Any], answers: list[Any]) -> list[ParsedExample]:
        completions: list[ParsedExample] = []
        for answer in answers:
            *prompt_segments, answer_segment = self.alpaca_format.parse_row({**row, "output": answer}).segments
            # The answers in the history belong to the prompt.
            masked_segments: list[TextSegment] = [(text, False) for text, _ in prompt_segments]
            completions.append(TextSegments([*masked_segments, answer_segment]))
        return completions


class TextPreferenceFormat(PreferenceFormat):
    """A plain text prompt and answers, in the formats of `mapping`.

    Without a `prompt_field`, the prompt is the common prefix of the two answers.
    """

    def __init__(
        self,
        answer_fields: tuple[str, ...],
        label_field: str | None,
        prompt_field: str | None,
        mapping: FieldMapping,
        config: DataConfig,
        tokenizer: "PreTrainedTokenizerFast",
    ) -> None:
        has_system_placeholder = "{system}" in mapping.prompt_format
        system_field = mapping.field_system if has_system_placeholder else None
        super().__init__(answer_fields, label_field, FormatKind.PROMPT_COMPLETION, prompt_field, system_field)
        self.prompt_field = prompt_field
        self.mapping = mapping
        self.is_legacy = config.has_legacy_rows
        self.optional_fields = exclude_names(SYSTEM_FIELDS, self.fields) if has_system_placeholder else ()
        # A format that adds nothing to the prompt takes already rendered text, whose control tokens are intended.
        self.escaper = None if mapping.prompt_format == "{prompt}" else ControlTokenEscaper(tokenizer, config)

    @override
    def get_notices(self) -> list[str]:
        return self.escaper.get_notices() if self.escaper else []

    @override
    def build_completions(self, row: dict[str, Any], answers: list[Any]) -> list[ParsedExample]:
        mapping = self.mapping
        texts = list(map(to_text, answers, self.answer_fields))
        if self.prompt_field:
            prompt = get_text_field(row, self.prompt_field, required=True)
            if not prompt.strip() and not self.is_legacy:
                raise UntrainableRowError(EMPTY_QUESTION_REASON)
        else:
            # The answers begin with their prompt. Its last space belongs to the word that follows it.
            common_prefix = texts[0][: count_common_prefix(*texts)] if len(texts) > 1 else ""
            prompt = common_prefix[: max(common_prefix.rfind(" "), common_prefix.rfind("\n") + 1, 0)]
            texts = [text[len(prompt) :] for text in texts]
        if not prompt:
            raise BadRowError(_NO_PROMPT_MESSAGE)
        system = get_text_field(row, mapping.field_system)
        system = system or read_system_prompt(select_fields(row, self.optional_fields))
        if self.escaper:
            prompt = self.escaper.escape_text(prompt)
            system = self.escaper.escape_text(system)
            texts = list(map(self.escaper.escape_output, texts))
        prompt = mapping.prompt_format.format(prompt=prompt, system=system or mapping.system_prompt)
        if self.label_field:
            texts = [mapping.completion_format.format(completion=texts[0])]
        else:
            texts = [mapping.chosen_format.format(chosen=texts[0]), mapping.rejected_format.format(rejected=texts[1])]
        return [TextSegments([(prompt, False), (text, True)], strip_prefix_space=True) for text in texts]


class ChatPreferenceFormat(PreferenceFormat):
    """A prompt and answers that `chat_format` renders. An answer is text, messages, or a complete conversation."""

    def __init__(
        self, answer_fields: tuple[str, ...], label_field: str | None, prompt_field: str | None, chat_format: ChatFormat
    ) -> None:
        dataset = chat_format.dataset
        super().__init__(
            answer_fields, label_field, chat_format.kind, prompt_field, dataset.field_tools, dataset.field_system
        )
        self.prompt_field = prompt_field
        self.chat_format = chat_format
        self.reader = chat_format.reader
        # A field that holds the prompt or an answer is not read a second time, as a history for example.
        self.reader.optional_fields = exclude_names(chat_format.optional_fields, self.fields)
        self.optional_fields = (*self.reader.optional_fields, "rejected_tools")

    @override
    def build_completions(self, row: dict[str, Any], answers: list[Any]) -> list[ParsedExample]:
        prompt = get_field(row, self.prompt_field) if self.prompt_field else []
        if isinstance(prompt, dict) and "messages" in prompt:
            # OpenAI's layout holds the tools beside the messages.
            row = {**row, **prompt}
            prompt = prompt["messages"]
        elif self.prompt_field == "instruction" and (context := get_text_field(row, "input")):
            prompt = f"{prompt or ''}\n{context}"
        replies = [self._parse_messages(answer, "assistant") for answer in answers]
        is_assistant_first = list(map(self._is_assistant_first, replies))
        if all(is_assistant_first):
            if self.prompt_field and prompt in (None, "") and not self.reader.is_legacy:
                raise UntrainableRowError(EMPTY_QUESTION_REASON)
            chats = [self._read_chat(row, self._parse_messages(prompt or [], "user"), reply) for reply in replies]
            prompt_length = chats[0].prompt_length
        else:
            if is_assistant_first == [False, True]:
                # The chosen answer is a conversation, and the rejected answer replaces its last reply.
                replies[1] = [*self._remove_answer(replies[0]), *replies[1]]
            chats = [self._read_chat(row, reply) for reply in replies]
            if len(chats) == 1:
                # The label of a single conversation applies to its last message.
                prompt_length = len(chats[0].messages) - 1
            else:
                prompt_length = count_common_prefix(chats[0].messages, chats[1].messages)
        if prompt_length < 1:
            raise BadRowError(_NO_PROMPT_MESSAGE)
        if (rejected_tools := get_field(row, "rejected_tools")) and normalize_tools(rejected_tools) != chats[0].tools:
            raise BadRowError('"rejected_tools" differs from the tools, so the answers do not share a prompt.')
        return [self._annotate_completion(chat, prompt_length) for chat in chats]

    @override
    def get_notices(self) -> list[str]:
        return self.chat_format.get_notices()

    @override
    def get_metadata(self) -> dict[str, Any]:
        return self.chat_format.get_metadata()

    def _is_assistant_first(self, messages: list[Any]) -> bool:
        return [message["role"] for message in self.reader.read_chat(messages[:1]).messages] == ["assistant"]

    def _remove_answer(self, messages: list[Any]) -> list[Any]:
        """Return `messages` up to and including the last user message."""
        roles = [self.reader.read_chat([message]).messages[0]["role"] for message in messages]
        if "user" not in roles:
            raise BadRowError(_NO_PROMPT_MESSAGE)
        return messages[: len(roles) - roles[::-1].index("user")]

    def _parse_messages(self, raw_value: object, role: str) -> list[Any]:
        """Return `raw_value` as a list of raw messages. Plain text becomes one message from `role`."""
        if isinstance(raw_value, str) and is_chat(raw_value):
            raw_value = parse_json(raw_value)
        if isinstance(raw_value, list):
            return raw_value
        if isinstance(raw_value, dict):
            return [raw_value]
        return [self.reader.build_message(role, to_text(raw_value, role))]

    def _read_chat(self, row: dict[str, Any], messages: list[Any], answer: list[Any] | None = None) -> Chat:
        return self.reader.read_chat({**row, self.reader.messages_field: messages}, answer)

    def _annotate_completion(self, chat: Chat, prompt_length: int) -> ParsedExample:
        """Return `chat` as one branch in which the first `prompt_length` messages are not trained."""
        if not any(message["content"].strip() or "tool_calls" in message for message in chat.messages[prompt_length:]):
            raise UntrainableRowError(EMPTY_ANSWER_REASON)
        if chat.messages[prompt_length - 1]["role"] == "assistant":
            raise BadRowError(
                f'the prompt in "{self.prompt_field}" already ends with a reply. Set field_messages to the prompt.'
            )
        if chat.messages[prompt_length]["role"] != "assistant":
            raise BadRowError(f"the answer should begin at message {prompt_length + 1}, which is not the assistant's.")
        branches = self.chat_format.annotate_chat(mask_prompt(chat, prompt_length))
        if len(branches) > 1 or isinstance(branches, OverlongChat):
            raise BadRowError("the chat template rewrites earlier turns, so an answer can be only one message.")
        return branches
