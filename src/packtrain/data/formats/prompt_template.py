"""Writes the `format` and `system_prompt` of an `as_chat` field mapping into a chat template.

They become a Jinja prologue that rewrites `messages`, so every program that renders the template applies them.
"""

import re
from collections.abc import Mapping

from packtrain.config.schema.data import DatasetConfig, FieldMapping
from packtrain.data.chat.template import to_jinja_literal
from packtrain.data.formats.text import FieldMappingFormat

# Placeholders for the messages' contents while a format is rendered.
SYSTEM_PLACEHOLDER = "\ue003"
QUESTION_PLACEHOLDER = "\ue004"

# Sets `text` to the content of `message`. A list of text parts is joined, as in training.
_READ_TEXT = (
    "{%- set text = message['content'] -%}"
    "{%- if text and text is not string and text | map(attribute='type') | join | replace('text', '') == '' -%}"
    "{%- set text = text | map(attribute='text') | join -%}"
    "{%- endif -%}"
)

_PROLOGUE_START = "{#- packtrain: start of the training prompt -#}"
# The empty expression stops whitespace control from reaching the template that follows.
_PROLOGUE_END = "{#- packtrain: end of the training prompt -#}{{- '' }}"
_PROLOGUE = """
{%- set training_prompt = namespace(messages=[], system=<default_system>) -%}
{%- for message in messages -%}
  <read_text>
  {%- if loop.first and message['role'] == 'system' and text is string -%}
    {%- set training_prompt.system = text if text else training_prompt.system -%}
  {%- elif message['role'] == 'user' and text is string and not (<is_formatted>) -%}
    {%- set training_prompt.messages = training_prompt.messages + [{'role': 'user', 'content': <question>}] -%}
  {%- elif text is string and message | length == 2 -%}
    {%- set training_prompt.messages = training_prompt.messages + [{'role': message['role'], 'content': text}] -%}
  {%- else -%}
    {%- set training_prompt.messages = training_prompt.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = training_prompt.messages -%}
{%- if <has_system_message> -%}
  {%- set messages = [{'role': 'system', 'content': training_prompt.system}] + messages -%}
{%- endif -%}
"""


def find_prompt_format(dataset: DatasetConfig) -> FieldMappingFormat | None:
    """Return the format of `dataset` if it is an `as_chat` mapping that adds text to a bare question."""
    if not (isinstance(dataset.type, FieldMapping) and dataset.type.as_chat):
        return None
    mapping_format = FieldMappingFormat(dataset.type)
    turns = mapping_format.build_turns({get_question_field(mapping_format): QUESTION_PLACEHOLDER})
    return None if turns == [("user", QUESTION_PLACEHOLDER)] else mapping_format


def get_question_field(mapping_format: FieldMappingFormat) -> str:
    """Return the field that a bare question fills. A format may hold only `{input}`."""
    fields = (*mapping_format.instruction_fields, *mapping_format.input_fields)
    return fields[0] if fields else mapping_format.mapping.field_instruction


def add_prompt(source: str, dataset: DatasetConfig) -> str:
    """Return the template `source` with the prompt of `dataset`, if it has one, in place of any earlier prompt."""
    if not (mapping_format := find_prompt_format(dataset)):
        return source
    question_row = {
        mapping_format.mapping.field_system: SYSTEM_PLACEHOLDER,
        get_question_field(mapping_format): QUESTION_PLACEHOLDER,
    }
    *system_turns, (_, question) = mapping_format.build_turns(question_row)
    *_, (_, question_with_input) = mapping_format.build_turns(
        question_row | dict.fromkeys(mapping_format.input_fields, QUESTION_PLACEHOLDER)
    )
    system_prompt = mapping_format.mapping.system_prompt
    conditions = [
        _build_format_condition(text, system_prompt) for text in dict.fromkeys([question, question_with_input])
    ]
    values = {
        "read_text": _READ_TEXT,
        "default_system": to_jinja_literal(system_prompt),
        "is_formatted": " or ".join(conditions),
        "question": _build_expression(question),
        "has_system_message": "training_prompt.system" if system_turns else "false",
    }
    prologue = re.sub(r"<(\w+)>", lambda match: values[match[1]], _PROLOGUE)
    return _PROLOGUE_START + prologue + _PROLOGUE_END + remove_prompt(source)


def remove_prompt(source: str) -> str:
    """Return the template `source` without the prologue that `add_prompt` wrote."""
    prefix, start_marker, remainder = source.partition(_PROLOGUE_START)
    _, end_marker, suffix = remainder.partition(_PROLOGUE_END)
    return prefix + suffix if start_marker and end_marker else source


def update_named_templates(templates: str | Mapping[str, str] | None, source: str) -> str | dict[str, str]:
    """Return what a tokenizer with `templates` saves after training with the template `source`.

    If `source` is one of several named templates with a prefix, all of them get that prefix.
    """
    if not isinstance(templates, Mapping):
        return source
    originals = {name: remove_prompt(text) for name, text in templates.items()}
    matches = [text for text in originals.values() if source.endswith(text)]
    if not matches:
        return source
    prefix = source.removesuffix(max(matches, key=len))
    return {name: prefix + text for name, text in originals.items()}


def _build_expression(text: str) -> str:
    """Return a Jinja expression for `text`, with variables in place of its placeholders."""
    variables = {SYSTEM_PLACEHOLDER: "training_prompt.system", QUESTION_PLACEHOLDER: "text"}
    parts = filter(None, re.split(f"([{SYSTEM_PLACEHOLDER}{QUESTION_PLACEHOLDER}])", text))
    return " + ".join(variables.get(part) or to_jinja_literal(part) for part in parts) or to_jinja_literal("")


def _build_format_condition(question: str, system_prompt: str) -> str:
    """Return a Jinja test for a message that a client has already put in the format of `question`."""
    # Whitespace and punctuation alone also occur in bare questions.
    has_words = re.search(r"\w", question.replace(SYSTEM_PLACEHOLDER, system_prompt))
    if QUESTION_PLACEHOLDER not in question or not has_words:
        return "false"
    prefix, *separators, suffix = question.split(QUESTION_PLACEHOLDER)
    conditions = [f"({_build_expression(separator)}) in text" for separator in separators if separator]
    if prefix:
        conditions.append(f"text.startswith({_build_expression(prefix)})")
    if suffix:
        conditions.append(f"text.endswith({_build_expression(suffix)})")
    return f"({' and '.join(conditions)})"
