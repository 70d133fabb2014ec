"""Locates the messages that are not trained replies in a rendered chat, by rendering them between sentinels."""

from collections.abc import Collection

from packtrain.data.chat.message_content import Message
from packtrain.data.chat.messages import Chat
from packtrain.data.chat.template import ChatTemplate
from packtrain.data.chat.windowed_rendering import ResponseSpan
from packtrain.data.readers.rows import BadRowError

_START_SENTINEL = "\ue001"
_END_SENTINEL = "\ue002"


def locate_message_contents(
    template: ChatTemplate, chat: Chat, messages: list[Message], full_text: str, terminators: Collection[str | None]
) -> dict[int, ResponseSpan]:
    """Return the span in `full_text` of each non-empty message that is not a trained reply, by message index.

    `messages` are those of `chat` in the layout of `template`, and `full_text` is their rendering. A span includes the
    marker that follows the content if that is one of `terminators`.
    """
    if _START_SENTINEL in full_text or _END_SENTINEL in full_text:
        raise BadRowError(
            f"the chat contains {_START_SENTINEL!a} or {_END_SENTINEL!a}, "
            "so only the assistant's messages can be trained."
        )
    delimited_messages = list(messages)
    for index, message in enumerate(chat.messages):
        is_trained_reply = message["role"] == "assistant" and chat.train_flags[index]
        if message["content"].strip() and not is_trained_reply:
            content = messages[index]["content"]
            stripped_content = content.strip()
            delimited_content = f"{_START_SENTINEL}{index}:{stripped_content}{_END_SENTINEL}"
            delimited_messages[index] = {
                **messages[index],
                "content": content.replace(stripped_content, delimited_content, 1),
            }

    text, *parts = template.render_messages(delimited_messages, chat.tools).split(_START_SENTINEL)
    content_spans = {}
    for part in parts:
        index_text, _, remainder = part.partition(":")
        stripped_content, _, remainder = remainder.partition(_END_SENTINEL)
        terminator_start = len(text) + len(stripped_content)
        marker = template.marker_pattern.match(remainder)
        terminator_length = marker.end() if marker and marker[0] in terminators else 0
        content_spans[int(index_text)] = ResponseSpan(len(text), terminator_start, terminator_start + terminator_length)
        text += stripped_content + remainder
    if text != full_text:
        raise BadRowError("the chat template rewrites messages, so only the assistant's can be trained.")
    return content_spans
