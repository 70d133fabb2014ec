"""Probes a chat template with small chats, to find how it ends a reply and which message features it renders."""

import json
from enum import Enum, auto
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from packtrain.data.chat.errors import UnrenderableRowError, UnsupportedTemplateError
from packtrain.data.chat.message_content import THINK_END_TAG, THINK_START_TAG, Message, split_reasoning
from packtrain.data.chat.messages import Chat
from packtrain.data.chat.template import ChatTemplate
from packtrain.data.formats.annotations import count_common_prefix
from packtrain.data.readers.rows import BadRowError

# The contents of the probe chats, which occur in no template.
_QUESTION_SENTINEL = "ZqaskZq"
_REPLY_SENTINEL = "ZqreplyZq"
_EXTRA_SENTINEL = "ZqmoreZq"
_REASONING_SENTINEL = "ZqwhyZq"
_TOOL_SENTINEL = "ZqtoolZq"
_ARGUMENT_SENTINEL = "ZqvalueZq"
_USER_MESSAGE: Message = {"role": "user", "content": _QUESTION_SENTINEL}
_ASSISTANT_MESSAGE: Message = {"role": "assistant", "content": _REPLY_SENTINEL}
_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Key."}},
    "required": ["key"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _TOOL_SENTINEL, "description": _EXTRA_SENTINEL, "parameters": _TOOL_PARAMETERS},
    }
]
_TOOL_CALL_MESSAGE: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"type": "function", "function": {"name": _TOOL_SENTINEL, "arguments": {"key": _ARGUMENT_SENTINEL}}}
    ],
}
_TOOL_RESULT_MESSAGE: Message = {"role": "tool", "content": _REPLY_SENTINEL}
_TEMPLATE_HINT = "Use a template that can, such as chat_template: chatml."


class _ReasoningSupport(Enum):
    """Where a template reads a reply's reasoning from."""

    NO_FIELD = auto()
    """It ignores `reasoning_content` and `thinking`. It may still render tags in the content."""
    FIELD_ONLY = auto()
    FIELD_OR_TAGS = auto()


class _ToolCallStyle(NamedTuple):
    """The layout in which a template expects tool calls."""

    has_ids: bool
    arguments_as_text: bool
    empty_content_fields: dict[str, Any]
    """The keys that replace `content` in a message that only calls tools."""


def prepend_reasoning(reasoning: str, answer: str) -> str:
    return f"{THINK_START_TAG}\n{reasoning}\n{THINK_END_TAG}\n\n{answer}"


def _replace_invalid_call_ids(messages: list[Message]) -> list[Message]:
    """Give each tool call and its result an id of nine letters or digits, which Mistral's templates require."""
    new_ids: dict[str, str] = {}

    def replace_id(item: dict[str, Any], key: str) -> dict[str, Any]:
        if key not in item or (len(old_id := str(item[key])) == 9 and old_id.isalnum()):
            return item
        return {**item, key: new_ids.setdefault(old_id, f"id{len(new_ids):07}")}

    return [
        {**message, "tool_calls": [replace_id(call, "id") for call in message["tool_calls"]]}
        if "tool_calls" in message
        else replace_id(message, "tool_call_id")
        for message in messages
    ]


