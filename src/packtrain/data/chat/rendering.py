"""Renders each trained reply after exactly the prompt that inference would build for it."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from packtrain.data.chat.capabilities import TemplateCapabilities, prepend_reasoning
from packtrain.data.chat.message_content import THINK_END_TAG, THINK_START_TAG, Message, split_reasoning
from packtrain.data.chat.windowed_rendering import BranchText, RenderedWindow, ResponseSpan, join_windows, split_windows
from packtrain.data.formats.annotations import count_common_prefix
from packtrain.data.readers.rows import BadRowError

Tools = list[Any] | None
LengthCheck = Callable[[Sequence[RenderedWindow], BranchText], None]

# A chat with more trained replies than this is rendered a few at a time, if the template allows it.
_LONG_CHAT_REPLY_COUNT = 12
_EMPTY_THINK_PATTERN = re.compile(rf"\s*(?:{THINK_START_TAG})?\s*(?:{THINK_END_TAG}\s*)?")
_PLACEHOLDER = "\ue000"
# Markers are searched for only within these distances, in characters, which keeps each search constant in time.
_MAX_MARKER_CHARS = 64
_MAX_GENERATION_PROMPT_CHARS = 128


class _ChatLayout(NamedTuple):
    """The text that a template writes around the contents of a plain chat with a given sequence of roles."""

    separators: list[str]
    """The text before, between and after the messages' contents."""
    replies: list[ResponseSpan]
    """`start` is relative to the start of the reply's content, and the other offsets are relative to its end."""


