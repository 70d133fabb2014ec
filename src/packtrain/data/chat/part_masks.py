"""Finds the untrained parts of messages in a rendered chat.

The chat is rendered a second time with those characters overwritten, so the template's own text is never mistaken
for them.
"""

import re
from collections.abc import Sequence

from packtrain.data.chat.message_content import MASKED_SPANS_KEY, THINK_END_TAG, THINK_START_TAG, Message
from packtrain.data.formats.annotations import Span, SpanAnnotatedText
from packtrain.data.readers.rows import BadRowError

_FILLER = "\ufdd0"
_FILLER_PATTERN = re.compile(f"{_FILLER}+")
_THINK_TAG_PATTERN = re.compile(rf"(?:(?<!\s)\s+)?({THINK_START_TAG}|{THINK_END_TAG})\s*")
# A template may strip or parse this text, so it must be the same in both renderings.
_STRUCTURE_PATTERN = re.compile(rf"{_THINK_TAG_PATTERN.pattern}|^\s+|(?<!\s)\s+\Z")


def remove_masks(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != MASKED_SPANS_KEY}


def overwrite_masked_text(message: Message) -> Message:
    """Return a copy of `message` in which the filler replaces the masked characters."""
    overwritten = remove_masks(message)
    for key, spans in message.get(MASKED_SPANS_KEY, {}).items():
        text = message.get(key, "")
        characters = list(text)
        for start, end in spans:
            # A tokenizer attaches a space to the following word, which keeps its own flag.
            word_end = end - 1 if text[end - 1 : end] == " " and text[end : end + 1].strip() else end
            characters[start:word_end] = _FILLER * (word_end - start)
        for match in _STRUCTURE_PATTERN.finditer(text):
            characters[match.start() : match.end()] = match[0]
        if text:
            overwritten[key] = "".join(characters)
    return overwritten


def find_masked_tags(message: Message) -> set[str]:
    """Return the reasoning tags that are in a masked part of the content."""
    spans = message.get(MASKED_SPANS_KEY, {}).get("content", ())
    return {match[1] for start, end in spans for match in _THINK_TAG_PATTERN.finditer(message["content"][start:end])}


def locate_tags(text: str, start: int, end: int, tags: set[str]) -> list[Span]:
    """Return the spans of `tags`, with their surrounding whitespace, in `text[start:end]`."""
    return [
        (start + match.start(), start + match.end())
        for match in _THINK_TAG_PATTERN.finditer(text[start:end])
        if match[1] in tags
    ]


def apply_masks(
    branches: Sequence[SpanAnnotatedText], overwritten_branches: Sequence[SpanAnnotatedText]
) -> list[SpanAnnotatedText]:
    """Return `branches`, masked wherever their second rendering, `overwritten_branches`, has the filler."""
    if [len(branch.text) for branch in branches] != [len(branch.text) for branch in overwritten_branches]:
        raise BadRowError("the chat template rewrites a message, so its parts cannot have different training flags.")
    return [
        branch._replace(masked_spans=[match.span() for match in _FILLER_PATTERN.finditer(overwritten_branch.text)])
        for branch, overwritten_branch in zip(branches, overwritten_branches, strict=True)
    ]