class TemplateCapabilities:
    """What `template` can render, and how it ends a reply. Tool, role and reasoning support is probed on first use.

    A marker is a string that looks like a control token, and a terminator is the marker that ends a reply.
    """

    def __init__(self, template: ChatTemplate, eos_token: str | None, eot_tokens: tuple[str, ...]) -> None:
        self.template = template
        self._role_support_cache: dict[tuple[str, bool], bool] = {}
        prompt_suffix = self._render_suffix(_QUESTION_SENTINEL, [_USER_MESSAGE], add_generation_prompt=True)
        last_reply_suffix = self._render_suffix(_REPLY_SENTINEL, [_USER_MESSAGE, _ASSISTANT_MESSAGE])
        middle_reply_suffix = self._render_suffix(
            _REPLY_SENTINEL, [_USER_MESSAGE, _ASSISTANT_MESSAGE, {"role": "user", "content": _EXTRA_SENTINEL}]
        )
        if prompt_suffix is None or last_reply_suffix is None:
            message = "the template cannot render a plain text chat of a user and an assistant."
            raise UnsupportedTemplateError(f"{message} {_TEMPLATE_HINT}", "chat_template")
        self.supports_multi_turn = middle_reply_suffix is not None
        """False for a template of one question and its answer, such as the one that a run on Alpaca rows saves."""
        middle_reply_suffix = middle_reply_suffix or last_reply_suffix

        self.terminator = self._find_terminator(prompt_suffix, last_reply_suffix, middle_reply_suffix, eot_tokens)
        self.trailing_text = last_reply_suffix.partition(self.terminator)[2] if self.terminator else last_reply_suffix
        """The text that follows the last reply's terminator."""
        self.fallback_terminator: str | None = None
        """If replies have no terminator, what the model stops on: the next turn's marker, or else EOS."""
        if self.terminator is None:
            next_marker = template.marker_pattern.match(middle_reply_suffix)
            self.fallback_terminator = next_marker[0] if next_marker else eos_token

    def _find_terminator(
        self, prompt_suffix: str, last_reply_suffix: str, middle_reply_suffix: str, eot_tokens: tuple[str, ...]
    ) -> str | None:
        """Return the terminator, given the text after a question, after a final reply and after an earlier reply."""
        find_markers = self.template.marker_pattern.findall
        markers = find_markers(last_reply_suffix)
        if not markers:
            return None
        for marker in markers:
            if marker in eot_tokens:
                return marker
        shared_markers = markers[: count_common_prefix(markers, find_markers(middle_reply_suffix))]
        if not shared_markers:
            return markers[-1]
        # Some templates open the next reply even without `add_generation_prompt`.
        opens_next_reply = len(markers) > 1 and markers[-1:] == find_markers(prompt_suffix)[-1:]
        return shared_markers[0] if opens_next_reply else shared_markers[-1]

    def get_tool_call_terminator(self) -> str:
        """Return the marker that follows a tool call, for a template whose replies have no terminator."""
        messages = self._apply_tool_call_style([_USER_MESSAGE, _TOOL_CALL_MESSAGE, _TOOL_RESULT_MESSAGE])
        text = self.template.render_messages(messages)
        call_end = len(self.template.render_messages(messages[:-1]))
        next_marker = self.template.marker_pattern.match(text, call_end)
        return next_marker[0] if next_marker else self.fallback_terminator or ""

    def adapt_messages(self, chat: Chat) -> list[Message]:
        """Return the messages of `chat` in the template's layout. Raise BadRowError if it would omit any part."""
        if chat.tools and not self._supports_tools:
            raise UnrenderableRowError(f"the chat template cannot render tools. {_TEMPLATE_HINT}")
        messages = chat.messages
        if not self.supports_multi_turn and sum(message["role"] != "system" for message in messages[:-1]) > 1:
            raise UnrenderableRowError(
                f"the chat template cannot render more than one question and answer. {_TEMPLATE_HINT}"
            )
        if any("tool_calls" in message for message in messages):
            if self._restricts_call_ids:
                messages = _replace_invalid_call_ids(messages)
            messages = self._apply_tool_call_style(messages)
            has_parallel_calls = any(len(message.get("tool_calls", ())) > 1 for message in messages)
            if has_parallel_calls and not self._supports_parallel_calls:
                raise UnrenderableRowError(
                    f"the chat template cannot render several tool calls in a message. {_TEMPLATE_HINT}"
                )
        adapted = []
        for index, message in enumerate(messages):
            role = message["role"]
            if role == "assistant":
                if "reasoning_content" in message or THINK_END_TAG in (message.get("content") or ""):
                    message = self._adapt_reasoning(message)
            elif role != "user" and not self._supports_role(role, is_first=index == 0):
                # "developer" is OpenAI's newer name for the system role.
                if role != "developer" or not self._supports_role("system", is_first=index == 0):
                    raise UnrenderableRowError(
                        f'the chat template cannot render message {index + 1}, with role "{role}". {_TEMPLATE_HINT}'
                    )
                message = {**message, "role": "system"}
            adapted.append(message)
        return adapted

    def _adapt_reasoning(self, message: Message) -> Message:
        """Return `message` with its reasoning where the template reads it: in a field, or in tags in the content."""
        reasoning, answer = split_reasoning(message)
        field_message = {**message, "content": answer, "reasoning_content": reasoning, "thinking": reasoning}
        if message.get("reasoning_content", reasoning).strip() != reasoning:
            raise BadRowError(f"a reply has one reasoning in its field and another in {THINK_START_TAG} tags.")
        if "reasoning_content" not in message:
            return field_message if reasoning and self._reasoning_support is _ReasoningSupport.FIELD_ONLY else message
        if self._reasoning_support is not _ReasoningSupport.NO_FIELD:
            return field_message
        if THINK_START_TAG not in self.template.source and THINK_END_TAG not in self.template.source:
            raise UnrenderableRowError(f"the chat template cannot render reasoning. {_TEMPLATE_HINT}")
        other_fields = {key: value for key, value in message.items() if key != "reasoning_content"}
        return {**other_fields, "content": prepend_reasoning(reasoning, answer)}

    @cached_property
    def _reasoning_support(self) -> _ReasoningSupport:
        def render_reply(**fields: str) -> str:
            messages = [_USER_MESSAGE, {**_ASSISTANT_MESSAGE, **fields}]
            return self._render_suffix(_QUESTION_SENTINEL, messages, thinking_flags={"enable_thinking": True}) or ""

        field_rendering = render_reply(reasoning_content=_REASONING_SENTINEL, thinking=_REASONING_SENTINEL)
        if _REASONING_SENTINEL not in field_rendering:
            return _ReasoningSupport.NO_FIELD
        tagged_rendering = render_reply(content=prepend_reasoning(_REASONING_SENTINEL, _REPLY_SENTINEL))
        if field_rendering.count(THINK_END_TAG) == tagged_rendering.count(THINK_END_TAG) == 1:
            return _ReasoningSupport.FIELD_OR_TAGS
        return _ReasoningSupport.FIELD_ONLY

    @cached_property
    def _supports_tools(self) -> bool:
        return self._can_render(_TOOL_SENTINEL, [_USER_MESSAGE], tools=_TOOLS, add_generation_prompt=True)

    @cached_property
    def _restricts_call_ids(self) -> bool:
        message = {**_TOOL_CALL_MESSAGE, "tool_calls": [{**_TOOL_CALL_MESSAGE["tool_calls"][0], "id": "call_1"}]}
        messages = self._apply_tool_call_style([_USER_MESSAGE, message])
        return not self._can_render(_QUESTION_SENTINEL, messages, tools=_TOOLS)

    @cached_property
    def _supports_parallel_calls(self) -> bool:
        second_call = {
            "type": "function",
            "function": {"name": _TOOL_SENTINEL, "arguments": {"key": _REASONING_SENTINEL}},
        }
        message = {**_TOOL_CALL_MESSAGE, "tool_calls": [*_TOOL_CALL_MESSAGE["tool_calls"], second_call]}
        messages = self._apply_tool_call_style([_USER_MESSAGE, message])
        return _REASONING_SENTINEL in (self._render_suffix(_ARGUMENT_SENTINEL, messages, tools=_TOOLS) or "")

    def _supports_role(self, role: str, is_first: bool) -> bool:
        if (role, is_first) not in self._role_support_cache:
            self._role_support_cache[role, is_first] = self._probe_role(role, is_first)
        return self._role_support_cache[role, is_first]

    def _probe_role(self, role: str, is_first: bool) -> bool:
        """Return whether the template renders a message from `role`, as the first one if `is_first` or a later one."""
        message = {"role": role, "content": _EXTRA_SENTINEL}
        if role == "tool":
            messages = self._apply_tool_call_style([_USER_MESSAGE, _TOOL_CALL_MESSAGE, message])
        elif is_first:
            messages = [message, _USER_MESSAGE]
        else:
            messages = [_USER_MESSAGE, _ASSISTANT_MESSAGE, message, _USER_MESSAGE]
        if not self._can_render(_EXTRA_SENTINEL, messages, add_generation_prompt=True):
            return False
        if role == "system" and not is_first:
            # Some templates keep only the last system message.
            messages = [{"role": role, "content": _REASONING_SENTINEL}, *messages]
            return self._can_render(_REASONING_SENTINEL, messages, add_generation_prompt=True)
        return True

    @cached_property
    def _tool_call_style(self) -> _ToolCallStyle:
        """The first style in which the template renders a call that is neither escaped twice nor a Python repr."""
        empty_content_variants: tuple[dict[str, Any], ...] = ({}, {"content": ""}, {"content": None})
        for values in product((False, True), (False, True), empty_content_variants):
            style = _ToolCallStyle(*values)
            messages = self._apply_tool_call_style([_USER_MESSAGE, _TOOL_CALL_MESSAGE, _TOOL_RESULT_MESSAGE], style)
            rendered_call = self._render_suffix(_QUESTION_SENTINEL, messages[:2], tools=_TOOLS) or ""
            is_malformed = "None" in rendered_call or "{'key'" in rendered_call or '\\"' in rendered_call
            if (
                _TOOL_SENTINEL in rendered_call
                and _ARGUMENT_SENTINEL in rendered_call
                and not is_malformed
                and self._render_suffix(_QUESTION_SENTINEL, messages, tools=_TOOLS, add_generation_prompt=True)
            ):
                return style
        raise UnrenderableRowError(f"the chat template cannot render tool calls. {_TEMPLATE_HINT}")

    def _apply_tool_call_style(self, messages: list[Message], style: _ToolCallStyle | None = None) -> list[Message]:
        """Return `messages` with their tool calls and results in `style`, which defaults to the template's."""
        style = style or self._tool_call_style
        converted = []
        # The calls that have no result yet, in reverse order.
        pending_calls = []
        for message_index, message in enumerate(messages):
            if "tool_calls" in message:
                calls = [dict(call) for call in message["tool_calls"]]
                for call_index, call in enumerate(calls):
                    if style.has_ids:
                        call.setdefault("id", f"c{message_index:05}{call_index:03}")
                    if style.arguments_as_text:
                        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
                        call["function"] = {**call["function"], "arguments": arguments}
                message = {**message, "tool_calls": calls}
                pending_calls = calls[::-1]
                if not message["content"]:
                    del message["content"]
                    message.update(style.empty_content_fields)
            elif message["role"] == "tool" and style.has_ids and pending_calls:
                message = {"tool_call_id": pending_calls.pop()["id"], **message}
            converted.append(message)
        return converted

    def _can_render(self, sentinel: str, messages: list[Message], **render_options: Any) -> bool:
        return self._render_suffix(sentinel, messages, **render_options) is not None

    def _render_suffix(self, sentinel: str, messages: list[Message], **render_options: Any) -> str | None:
        """Return the rendered text after `sentinel`, or None if the template fails on `messages` or omits it."""
        try:
            _, separator, suffix = self.template.render_messages(messages, **render_options).partition(sentinel)
        except BadRowError:
            return None
        return suffix if separator else None
