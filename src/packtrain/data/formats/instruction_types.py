"""axolotl's other instruction types. Each is an Alpaca row whose three fields are filled from other fields."""

import json
from string import Formatter
from typing import TYPE_CHECKING, NamedTuple, override

from packtrain.config.schema.data import DataConfig
from packtrain.data.formats.annotations import TextSegments
from packtrain.data.formats.base import FormatKind
from packtrain.data.formats.row_fields import require_object
from packtrain.data.formats.text import AlpacaFormat
from packtrain.data.readers.json import parse_list
from packtrain.data.readers.rows import RawRow, get_field, get_text_field, to_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class InstructionType(NamedTuple):
    """The kind of Alpaca prompt, and for each Alpaca field a format string over the row's fields."""

    kind: FormatKind
    instruction: str
    input: str
    output: str


_CRITIQUE_FORMAT = "Scores: {scores}\nCritique: {critiques}"
_MULTIPLE_CHOICE = InstructionType(FormatKind.ALPACA, "{question}", "{choices}", "{solution}")
INSTRUCTION_TYPES = {
    "jeopardy": InstructionType(FormatKind.ALPACA, "{question}", "{category}", "what is {answer}"),
    "summarizetldr": InstructionType(FormatKind.ALPACA, "{article}", "", "{summary}"),
    "explainchoice": _MULTIPLE_CHOICE,
    "concisechoice": _MULTIPLE_CHOICE,
    "reflection": InstructionType(
        FormatKind.ALPACA,
        "{instruction}",
        "{input}",
        "{output}\n\n### Reflection:\n{reflection}\n\n### Correction:\n{corrected}",
    ),
    "alpaca_chat.load_qa": InstructionType(FormatKind.ALPACA_CHAT, "{question}", "", "{answer}"),
    "alpaca_chat.load_camel_ai": InstructionType(FormatKind.ALPACA_CHAT, "{message_1}", "", "{message_2}"),
    "alpaca_w_system.load_open_orca": InstructionType(FormatKind.ALPACA, "{question}", "", "{response}"),
    "context_qa": InstructionType(FormatKind.ALPACA_CHAT, "{question}", "{article}", "{answer}"),
    "context_qa.load_v2": InstructionType(FormatKind.ALPACA_CHAT, "{question}", "{context}", "{answer}"),
    "context_qa.load_404": InstructionType(
        FormatKind.ALPACA_CHAT, "{unanswerable_question}", "{article}", "The text does not answer this question."
    ),
    "creative_acr.load_answer": InstructionType(FormatKind.ALPACA, "{instruction}", "", "{revision}"),
    "creative_acr.load_critique": InstructionType(
        FormatKind.ALPACA, "{instruction}", "Answer: {answer}", _CRITIQUE_FORMAT
    ),
    "creative_acr.load_revise": InstructionType(
        FormatKind.ALPACA, "{instruction}", "Answer: {answer}\n" + _CRITIQUE_FORMAT, "{revision}"
    ),
}


class InstructionFormat(AlpacaFormat):
    """Rows of one of `INSTRUCTION_TYPES`, which are converted to Alpaca rows."""

    def __init__(
        self, instruction_type: InstructionType, config: DataConfig, tokenizer: "PreTrainedTokenizerFast"
    ) -> None:
        super().__init__(instruction_type.kind, config, tokenizer)
        self._format_strings = {
            "instruction": instruction_type.instruction,
            "input": instruction_type.input,
            "output": instruction_type.output,
        }
        self._source_fields = {
            alpaca_field: [name for _, name, _, _ in Formatter().parse(format_string) if name]
            for alpaca_field, format_string in self._format_strings.items()
        }
        names = [name for group in self._source_fields.values() for name in group]
        if "solution" in names:
            names.append("explanation")
        self.fields = (*names, "system", "history")

    @override
    def parse_row(self, row: RawRow) -> TextSegments:
        row = require_object(row)
        alpaca_row = dict(row)
        for alpaca_field, format_string in self._format_strings.items():
            values = {name: _read_value(row, name) for name in self._source_fields[alpaca_field]}
            # The literal text of the format string must not make blank fields look filled.
            is_blank = bool(values) and not any(map(str.strip, values.values()))
            alpaca_row[alpaca_field] = "" if is_blank else format_string.format_map(values)
        return super().parse_row(alpaca_row)


def _read_value(row: RawRow, name: str) -> str:
    """Return the text that replaces the placeholder `name` in a format string."""
    value = get_field(row, name)
    if name == "choices" and value:
        return "\n".join(f"- {to_text(choice, name)}" for choice in parse_list(value, name))
    if name == "solution":
        return get_text_field(row, name, "explanation", required=True)
    if name in ("scores", "critiques") and isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return get_text_field(row, name, required=name != "input")
