"""Reads a row's chat in any supported layout, such as OpenAI's or ShareGPT's, as normalized messages."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from packtrain.config.schema.data import DataConfig, DatasetConfig
from packtrain.data.chat.message_content import (
    MASKED_SPANS_KEY,
    REASONING_KEYS,
    TOOL_CALL_ROLES,
    Message,
    append_tool_calls,
    normalize_content,
    normalize_tools,
)
from packtrain.data.formats.row_fields import (
    HISTORY_FIELDS,
    SYSTEM_FIELDS,
    TEMPLATE_FIELDS,
    TOOL_FIELDS,
    exclude_names,
    format_ignore_hint,
    read_history,
    read_system_prompt,
    read_template_arguments,
    require_object,
    select_fields,
)
from packtrain.data.readers.field_names import FieldRole, get_role, split_words
from packtrain.data.readers.json import parse_json, parse_list
from packtrain.data.readers.rows import BadRowError, RawRow, describe_type, get_field, get_text_field, normalize_key
from packtrain.errors import UserError

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", *TOOL_CALL_ROLES)},
}
_KEY_ALIASES = {
    "from": "role",
    "value": "content",
    "train": "weight",
    "training": "weight",
    **dict.fromkeys(REASONING_KEYS, "reasoning_content"),
}
_MAX_TRACKED_KEYS = 1000
# An exchange is one object with a key for each role, such as {"human": ..., "assistant": ...}.
_EXCHANGE_ORDER = ("system", "user", "assistant")
_EXCHANGE_ROLES: dict[FieldRole | None, str] = {
    FieldRole.SYSTEM: "system",
    **dict.fromkeys((FieldRole.PROMPT, FieldRole.CONTENT, FieldRole.USER), "user"),
    **dict.fromkeys((FieldRole.OUTPUT, FieldRole.ASSISTANT), "assistant"),
}
# ms-swift's flags, which apply only to the assistant's messages.
_LOSS_KEYS = ("loss", "loss_scale")
# Other tools' training flags. In some a true value means trained and in others masked, so none is read by default.
_MASK_KEYS = {"mask", "masked", "loss_mask", "step_loss_mask", "trainable", "train_on", "label_mask"}
_KNOWN_KEYS = {
    "role",
    "content",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "name",
    "tools",
    *TOOL_FIELDS,
    MASKED_SPANS_KEY,
}


def is_chat(value: object) -> bool:
    """Return whether `value` is a message or a list of messages, which a table holds as JSON text."""
    return isinstance(value, list | dict) or bool(re.match(r'\s*\[?\s*\{\s*"(role|content|from)"', str(value)))


class Chat(NamedTuple):
    """A normalized conversation."""

    messages: list[Message]
    """Each has `role`, text `content`, and optionally `reasoning_content` and `tool_calls` with parsed arguments."""
    train_flags: list[bool]
    """Whether each message is trained."""
    tools: list[Any] | None = None
    template_arguments: Mapping[str, Any] = MappingProxyType({})
    prompt_length: int = 0
    """The number of messages before an answer that the row holds in a separate field."""


class ChatReader:
    """Converts the rows of `dataset` to `Chat`s, and applies its role and key mappings."""

    def __init__(self, config: DataConfig, dataset: DatasetConfig) -> None:
        self.dataset = dataset
        self.is_legacy = config.has_legacy_rows
        self.fields = (dataset.field_messages,) if dataset.field_messages else MESSAGE_FIELDS
        self.messages_field = self.fields[0]
        """The field under which a caller passes messages to `read_chat`."""
        named_fields = (*self.fields, dataset.field_tools, dataset.field_system)
        self.optional_fields = exclude_names(
            (*SYSTEM_FIELDS, *HISTORY_FIELDS, *TOOL_FIELDS, *TEMPLATE_FIELDS), named_fields
        )
        self.role_aliases = _build_role_aliases(dataset, self.is_legacy)
        if unknown_roles := [role for role in dataset.roles_to_train if normalize_key(role) not in self.role_aliases]:
            raise UserError(f'unknown role "{unknown_roles[0]}".', "roles_to_train")
        self.trained_roles = {self.role_aliases[normalize_key(role)] for role in dataset.roles_to_train}
        configured_aliases = _read_configured_key_aliases(dataset)
        self.key_aliases = _merge_key_aliases(configured_aliases)
        self.source_keys = {canonical_key: source_key for source_key, canonical_key in configured_aliases.items()}
        self.seen_keys: set[str] = set()

    def build_message(self, role: str, content: str) -> Message:
        """Return a raw message under the keys that this dataset uses for the role and the content."""
        return {self.source_keys.get("role", "role"): role, self.source_keys.get("content", "content"): content}

    def get_notices(self) -> list[str]:
        unknown_keys = sorted(self.seen_keys - _KNOWN_KEYS)
        return [f"message keys that packtrain does not read: {', '.join(unknown_keys)[:200]}"] if unknown_keys else []

    def read_chat(self, row: RawRow, answer: Sequence[Any] | None = None) -> Chat:
        """Return the chat in `row`. If `answer` is given, its messages are appended, and only they are trained."""
        row = {self.messages_field: row} if isinstance(row, list) else require_object(row)
        for name in self.fields:
            if (raw_messages := get_field(row, name)) is not None:
                break
        else:
            raise BadRowError(
                f'no field "{self.messages_field}". The row has: {", ".join(map(str, row))}. Set field_messages.'
            )
        raw_messages = parse_list(raw_messages, self.messages_field)
        chat = Chat(*self._read_messages(raw_messages))
        if answer is not None:
            answer_messages, answer_train_flags = self._read_messages(answer, first_number=len(raw_messages) + 1)
            chat.messages.extend(answer_messages)
            chat.train_flags.extend(answer_train_flags)
        if len(row) > 1 and chat.messages:
            chat = self._add_row_fields(chat, row)
        if self.dataset.drop_system_message and chat.messages and chat.messages[0]["role"] == "system":
            del chat.messages[0], chat.train_flags[0]
        return chat if answer is None else mask_prompt(chat, len(chat.messages) - len(answer_messages))

    def _add_row_fields(self, chat: Chat, row: dict[str, Any]) -> Chat:
        """Return `chat` with the system prompt, history, tools and template arguments from the fields of `row`."""
        optional_fields = select_fields(row, self.optional_fields)
        system = get_text_field(row, self.dataset.field_system)
        tools = get_field(row, self.dataset.field_tools)
        has_system_message = chat.messages[0]["role"] == "system"
        if optional_fields:
            arguments = read_template_arguments(optional_fields)
            argument_tools = arguments.pop("tools", None)
            tools = tools or optional_fields.get("functions") or argument_tools
            system = system or read_system_prompt(optional_fields)
            chat = chat._replace(template_arguments=arguments)
            history = [
                {"role": role, "content": content}
                for exchange in read_history(optional_fields)
                for role, content in zip(("user", "assistant"), exchange, strict=True)
            ]
            start = 1 if has_system_message else 0
            chat.messages[start:start] = history
            chat.train_flags[start:start] = [message["role"] in self.trained_roles for message in history]
        if system and not has_system_message:
            chat.messages.insert(0, {"role": "system", "content": system})
            chat.train_flags.insert(0, "system" in self.trained_roles)
        elif system and chat.messages[0]["content"] != system:
            name = next(iter(select_fields(row, (self.dataset.field_system, *SYSTEM_FIELDS))))
            raise BadRowError(
                f'"{name}" and the first message are different system prompts. {format_ignore_hint(name)}'
            )
        return chat._replace(tools=normalize_tools(tools)) if tools else chat

    def _read_messages(self, raw_messages: Sequence[Any], first_number: int = 1) -> tuple[list[Message], list[bool]]:
        messages: list[Message] = []
        train_flags: list[bool] = []
        for message_number, raw_message in enumerate(raw_messages, first_number):
            try:
                self._append_message(raw_message, messages, train_flags)
            except BadRowError as error:
                raise BadRowError(f"message {message_number}: {error}") from None
        return messages, train_flags

    def _append_message(self, raw_message: object, messages: list[Message], train_flags: list[bool]) -> None:
        """Normalize `raw_message`, and add it to `messages` and its flag to `train_flags`."""
        if isinstance(raw_message, str) and raw_message.startswith("{"):
            raw_message = parse_json(raw_message)
        if not isinstance(raw_message, dict):
            raise BadRowError(f"it is {describe_type(raw_message)}, not an object with a role and content.")
        key_aliases = self.key_aliases
        message = {
            key_aliases.get(name := key.lower(), name): value for key, value in raw_message.items() if value is not None
        }
        if "role" not in message:
            for exchange_message in self._split_exchange(raw_message):
                self._append_message(exchange_message, messages, train_flags)
            return
        name = message["role"]
        role = self.role_aliases.get(name if name in ("user", "assistant") else normalize_key(name))
        if role is None:
            raise BadRowError(f'unknown role "{message["role"]}". Map it, as in roles: {{assistant: [...]}}.')
        message["role"] = role
        is_trained = role in self.trained_roles
        if len(message) != 2 or type(message.get("content")) is not str or role in TOOL_CALL_ROLES:
            is_trained = self._normalize_message(message, raw_message)
            if role == "tool_call" and messages and messages[-1]["role"] == "assistant":
                append_tool_calls(messages[-1], train_flags[-1], message, is_trained)
                train_flags[-1] = is_trained
                return
        messages.append(message)
        train_flags.append(is_trained)

    def _split_exchange(self, exchange: dict[str, Any]) -> list[Message]:
        """Return a message for each key of an exchange, such as `{"human": ..., "assistant": ...}`."""
        keys_by_role = {self.role_aliases.get(normalize_key(key)) or _infer_exchange_role(key): key for key in exchange}
        has_repeated_role = len(keys_by_role) < len(exchange)
        if has_repeated_role or not {"user", "assistant"} <= keys_by_role.keys() <= {*_EXCHANGE_ORDER}:
            raise BadRowError(
                f'no "role" among {", ".join(exchange)}. Set message_property_mappings, or, if each key holds a '
                "message, roles: {user: [KEY], assistant: [KEY]}."
            )
        contents = {role: exchange[keys_by_role[role]] for role in _EXCHANGE_ORDER if role in keys_by_role}
        return [
            self.build_message(role, content or "") for role, content in contents.items() if content or role != "system"
        ]

    def _normalize_message(self, message: Message, raw_message: dict[str, Any]) -> bool:
        """Normalize `message`, which is `raw_message` under the canonical keys, and return whether it is trained."""
        if not any(
            self.key_aliases.get(key.lower(), key.lower()) in ("content", "tool_calls", "function_call")
            for key in raw_message
        ):
            raise BadRowError(f'no "content" among {", ".join(raw_message)}. Set message_property_mappings.')
        role = "assistant" if message["role"] in TOOL_CALL_ROLES else message["role"]
        flag = self._pop_train_flag(message, role)
        if not self.is_legacy:
            _reject_unsupported_keys(message)
            if message.get("refusal") and not message.get("content"):
                message["content"] = message.pop("refusal")
        if self.is_legacy or not message.get("train_detail"):
            message.pop("train_detail", None)

        def read_part_flag(part: object) -> bool | None:
            if self.is_legacy or not isinstance(part, dict):
                return None
            return self._pop_train_flag(
                {self.key_aliases.get(key.lower(), key.lower()): part[key] for key in part}, role
            )

        is_trained = normalize_content(message, role in self.trained_roles if flag is None else flag, read_part_flag)
        if len(self.seen_keys) < _MAX_TRACKED_KEYS:
            self.seen_keys.update(message)
        return is_trained

    def _pop_train_flag(self, fields: dict[str, Any], role: str) -> bool | None:
        """Remove and return the training flag in the `fields` of a message or a content part, or None."""
        flags = {"weight": fields.pop("weight", None)}
        if not (self.dataset.message_field_training or self.is_legacy):
            if mask_keys := [key for key in fields if key in _MASK_KEYS and fields[key] is not None]:
                hint = "Set message_field_training to it if 1 means trained, or to weight to ignore it."
                raise BadRowError(f'"{min(mask_keys)}" may say whether it is trained. {hint}')
            loss_flags = {key: fields.pop(key) for key in _LOSS_KEYS if key in fields}
            # LLaMA-Factory's flag, which applies to every role.
            flags["loss_weight"] = fields.pop("loss_weight", None)
            if role == "assistant":
                flags |= loss_flags
        flags = {key: value for key, value in flags.items() if value is not None}
        for key, value in flags.items():
            if value not in (0, 1):
                raise BadRowError(f"its {key} is {value!r}, but should be 0 or 1.")
        return all(flags.values()) if flags else None


def _build_role_aliases(dataset: DatasetConfig, is_legacy: bool) -> dict[str, str]:
    """Return the canonical role for each normalized role name, including those in `dataset.roles`."""
    aliases = dict(_ROLE_ALIASES)
    for role, names in dataset.roles.items():
        role_key = normalize_key(role)
        name_keys = list(map(normalize_key, names))
        if role_key not in _ROLE_ALIASES and not _ROLE_ALIASES.keys().isdisjoint(name_keys):
            raise UserError(f"each key is a role, and its list holds the aliases: {{{names[0]}: [{role}]}}.", "roles")
        aliases |= dict.fromkeys([role_key, *name_keys], _ROLE_ALIASES.get(role_key, role))
    if not is_legacy:
        # A tool call becomes the assistant's message in any case, and its content must still be parsed as a call.
        aliases |= {role: role for role in TOOL_CALL_ROLES if aliases[role] == "assistant"}
    return aliases


def _read_configured_key_aliases(dataset: DatasetConfig) -> dict[str, str]:
    """Return the canonical key for each message key that `dataset` names."""
    source_keys = {
        "role": dataset.message_field_role,
        "content": dataset.message_field_content,
        "weight": dataset.message_field_training,
        "train_detail": dataset.message_field_training_detail,
        "reasoning_content": dataset.field_thinking,
        **dataset.message_property_mappings,
    }
    return {
        normalize_key(source_key): _KEY_ALIASES.get(key, key) for key, source_key in source_keys.items() if source_key
    }


def _merge_key_aliases(configured_aliases: dict[str, str]) -> dict[str, str]:
    """Return the default key aliases with `configured_aliases`. A configured property is read from no other key."""
    aliases = dict(_KEY_ALIASES)
    for default_key in (*_KEY_ALIASES, *configured_aliases.values()):
        if aliases.get(default_key, default_key) in configured_aliases.values():
            aliases[default_key] = f"unmapped {default_key}"
    return aliases | configured_aliases


def _infer_exchange_role(key: str) -> str | None:
    """Return the role of the message under `key` in an exchange such as `{"input": ..., "output": ...}`."""
    if split_words(key)[-1:] == ["system"]:
        return "system"
    return _EXCHANGE_ROLES.get(get_role(key))


def _reject_unsupported_keys(message: Message) -> None:
    for key in ("images", "videos", "audios"):
        if message.get(key):
            raise BadRowError(f'it has "{key}", but only text can be trained.')
    if message.get("channel") == "analysis":
        raise BadRowError('its "channel" is analysis. Put the reasoning in the "thinking" key of the reply.')


def mask_prompt(chat: Chat, prompt_length: int) -> Chat:
    """Return `chat` with its first `prompt_length` messages untrained."""
    return chat._replace(
        train_flags=[False] * prompt_length + chat.train_flags[prompt_length:], prompt_length=prompt_length
    )
