"""The formats that build plain text from a row's fields, without a chat template."""

from typing import TYPE_CHECKING, Any, override

from packtrain.config.schema.data import DataConfig, DatasetConfig, FieldMapping
from packtrain.data.formats.annotations import TextSegment, TextSegments
from packtrain.data.formats.base import EMPTY_QUESTION_REASON, FormatKind, RowFormat
from packtrain.data.formats.row_fields import (
    HISTORY_FIELDS,
    SYSTEM_FIELDS,
    exclude_names,
    read_history,
    read_system_prompt,
    require_object,
    select_fields,
)
from packtrain.data.readers.json import parse_list
from packtrain.data.readers.rows import (
    BadRowError,
    RawRow,
    UntrainableRowError,
    get_field,
    get_text_field,
    normalize_key,
)
from packtrain.data.tokenization.control_tokens import ControlTokenEscaper

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# The prompts of Stanford Alpaca, which models tuned on that format expect verbatim.
_ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
)
_ALPACA_WITHOUT_INPUT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)
_CONTEXT_FIELDS = (*SYSTEM_FIELDS, *HISTORY_FIELDS)
_ALPACA_CONTEXT_FIELDS = ("system", *_CONTEXT_FIELDS)
# The defaults of a mapping's `format` and `no_input_format`.
_DEFAULT_TEXT_FORMATS = "{instruction} {input} ", "{instruction} "
_DEFAULT_CHAT_FORMATS = "{instruction}\n\n{input}", "{instruction}"


class AlpacaFormat(RowFormat):
    """Rows of `instruction`, `input` and `output`, in the prompt of `FormatKind.ALPACA` or `ALPACA_CHAT`."""

    fields: tuple[str, ...] = ("instruction", "input", "output", "response", "system", "history")
    optional_fields = exclude_names(_CONTEXT_FIELDS, fields)

    def __init__(self, kind: FormatKind, config: DataConfig, tokenizer: "PreTrainedTokenizerFast") -> None:
        self.kind = kind
        self.is_chat_style = kind is FormatKind.ALPACA_CHAT
        self.train_on_inputs = config.train_on_inputs
        self.is_legacy = config.has_legacy_rows
        self.escaper = ControlTokenEscaper(tokenizer, config)

    @override
    def parse_row(self, row: RawRow) -> TextSegments:
        row = require_object(row)
        instruction = get_text_field(row, "instruction", required=True)
        context = get_text_field(row, "input")
        turns = [(instruction, context, _read_output(row, "output", "response"))]
        if not (instruction.strip() or context.strip() or self.is_legacy):
            raise UntrainableRowError(EMPTY_QUESTION_REASON)
        system = ""
        if optional_fields := select_fields(row, _ALPACA_CONTEXT_FIELDS):
            turns[:0] = [(question, "", answer) for question, answer in read_history(optional_fields)]
            system = get_text_field(row, "system") or read_system_prompt(optional_fields)
        system = system or (_ALPACA_WITH_INPUT if context else _ALPACA_WITHOUT_INPUT)
        prefix = f"SYSTEM: {system}\n" if self.is_chat_style else f"{system}\n\n"
        segments: list[TextSegment] = []
        for instruction, context, output in turns:
            segments += [
                (self.escaper.escape_text(prefix + self._format_prompt(instruction, context)), False),
                (self.escaper.escape_output(output), True),
                (None, True),
            ]
            prefix = "\n" if self.is_chat_style else "\n\n"
        # The encoder appends the last EOS.
        return TextSegments(segments[:-1], train_on_inputs=self.train_on_inputs)

    @override
    def get_notices(self) -> list[str]:
        return self.escaper.get_notices()

    def _format_prompt(self, instruction: str, context: str) -> str:
        if self.is_chat_style:
            input_section = f"{context}\n" if context else ""
            return f"USER: {instruction}\n{input_section}ASSISTANT:"
        input_section = f"### Input:\n{context}\n\n" if context else ""
        return f"### Instruction:\n{instruction}\n\n{input_section}### Response:\n"