class TurnRenderer:
    """Renders chats with one template and locates their replies.

    It adds each reply's thinking mode to `thinking_modes`, where None stands for the template's default.
    """

    def __init__(self, capabilities: TemplateCapabilities, thinking_modes: set[bool | None]) -> None:
        self.capabilities = capabilities
        self.template = capabilities.template
        self.thinking_flag_names = [
            name
            for name in ("enable_thinking", "thinking")
            if name in self.template.source and name not in self.template.arguments
        ]
        self._get_cached_layout = lru_cache(maxsize=1024)(self._infer_layout)
        self._thinking_modes = thinking_modes

    def get_shared_thinking_flags(self) -> dict[str, bool]:
        """Return the template variables that select the thinking mode, if all replies so far needed the same one."""
        for mode in (True, False):
            if self._thinking_modes == {mode}:
                return dict.fromkeys(self.thinking_flag_names, mode)
        return {}

    def render_branches(
        self,
        messages: Sequence[Message],
        tools: Tools,
        reply_indices: Sequence[int],
        check_length: LengthCheck | None = None,
    ) -> list[BranchText]:
        """Return the branches that contain the replies at `reply_indices`.

        A reply extends the previous branch if the template leaves that text unchanged, and otherwise starts a new one.
        Many branches take quadratic space, so `check_length` is called before they are built.
        """
        if not tools and reply_indices and _is_plain_chat(messages):
            roles = tuple(message["role"] for message in messages)
            if layout := self._get_cached_layout(roles, tuple(reply_indices)):
                text = self.template.render_messages(messages)
                if branch := _apply_layout(layout, messages, reply_indices, text):
                    return [branch]
        return self._render_turns(messages, tools, reply_indices, check_length)

    def _infer_layout(self, roles: tuple[str, ...], reply_indices: tuple[int, ...]) -> _ChatLayout | None:
        """Return the layout of plain chats with `roles`, or None unless they are one branch with each message once.

        With a layout, a chat is rendered once and checked against it, instead of being rendered twice for each reply.
        """
        messages = [{"role": role, "content": _PLACEHOLDER} for role in roles]
        try:
            if (
                len(reply_indices) > _LONG_CHAT_REPLY_COUNT
                and len(self._render_turns(messages[: reply_indices[1] + 1], None, reply_indices[:2])) > 1
            ):
                return None
            (text, replies), *other_branches = self._render_turns(messages, None, reply_indices)
        except BadRowError:
            return None
        separators = text.split(_PLACEHOLDER)
        if other_branches or len(separators) != len(roles) + 1:
            return None
        content_offsets = [end - 1 for end in accumulate(len(separator) + 1 for separator in separators)]
        relative_replies = []
        for index, reply in zip(reply_indices, replies, strict=True):
            content_start = content_offsets[index]
            content_end = content_start + len(_PLACEHOLDER)
            relative_replies.append(
                ResponseSpan(reply.start - content_start, reply.terminator_start - content_end, reply.end - content_end)
            )
        return _ChatLayout(separators, relative_replies)

    def _render_turns(
        self,
        messages: Sequence[Message],
        tools: Tools,
        reply_indices: Sequence[int],
        check_length: LengthCheck | None = None,
    ) -> list[BranchText]:
        """Return the same as `render_branches`, by rendering the chat up to each reply."""
        if len(reply_indices) > _LONG_CHAT_REPLY_COUNT and (
            windows := self._render_windows(messages, tools, reply_indices)
        ):
            (last_branch,) = self._render_turns(messages, tools, reply_indices[-1:])
            if check_length and any(len(window) > 1 for window in windows):
                check_length(windows, last_branch)
            if joined := join_windows(windows, last_branch):
                return joined
        branches: list[BranchText] = []
        for index in reply_indices:
            text, reply = self._render_turn(messages[: index + 1], tools)
            if branches and text.startswith(branches[-1].text[: branches[-1].replies[-1].end]):
                branches[-1] = BranchText(text, [*branches[-1].replies, reply])
            else:
                branches.append(BranchText(text, [reply]))
        if branches and reply_indices[-1] < len(messages) - 1:
            text, replies = branches[-1]
            if (full_text := self.template.render_messages(messages, tools)).startswith(text[: replies[-1].end]):
                branches[-1] = BranchText(full_text, replies)
        return branches

    def _render_windows(
        self, messages: Sequence[Message], tools: Tools, reply_indices: Sequence[int]
    ) -> list[RenderedWindow]:
        """Return the rendered windows, or an empty list if the template rejects one for not being a complete chat."""
        try:
            return [
                self._render_turns(window, tools, window_indices)
                for window, window_indices in split_windows(messages, reply_indices)
            ]
        except BadRowError:
            return []

    def _render_turn(self, messages: Sequence[Message], tools: Tools) -> tuple[str, ResponseSpan]:
        """Return the rendering of `messages`, whose last one is a reply, and the span of that reply."""
        reasoning, answer = split_reasoning(messages[-1])
        prompt, text = self._render_prompt_and_reply(messages, tools)
        default_prompt = prompt
        if not _is_continuation(prompt, text, reasoning):
            prompt, text = self._align_reply_with_prompt(messages, tools, reasoning, prompt, text)
        self._thinking_modes.add(None if prompt == default_prompt else bool(reasoning))

        tool_names = [call["function"]["name"] for call in messages[-1].get("tool_calls", ())]
        for required_text in (reasoning, answer.strip(), *tool_names):
            if text.find(required_text, len(prompt)) < 0:
                raise BadRowError(f"the chat template omits or changes part of a reply: {required_text[:40]!r}.")

        if terminator := self.capabilities.fallback_terminator:
            terminator = self.capabilities.get_tool_call_terminator() if tool_names else terminator
            text = text.removesuffix(self.capabilities.trailing_text) + terminator
            return text, ResponseSpan(len(prompt), len(text) - len(terminator), len(text))
        end = len(text.removesuffix(self.capabilities.trailing_text).rstrip())
        markers = self.template.marker_pattern.findall(text, max(end - _MAX_MARKER_CHARS, len(prompt)), end)
        terminator_start = end - len(markers[-1]) if markers and text.endswith(markers[-1], 0, end) else end
        return text, ResponseSpan(len(prompt), terminator_start, end)

    def _render_prompt_and_reply(
        self, messages: Sequence[Message], tools: Tools, thinking_flags: Mapping[str, bool] | None = None
    ) -> tuple[str, str]:
        """Return the generation prompt for the last of `messages`, and the rendering that includes it."""
        render = self.template.render_messages
        prompt = render(messages[:-1], tools, add_generation_prompt=True, thinking_flags=thinking_flags)
        return prompt, render(messages, tools, thinking_flags=thinking_flags)

    def _align_reply_with_prompt(
        self, messages: Sequence[Message], tools: Tools, reasoning: str, prompt: str, text: str
    ) -> tuple[str, str]:
        """Return a generation prompt and a text that continues it, given a `text` that does not continue `prompt`.

        Some templates render a finished reply differently from the prompt for one. The reply is then cut out of `text`
        and appended to the prompt, so that training sees what inference will.
        """
        if self.thinking_flag_names:
            # Inference would ask for a reply with reasoning in thinking mode, and for one without in the other.
            rerendered = self._render_prompt_and_reply(
                messages, tools, dict.fromkeys(self.thinking_flag_names, bool(reasoning))
            )
            if _is_continuation(*rerendered, reasoning):
                return rerendered
            if reasoning:
                prompt, text = rerendered

        reply = text[self._find_reply_start(messages, tools, prompt, text) :]
        has_open_think_tag = prompt.rstrip().endswith(THINK_START_TAG)
        if reasoning not in reply or (has_open_think_tag and not reasoning):
            answer = _EMPTY_THINK_PATTERN.sub("", reply, count=1)
            reply = prepend_reasoning(reasoning, answer)
        if has_open_think_tag:
            reply = reply.lstrip().removeprefix(THINK_START_TAG).removeprefix(prompt[len(prompt.rstrip()) :])
        return prompt, prompt + reply

    def _find_reply_start(self, messages: Sequence[Message], tools: Tools, prompt: str, text: str) -> int:
        """Return the offset in `text`, the rendering of `messages`, at which the reply to `prompt` starts."""
        prefix_length = count_common_prefix(prompt, text)
        if prefix_length == len(prompt):
            return prefix_length
        question_suffix = (messages[-2].get("content") or "").strip()[-20:]
        if prefix_length >= prompt.rfind(question_suffix) + len(question_suffix) > len(question_suffix):
            # The texts diverge after the question. If that is inside a marker, the reply starts with that marker.
            later_markers = (
                marker
                for marker in self.template.marker_pattern.finditer(text, max(prefix_length - _MAX_MARKER_CHARS, 0))
                if marker.end() > prefix_length
            )
            return min(next((marker.start() for marker in later_markers), prefix_length), prefix_length)
        # The texts diverge earlier, as when the system prompt moves to the last user message. Find the prompt's suffix.
        placeholder_text = self.template.render_messages(
            [*messages[:-1], {"role": "assistant", "content": _PLACEHOLDER}], tools
        )
        reply_prefix = placeholder_text[: placeholder_text.rfind(_PLACEHOLDER)]
        prompt_search_start = max(len(prompt) - _MAX_GENERATION_PROMPT_CHARS, 0)
        reply_search_start = max(len(reply_prefix) - _MAX_GENERATION_PROMPT_CHARS, 0)
        for marker in reversed(list(self.template.marker_pattern.finditer(prompt, prompt_search_start))):
            prompt_suffix = prompt[marker.start() : marker.end()] + prompt[marker.end() :].partition("<")[0]
            start = reply_prefix.rfind(prompt_suffix, reply_search_start) + len(prompt_suffix)
            if start >= len(prompt_suffix) and text.startswith(reply_prefix[:start]):
                return start
        raise BadRowError("the chat template's generation prompt does not match its rendering of the reply.")


