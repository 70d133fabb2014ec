"""The optional fields that change the meaning of a row. A format reads them, or `FieldValidator` rejects the row."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

from packtrain.config.schema.data import DataConfig, DatasetConfig
from packtrain.data.readers.json import parse_json, parse_list
from packtrain.data.readers.rows import BadRowError, RawRow, describe_type, normalize_key, to_text

SYSTEM_FIELDS = ("system_prompt", "system_message", "system_instruction")
HISTORY_FIELDS = ("history", "chat_history", "conversation_history")
TOOL_FIELDS = ("functions",)
TEMPLATE_ARGUMENTS_FIELD = "chat_template_kwargs"
TEMPLATE_FIELDS = (
    TEMPLATE_ARGUMENTS_FIELD,
    "reasoning_effort",
    "enable_thinking",
    "thinking_budget",
    "model_identity",
    "builtin_tools",
    "documents",
)
TOKEN_MASK_FIELDS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "loss_masks")

_PROMPT_FIELDS = {"system", "tools", *SYSTEM_FIELDS, *HISTORY_FIELDS, *TOOL_FIELDS, *TEMPLATE_FIELDS}
_WEIGHT_FIELDS = {*TOKEN_MASK_FIELDS, "train_detail", "loss_scale", "loss_weight", "loss_weights", "sample_weight"}
# These names also label ordinary columns, so they are significant only if the value looks like a mask or a weight.
_AMBIGUOUS_WEIGHT_FIELDS = {"weight", "mask", "train", "loss"}
_MEDIA_FIELDS = {"images", "videos", "audios", "image", "video", "audio"}
_SIGNIFICANT_FIELDS = _PROMPT_FIELDS | _WEIGHT_FIELDS | _AMBIGUOUS_WEIGHT_FIELDS | _MEDIA_FIELDS
_EMPTY_VALUES: tuple[Any, ...] = (None, "", [], {}, "[]", "{}")
_HISTORY_ROLES = [("user", "assistant"), ("human", "gpt")]


def require_object(row: object) -> dict[str, Any]:
    """Return `row`. Raise BadRowError if it is a list or a scalar."""
    if not isinstance(row, dict):
        raise BadRowError(f"the row is {describe_type(row)}, not an object with fields.")
    return row


def format_ignore_hint(name: str) -> str:
    return f"To train without it, set ignored_fields: [{name}] on the dataset."


def select_fields(row: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Return the non-empty fields of `row` that are among `names`, keyed by their spelling in `names`."""
    matches = _match_keys(tuple(row), names)
    return {name: row[key] for name, key in matches if row[key] not in _EMPTY_VALUES} if matches else {}