class FieldMappingFormat(RowFormat):
    """Rows whose fields and prompt the config gives in a `FieldMapping`.

    Without `config` and `tokenizer`, an instance only formats prompts and escapes no control tokens.
    """

    def __init__(
        self,
        mapping: FieldMapping,
        config: DataConfig | None = None,
        tokenizer: "PreTrainedTokenizerFast | None" = None,
        kind: FormatKind = FormatKind.FIELD_MAPPING,
    ) -> None:
        self.kind = kind
        self.mapping = mapping
        self.strip_prefix_space = kind is FormatKind.PROMPT_COMPLETION
        self.train_on_inputs = bool(config and config.train_on_inputs)
        self.is_legacy = bool(config and config.has_legacy_rows)
        default_format, default_no_input_format = _DEFAULT_CHAT_FORMATS if mapping.as_chat else _DEFAULT_TEXT_FORMATS
        self.input_format = mapping.format or default_format
        self.no_input_format = mapping.no_input_format or mapping.format or default_no_input_format

        combined_formats = self.input_format + self.no_input_format
        # With `field_instruction: input`, the default `field_input` must not repeat that field.
        other_fields = (normalize_key(mapping.field_instruction), normalize_key(mapping.field_output))
        is_input_duplicate = (
            "field_input" not in mapping.model_fields_set and normalize_key(mapping.field_input) in other_fields
        )
        self.input_fields = (mapping.field_input,) if "{input}" in combined_formats and not is_input_duplicate else ()
        self.instruction_fields = (mapping.field_instruction,) if "{instruction}" in combined_formats else ()
        self.fields = (mapping.field_system, *self.instruction_fields, *self.input_fields, mapping.field_output)
        self.expected_fields = tuple(
            name for name in (mapping.field_system, *self.input_fields) if name not in ("system", "input")
        )

        # A format that adds nothing to the prompt takes already rendered text, whose control tokens are intended.
        is_rendered = self.input_format == self.no_input_format == "{instruction}" and not mapping.as_chat
        self.optional_fields = () if is_rendered else exclude_names(_CONTEXT_FIELDS, self.fields)
        self._context_fields = (mapping.field_system, *self.optional_fields)
        self.escaper: ControlTokenEscaper | None = None
        if config is not None and tokenizer is not None and not is_rendered:
            self.escaper = ControlTokenEscaper(tokenizer, config)

    @override
    def parse_row(self, row: RawRow) -> TextSegments:
        system, history, prompt, output = self._read_turns(require_object(row), with_output=True)
        if self.escaper:
            output = self.escaper.escape_output(output)
        segments: list[TextSegment] = []
        for question, answer in history:
            escaped_answer = self.escaper.escape_output(answer) if self.escaper else answer
            segments += [(system + question, False), (escaped_answer, True), (None, True)]
            system = ""
        segments += [(system + prompt, False), (output, True)]
        return TextSegments(segments, strip_prefix_space=self.strip_prefix_space, train_on_inputs=self.train_on_inputs)

    @override
    def get_notices(self) -> list[str]:
        return self.escaper.get_notices() if self.escaper else []

    def build_turns(self, row: dict[str, Any], with_output: bool = False) -> list[tuple[str, str]]:
        """Return the prompt of `row` as (role, content) pairs, followed by the reply if `with_output`."""
        system, history, prompt, output = self._read_turns(row, with_output)
        turns = [("system", system)] if system else []
        for question, answer in history:
            turns += [("user", question), ("assistant", answer)]
        turns.append(("user", prompt))
        if with_output:
            turns.append(("assistant", output))
        return turns

    def _read_turns(self, row: dict[str, Any], with_output: bool) -> tuple[str, list[tuple[str, str]], str, str]:
        """Return the system prompt, the (question, answer) history, the prompt and the output of `row`.

        The questions and the prompt are formatted and escaped. The system prompt is empty if the format contains it.
        """
        instruction = get_text_field(row, *self.instruction_fields, required=bool(self.instruction_fields))
        context = get_text_field(row, *self.input_fields)
        output = _read_output(row, self.mapping.field_output) if with_output else ""
        is_empty = not (instruction.strip() or context.strip())
        if is_empty and with_output and (self.instruction_fields or self.input_fields) and not self.is_legacy:
            raise UntrainableRowError(EMPTY_QUESTION_REASON)

        system = ""
        history = []
        if context_fields := select_fields(row, self._context_fields):
            context_fields.pop(self.mapping.field_system, None)
            system = get_text_field(row, self.mapping.field_system) or read_system_prompt(context_fields)
            history = read_history(context_fields)
        escaper = self.escaper
        if escaper and (history or escaper.has_control_token(system + instruction + context)):
            system, instruction, context = map(escaper.escape_text, (system, instruction, context))
            history = [(escaper.escape_text(question), answer) for question, answer in history]

        system = system or self.mapping.system_prompt
        values = {"system": system, "instruction": instruction, "input": context}
        prompt_format = self.input_format if context else self.no_input_format
        if system and "{system}" in prompt_format:
            system = ""
        elif system and not self.mapping.as_chat:
            system = self.mapping.system_format.format_map(values)
        for index, (question, answer) in enumerate(history):
            history[index] = self.no_input_format.format_map(values | {"instruction": question, "input": ""}), answer
        return system, history, prompt_format.format_map(values), output


class TextFormat(RowFormat):
    """Raw text in one field, all of which is trained."""

    kind = FormatKind.RAW_TEXT

    def __init__(self, dataset: DatasetConfig) -> None:
        self.fields = (dataset.field or dataset.text_column or "text",)

    @override
    def parse_row(self, row: RawRow) -> TextSegments:
        return TextSegments([(_read_output(row, *self.fields), True)], is_raw_text=True)


class InputOutputFormat(RowFormat):
    """Rows of `segments`, each with a `text` and a `label` that says whether it is trained. No BOS or EOS is added."""

    kind = FormatKind.INPUT_OUTPUT
    fields = ("segments",)

    def __init__(self, train_on_inputs: bool) -> None:
        self.train_on_inputs = train_on_inputs

    @override
    def parse_row(self, row: RawRow) -> TextSegments:
        segments: list[TextSegment] = []
        for segment in parse_list(get_field(row, "segments"), "segments"):
            if not isinstance(segment, dict) or (label := get_field(segment, "label")) not in (True, False):
                raise BadRowError('each segment needs "text", and a "label" that is true or false.')
            segments.append((get_text_field(segment, "text", required=True), bool(label)))
        return TextSegments(segments, add_special_tokens=False, train_on_inputs=self.train_on_inputs)


def _read_output(row: RawRow, *names: str) -> str:
    """Return the first of the fields `names` that has a value. Raise UntrainableRowError if it is blank."""
    output = get_text_field(row, *names, required=True)
    if not output or output.isspace():
        raise UntrainableRowError(f"empty {names[0]}")
    return output
