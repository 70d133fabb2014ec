"""Normalizes a message's content parts, reasoning, tool calls and training flags."""

import json
import re
from collections.abc import Callable
from typing import Any

from packtrain.data.formats.annotations import Span
from packtrain.data.readers.json import parse_json, parse_list
from packtrain.data.readers.rows import BadRowError, describe_type, to_text

# A normalized message always has `role` and `content`, so one of length 2 is plain text and can take the fast paths.
Message = dict[str, Any]

THINK_START_TAG = "<think>"
THINK_END_TAG = "</think>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TOOL_CALL_ROLES = ("function_call", "tool_call")
TEXT_KEYS = ("reasoning_content", "content")
# The message key that maps each of TEXT_KEYS to its untrained character spans.
MASKED_SPANS_KEY = "masked spans"

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_TOOL_CALL_PATTERN = re.compile(r"<tool_call>(.*?)</tool_call>\s*(?=<tool_call>|$)", re.DOTALL)
_MASKED_TOOL_CALL_MESSAGE = "a tool call cannot be masked in a message that is otherwise trained."


def split_reasoning(message: Message) -> tuple[str, str]:
    """Return a reply's reasoning and its answer. The reasoning is in tags before the answer, or in its own key."""
    content = message.get("content") or ""
    prefix, separator, answer = content.partition(THINK_END_TAG)
    if separator and prefix.lstrip().startswith(THINK_START_TAG):
        return prefix.lstrip().removeprefix(THINK_START_TAG).strip(), answer.lstrip()
    return message.get("reasoning_content", "").strip(), content


def normalize_content(message: Message, is_trained: bool, read_flag: Callable[[object], bool | None]) -> bool:
    """Rewrite `message` in place as `content`, `reasoning_content` and `tool_calls`. Return whether any is trained.

    `read_flag` returns a content part's own training flag. A part that has none inherits `is_trained`.
    """
    parts: dict[str, list[tuple[Any, bool]]] = {"reasoning_content": [], "content": [], "tool_calls": []}

    def add_parts(key: str, raw_value: object) -> None:
        if not isinstance(raw_value, list):
            parts[key].append((to_text(raw_value, key), is_trained))
            return
        for part in raw_value:
            part_key, value = _read_content_part(part, key)
            flag = read_flag(part)
            parts[part_key].append((value, is_trained if flag is None else flag))

    content = message.get("content", "")
    calls = [
        *parse_list(message.pop("tool_calls", []), "tool_calls"),
        *filter(None, [message.pop("function_call", None)]),
    ]
    add_parts("reasoning_content", message.pop("reasoning_content", ""))
    if message["role"] in TOOL_CALL_ROLES:
        reasoning, content_calls = _parse_tool_calls(content)
        add_parts("reasoning_content", reasoning)
        message["role"] = "assistant"
        calls = content_calls or calls
    elif message["role"] == "tool" and not (isinstance(content, str) or _is_text_parts(content)):
        add_parts("content", json.dumps(content, ensure_ascii=False, default=str))
    else:
        add_parts("content", content)
    parts["tool_calls"][:0] = [(call, is_trained) for call in calls]
    if "train_detail" in message:
        parts["content"] = _split_at_offsets("".join(text for text, _ in parts["content"]), message.pop("train_detail"))

    for key in TEXT_KEYS:
        if (text := "".join(text for text, _ in parts[key])) or key == "content":
            message[key] = text
    if parts["tool_calls"]:
        message["tool_calls"] = [_normalize_tool_call(call) for call, _ in parts["tool_calls"]]

    flags = {flag for values in parts.values() for value, flag in values if value}
    if len(flags) > 1:
        if not all(flag for _, flag in parts["tool_calls"]):
            raise BadRowError(_MASKED_TOOL_CALL_MESSAGE)
        message[MASKED_SPANS_KEY] = {key: _find_masked_spans(parts[key]) for key in TEXT_KEYS}
    return any(flags) if flags else is_trained


def append_tool_calls(reply: Message, is_reply_trained: bool, message: Message, is_trained: bool) -> None:
    """Move the tool calls of `message` into the preceding `reply`, which is then trained if `is_trained`."""
    if is_reply_trained != is_trained:
        if is_reply_trained or "tool_calls" in reply:
            raise BadRowError(_MASKED_TOOL_CALL_MESSAGE)
        reply[MASKED_SPANS_KEY] = {key: [(0, len(reply[key]))] for key in TEXT_KEYS if key in reply}
    reply["tool_calls"] = [*reply.get("tool_calls", ()), *message.get("tool_calls", ())]
    if "reasoning_content" in message:
        reply["reasoning_content"] = reply.get("reasoning_content", "") + message["reasoning_content"]


