"""Selects the preference format of a dataset from its `type` and its first row."""

from typing import Any

from packtrain.config.schema.data import DatasetConfig, FieldMapping
from packtrain.config.schema.root import Config
from packtrain.data.chat.messages import MESSAGE_FIELDS, is_chat
from packtrain.data.formats.base import FormatKind, RowFormat
from packtrain.data.formats.chat import ChatFormat
from packtrain.data.formats.preference import (
    RANKED_ANSWERS_FIELD,
    AlpacaPreferenceFormat,
    ChatPreferenceFormat,
    PretokenizedPreferenceFormat,
    TextPreferenceFormat,
)
from packtrain.data.formats.row_fields import TOOL_FIELDS, format_ignore_hint, select_fields
from packtrain.data.formats.text import AlpacaFormat
from packtrain.data.readers.field_names import ANSWER_ROLES, get_role
from packtrain.data.readers.rows import RawRow, get_field, has_field
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError

_PAIR_FIELDS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_ids", "rejected_ids"),
    ("chosen_messages", "rejected_messages"),
)
_ANSWER_FIELDS = ("completion", "output", "response", "completion_ids", *MESSAGE_FIELDS)
_LABEL_FIELDS = ("label", "kto_tag")
_PROMPT_FIELDS = (*MESSAGE_FIELDS, "prompt", "question", "instruction", "input", "query")


def is_preference_row(row: dict[str, Any]) -> bool:
    return has_preference_pair(row) or any(isinstance(row.get(name), bool) for name in _LABEL_FIELDS)


def has_preference_pair(row: dict[str, Any]) -> bool:
    return any(has_field(row, *pair) for pair in _PAIR_FIELDS) or _has_ranked_answers(row)


def choose_preference_format(
    config: Config, dataset: DatasetConfig, row: RawRow, location: str, tokenizer: ModelTokenizer
) -> tuple[RowFormat, list[str]]:
    """Return the format of `dataset`, whose first row is `row` at `location`, and the notices about that choice."""
    if not isinstance(row, dict):
        raise UserError(
            f"rl: {config.rl} needs rows with a prompt and answers, which this data does not have.", location
        )
    mapping = dataset.type if isinstance(dataset.type, FieldMapping) else FieldMapping()
    answer_fields, label_field = _find_answer_fields(config, dataset, mapping, row, location)
    prompt_field = dataset.field_messages or mapping.field_prompt or _find_prompt_field(row, answer_fields, label_field)
    if answer_fields[0].endswith("_ids"):
        return PretokenizedPreferenceFormat(answer_fields, label_field), []

    has_chats = any(is_chat(get_field(row, name)) for name in (*answer_fields, *filter(None, [prompt_field])))
    has_configured_template = any(section.chat_template or section.chat_template_jinja for section in (dataset, config))
    is_detected_alpaca = prompt_field == "instruction" and not (dataset.type or has_chats or has_configured_template)
    if dataset.type in ("alpaca", "alpaca:chat") or is_detected_alpaca:
        kind = FormatKind.ALPACA_CHAT if dataset.type == "alpaca:chat" else FormatKind.ALPACA
        alpaca_format = AlpacaFormat(kind, config, tokenizer.hf_tokenizer)
        return AlpacaPreferenceFormat(answer_fields, label_field, alpaca_format), []

    format_keys = sorted(key for key in mapping.model_fields_set if not key.startswith("field_"))
    if has_chats and format_keys:
        raise UserError(
            f"{format_keys[0]} formats plain text, but these rows hold messages. Use type: chat_template.", location
        )
    if mapping.system_prompt and "{system}" not in mapping.prompt_format:
        raise UserError("system_prompt needs {system} in prompt_format.", location)
    # Only a field called "prompt" is assumed to hold a prompt that is already formatted.
    is_detected_chat = not dataset.type and prompt_field and (has_configured_template or prompt_field != "prompt")
    if has_chats or dataset.type == "chat_template" or is_detected_chat:
        with_tools = bool(select_fields(row, (dataset.field_tools, *TOOL_FIELDS)))
        chat_format = ChatFormat(config, dataset, tokenizer.hf_tokenizer, with_tools)
        return ChatPreferenceFormat(answer_fields, label_field, prompt_field, chat_format), []

    if not dataset.type and select_fields(row, (dataset.field_system,)).keys() - set(dataset.ignored_fields):
        hint = f"Set type: chat_template. {format_ignore_hint(dataset.field_system)}"
        raise UserError(f"the rows have a system prompt, which plain text cannot hold. {hint}", location)
    notices = []
    if prompt_field and not dataset.type:
        notices.append("the prompts are used as written; type: chat_template would put them in the model's template")
    text_format = TextPreferenceFormat(
        answer_fields, label_field, prompt_field, mapping, config, tokenizer.hf_tokenizer
    )
    return text_format, notices


def _has_ranked_answers(row: dict[str, Any]) -> bool:
    answers = row.get(RANKED_ANSWERS_FIELD)
    return isinstance(answers, list) and any(isinstance(answer, dict) and "rank" in answer for answer in answers)


def _find_prompt_field(row: dict[str, Any], answer_fields: tuple[str, ...], label_field: str | None) -> str | None:
    candidates = list(_PROMPT_FIELDS)
    if label_field and not has_field(row, "rejected"):
        # One of axolotl's KTO layouts holds the prompt in `chosen`.
        candidates.append("chosen")
    return next((name for name in candidates if name not in answer_fields and get_field(row, name) is not None), None)


def _find_answer_fields(
    config: Config, dataset: DatasetConfig, mapping: FieldMapping, row: dict[str, Any], location: str
) -> tuple[tuple[str, ...], str | None]:
    """Return `((chosen_field, rejected_field), None)` for a pair, or `((answer_field,), label_field)` for KTO."""

    def find_first_field(names: tuple[str, ...]) -> str | None:
        return next((name for name in names if has_field(row, name)), None)

    chosen_field = dataset.field_chosen or mapping.field_chosen
    rejected_field = dataset.field_rejected or mapping.field_rejected
    if chosen_field or rejected_field:
        return (chosen_field or "chosen", rejected_field or "rejected"), None
    answer_field = mapping.field_completion or find_first_field(_ANSWER_FIELDS)
    label_field = mapping.field_label or find_first_field(_LABEL_FIELDS)
    if config.rl == "kto" and answer_field and label_field:
        return (answer_field,), label_field
    for chosen_field, rejected_field in _PAIR_FIELDS:
        if has_field(row, chosen_field):
            return (chosen_field, rejected_field), None
        if has_field(row, rejected_field):
            # ms-swift adds a rejected answer to a supervised row.
            return (answer_field or chosen_field, rejected_field), None
    if _has_ranked_answers(row):
        return (RANKED_ANSWERS_FIELD, RANKED_ANSWERS_FIELD), None
    if config.rl == "kto" and label_field:
        output_fields = [name for name in row if get_role(name) in ANSWER_ROLES]
        if len(output_fields) == 1:
            return (output_fields[0],), label_field
    expected_fields = '"completion" and "label"' if config.rl == "kto" else '"chosen" and "rejected"'
    hint = "Labelled answers need rl: kto." if answer_field and label_field else "Set field_chosen and field_rejected."
    raise UserError(
        f"rl: {config.rl} needs {expected_fields}, but the row has: {', '.join(row)[:200]}. {hint}", location
    )