def _is_plain_chat(messages: Sequence[Message]) -> bool:
    """Return whether each message has only a role and content, which is not empty and has no reasoning."""
    for message in messages:
        content = message.get("content")
        if len(message) != 2 or not content or THINK_END_TAG in content:
            return False
    return True


def _apply_layout(
    layout: _ChatLayout, messages: Sequence[Message], reply_indices: Sequence[int], text: str
) -> BranchText | None:
    """Return `text` with its reply spans, or None unless it is `layout` around the contents, trimmed or not."""
    spans = []
    offset = 0
    for separator, message in zip(layout.separators, messages, strict=False):
        if not text.startswith(separator, offset):
            return None
        start = offset + len(separator)
        content = message["content"]
        if not text.startswith(content, start):
            content = content.strip()
            if not text.startswith(content, start):
                return None
        offset = start + len(content)
        spans.append((start, offset))
    if text[offset:] != layout.separators[-1]:
        return None
    replies = []
    for index, relative in zip(reply_indices, layout.replies, strict=True):
        start, end = spans[index]
        replies.append(ResponseSpan(start + relative.start, end + relative.terminator_start, end + relative.end))
    return BranchText(text, replies)


def _is_continuation(prompt: str, text: str, reasoning: str) -> bool:
    return text.startswith(prompt) and text.find(reasoning, len(prompt)) >= 0