def normalize_tools(raw_tools: object) -> list[Any] | None:
    """Return the tools as `{"type": "function", "function": ...}` objects, or None if there are none."""
    tools = [parse_json(tool) if isinstance(tool, str) else tool for tool in parse_list(raw_tools or [], "tools")]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRowError("each tool should be an object with a name and parameters.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _is_text_parts(content: object) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") == "text" for part in content)
    )


def _read_content_part(part: object, text_key: str) -> tuple[str, Any]:
    """Return the message key that `part` belongs under, which is `text_key` for a text part, and its value."""
    if isinstance(part, str):
        return text_key, part
    part_type = str(part.get("type") or "text") if isinstance(part, dict) else describe_type(part)
    if not isinstance(part, dict) or part_type not in (*_TEXT_TYPES, "tool_call", *REASONING_KEYS):
        raise BadRowError(f"a content part is {part_type}, but only text, reasoning and tool calls can be trained.")
    value = next((part[key] for key in (part_type, "text", "value", "content") if part.get(key) is not None), None)
    if value is None:
        raise BadRowError(f'a {part_type} part has no "text".')
    if part_type == "tool_call":
        return "tool_calls", value
    message_key = "reasoning_content" if part_type in REASONING_KEYS else text_key
    return message_key, to_text(value, part_type)


def _split_at_offsets(text: str, details: object) -> list[tuple[str, bool]]:
    """Split `text` into (text, is_trained) parts by `details`, which is axolotl's `train_detail`.

    `end_offset` is inclusive, and characters outside every range are not trained.
    """
    parts = []
    position = 0
    for detail in parse_list(details, "train_detail"):
        begin, end, flag = (
            detail.get(key) if isinstance(detail, dict) else None for key in ("begin_offset", "end_offset", "train")
        )
        if not (isinstance(begin, int) and isinstance(end, int) and flag in (0, 1)):
            raise BadRowError('each entry of train_detail needs "begin_offset", "end_offset" and "train".')
        if not position <= begin <= end <= len(text):
            raise BadRowError(
                f"train_detail's range {begin} to {end} overlaps the one before it, "
                f"or is outside the content's {len(text)} characters."
            )
        parts += [(text[position:begin], False), (text[begin : end + 1], bool(flag))]
        position = end + 1
    return [*parts, (text[position:], False)]


def _find_masked_spans(parts: list[tuple[str, bool]]) -> list[Span]:
    spans = []
    position = 0
    for text, is_trained in parts:
        if text and not is_trained:
            spans.append((position, position + len(text)))
        position += len(text)
    return spans


def _parse_tool_calls(content: object) -> tuple[str, list[Any]]:
    """Return the reasoning and the calls in the `content` of a message that has one of `TOOL_CALL_ROLES`."""
    reasoning = ""
    if isinstance(content, str) and content:
        reasoning, text = split_reasoning({"content": content})
        is_tagged = text.lstrip().startswith("<tool_call>") and not _TOOL_CALL_PATTERN.sub("", text).strip()
        content = _TOOL_CALL_PATTERN.findall(text) if is_tagged else parse_json(text)
    if isinstance(content, list):
        return reasoning, content
    return reasoning, [] if content == "" else [content]


def _normalize_tool_call(raw_call: object) -> dict[str, Any]:
    """Return `raw_call` in OpenAI's layout, but with its arguments parsed."""
    call = parse_json(raw_call) if isinstance(raw_call, str) else raw_call
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRowError("a tool call has no name.")
    argument_keys = [
        key for key in function if key not in ("name", "id", "type", "index") and function[key] is not None
    ]
    if len(argument_keys) > 1 and "arguments" not in argument_keys:
        raise BadRowError(f'a tool call has no "arguments" among {", ".join(argument_keys)}.')
    # The only other key, such as `args` or `input`, holds the arguments.
    argument_key = "arguments" if "arguments" in argument_keys else next(iter(argument_keys), "")
    arguments = function.get(argument_key) or {}
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except BadRowError as error:
        raise BadRowError(f"the arguments of {function['name']} are {error}") from None
    if not isinstance(arguments, dict):
        raise BadRowError(f"the arguments of {function['name']} are {describe_type(arguments)}, not an object.")
    id_field = {"id": call["id"]} if call.get("id") else {}
    return {**id_field, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