@lru_cache(maxsize=1024)
def _match_keys(keys: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return the (name, key) pairs that are equal after `normalize_key`."""
    return [(name, key) for name in names for key in keys if normalize_key(key) == normalize_key(name)]


def exclude_names(names: Collection[str], excluded: Collection[str]) -> tuple[str, ...]:
    normalized_excluded = set(map(normalize_key, excluded))
    return tuple(name for name in names if name not in normalized_excluded)


def read_system_prompt(optional_fields: dict[str, Any]) -> str:
    return next((to_text(optional_fields[name], name) for name in SYSTEM_FIELDS if name in optional_fields), "")


def read_history(optional_fields: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the earlier (question, answer) pairs, which the row gives as pairs or as alternating messages."""
    name = next((name for name in HISTORY_FIELDS if name in optional_fields), None)
    if name is None:
        return []
    try:
        pairs = parse_list(optional_fields[name], name)
    except BadRowError as error:
        raise BadRowError(f"{error} {format_ignore_hint(name)}") from None
    if all(isinstance(message, dict) and len(message) == 2 for message in pairs):
        roles = [normalize_key(message.get("role", message.get("from"))) for message in pairs]
        if any(roles == [*exchange] * (len(roles) // 2) for exchange in _HISTORY_ROLES):
            contents = [message.get("content", message.get("value")) for message in pairs]
            pairs = [contents[index : index + 2] for index in range(0, len(contents), 2)]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 and pair[1] not in (None, "") for pair in pairs):
        raise BadRowError(
            f'"{name}" should be a list of [question, answer] pairs, with no answer empty. {format_ignore_hint(name)}'
        )
    return [(to_text(question or "", name), to_text(answer, name)) for question, answer in pairs]


def read_template_arguments(optional_fields: dict[str, Any]) -> dict[str, Any]:
    """Return the row's template variables. Booleans, lists and objects that a table holds as text are parsed."""
    arguments = {name: optional_fields[name] for name in TEMPLATE_FIELDS if name in optional_fields}
    for name in arguments.keys() - {"reasoning_effort", "model_identity"}:
        if isinstance(text := arguments[name], str):
            try:
                arguments[name] = parse_json(text.lower() if name == "enable_thinking" else text)
            except BadRowError as error:
                raise BadRowError(f'"{name}" is text, and {error} {format_ignore_hint(name)}') from None
    nested = arguments.pop(TEMPLATE_ARGUMENTS_FIELD, {})
    if not isinstance(nested, dict):
        raise BadRowError(f'"{TEMPLATE_ARGUMENTS_FIELD}" is {describe_type(nested)}, but should be an object.')
    return arguments | {name: value for name, value in nested.items() if value is not None}


class FieldValidator:
    """Rejects a row with a significant field that its format does not read, and applies `ignored_fields`.

    `fields` and `optional_fields` are those of the dataset's `RowFormat`.
    """

    def __init__(
        self, config: DataConfig, dataset: DatasetConfig, fields: tuple[str, ...], optional_fields: tuple[str, ...]
    ) -> None:
        self._ignored_fields = dataset.ignored_fields
        self._unsupported_fields = exclude_names(sorted(_SIGNIFICANT_FIELDS), (*fields, *optional_fields))
        if config.has_legacy_rows:
            # The release that began the run neither read the optional fields nor rejected any.
            self._ignored_fields = exclude_names(optional_fields, fields)
            self._unsupported_fields = ()
        # Most datasets have the same keys in every row and no unsupported one, so one subset test accepts a row.
        self._validated_keys: set[str] = set()

    def remove_ignored_fields(self, row: RawRow) -> RawRow:
        if not self._ignored_fields or not isinstance(row, dict):
            return row
        ignored_keys = {key for _, key in _match_keys(tuple(row), self._ignored_fields)}
        return {key: value for key, value in row.items() if key not in ignored_keys}

    def check_row(self, row: RawRow, texts: Sequence[str]) -> None:
        """Raise BadRowError if `row` has a significant value that its format does not read.

        `texts` are the texts that the format built from `row`. There are none if the row holds token ids.
        """
        if not isinstance(row, dict) or self._validated_keys.issuperset(row):
            return
        if not _match_keys(tuple(row), self._unsupported_fields):
            self._validated_keys = set(row)
        for name, value in select_fields(row, self._unsupported_fields).items():
            if _is_significant_value(name, value, texts):
                reason = "packtrain trains on text only" if name in _MEDIA_FIELDS else "this format does not read it"
                raise BadRowError(f'"{name}" changes the meaning of the row, but {reason}. {format_ignore_hint(name)}')


def _is_significant_value(name: str, value: object, texts: Sequence[str]) -> bool:
    """Return whether training on `texts` without the field `name` would change what the row teaches."""
    if name in _PROMPT_FIELDS:
        # Rendered and tokenized rows often keep the columns that they were made from.
        return bool(texts) and not all(
            isinstance(leaf, str) and any(leaf.strip() in text for text in texts) for leaf in _iter_leaves(value)
        )
    if name in _MEDIA_FIELDS:
        return name.endswith("s") or any(f"<{name}>" in text for text in texts)
    if name in _AMBIGUOUS_WEIGHT_FIELDS and not isinstance(value, list):
        is_fractional_weight = name == "weight" and type(value) is float and value < 1
        return is_fractional_weight or normalize_key(value) in ("0", "0.0", "false")
    return any(normalize_key(leaf) not in ("1", "1.0", "true") for leaf in _iter_leaves(value))


def _iter_leaves(value: object) -> Iterator[object]:
    """Yield the scalars in `value`, except for message roles, which a template may rename."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_leaves(item)
    elif value is not None:
        yield value
