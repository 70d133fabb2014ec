"""Renders a chat of many replies in short, overlapping windows, so that the time is linear in its length."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from packtrain.data.chat.message_content import Message
from packtrain.data.formats.annotations import count_common_prefix

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Each window adds this many replies to the last one of the window before it.
_WINDOW_STRIDE = 4
# A chat is rejected unrendered only if it exceeds the limit by this factor, as its length is extrapolated.
_LENGTH_MARGIN = 1.1


class ResponseSpan(NamedTuple):
    """The character offsets of a reply in a branch's text. The terminator is `text[terminator_start:end]`."""

    start: int
    terminator_start: int
    end: int


class BranchText(NamedTuple):
    """One rendering of a chat, and the replies that are trained in it."""

    text: str
    replies: list[ResponseSpan]


RenderedWindow = list[BranchText]


class OverlongChatError(Exception):
    """The chat has `length` tokens. Its first `reply_count` replies already exceed the limit."""

    def __init__(self, length: int, supervised_token_count: int, reply_count: int) -> None:
        self.length = length
        self.supervised_token_count = supervised_token_count
        self.reply_count = reply_count


def split_windows(
    messages: Sequence[Message], reply_indices: Sequence[int]
) -> Iterator[tuple[list[Message], list[int]]]:
    """Yield each window's messages and the indices of its replies among them.

    A window starts with the system prompt and the last user message before its first reply.
    """
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    for window_start in range(0, len(reply_indices) - 1, _WINDOW_STRIDE):
        window_indices = reply_indices[window_start : window_start + _WINDOW_STRIDE + 1]
        question_index = bisect(user_indices, window_indices[0]) - 1
        start = window_indices[0] if window_start and question_index >= 0 else 0
        if start and bisect(user_indices, window_indices[-1]) - 1 > question_index:
            # The next question may make the template rewrite the whole exchange before it.
            start = user_indices[question_index] + 1
        prefix_messages = [*messages[: user_indices[0]], messages[user_indices[question_index]]] if start else []
        yield (
            [*prefix_messages, *messages[start : window_indices[-1] + 1]],
            [index - start + len(prefix_messages) for index in window_indices],
        )


def join_windows(windows: Sequence[RenderedWindow], last_branch: BranchText) -> list[BranchText] | None:
    """Return the branches of the complete chat, spliced backwards from `last_branch`, which has the final reply.

    Return None if a window differs from the text that it overlaps, as when the template numbers the turns.
    """
    # The branches and their replies are in reverse order until the end.
    branches = [BranchText(last_branch.text, [last_branch.replies[-1]])]
    for window in reversed(windows):
        overlap = window[-1].replies[-1]
        offset = branches[-1].replies[-1].start - overlap.start
        start = window[0].replies[0].start if window is not windows[0] else 0
        fork_offsets = [count_common_prefix(earlier.text, later.text) for earlier, later in pairwise(window)]
        start = min([start, *fork_offsets])
        if window is windows[0] and offset:
            return None
        if not branches[-1].text.startswith(window[-1].text[start : overlap.end], start + offset):
            return None
        branches[-1].replies.extend(_shift_replies(window[-1].replies[:-1], offset))
        for (text, replies), fork_offset in zip(reversed(window[:-1]), reversed(fork_offsets), strict=True):
            spliced_text = branches[-1].text[: fork_offset + offset] + text[fork_offset:]
            branches.append(BranchText(spliced_text, _shift_replies(replies, offset)))
    return [BranchText(text, replies[::-1]) for text, replies in reversed(branches)]


def check_length(
    windows: Sequence[RenderedWindow], last_branch: BranchText, backend: "Tokenizer", max_length: int
) -> None:
    """Raise OverlongChatError if the trie of the chat's branches has over `_LENGTH_MARGIN * max_length` tokens.

    The trie holds `last_branch` and, for every other branch, the tokens that the next branch does not share.
    """

    def encode_texts(texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    (last_ids,) = encode_texts([last_branch.text])
    length = len(last_ids)
    # The first `reply_count` replies have about `prefix_length` tokens.
    prefix_length = 0
    reply_count = 1
    reply_texts: list[str] = []
    for window in windows:
        branch_ids = encode_texts([branch.text for branch in window])
        unshared_length = sum(len(ids) - count_common_prefix(ids, next_ids) for ids, next_ids in pairwise(branch_ids))
        length += unshared_length
        if prefix_length <= _LENGTH_MARGIN * max_length:
            prefix_length += unshared_length + len(branch_ids[-1]) - len(branch_ids[0])
            reply_count += _WINDOW_STRIDE
        texts = [text[reply.start : reply.end] for text, replies in window for reply in replies]
        # A window's first reply is also the last one of the window before it.
        reply_texts += texts[1:] if reply_texts else texts
    if length > _LENGTH_MARGIN * max_length:
        raise OverlongChatError(length, sum(map(len, encode_texts(reply_texts))), reply_count)


def _shift_replies(replies: Sequence[ResponseSpan], delta: int) -> list[ResponseSpan]:
    """Return `replies` in reverse order, with `delta` added to their offsets."""
    return [ResponseSpan(*(offset + delta for offset in reply)) for reply in reversed(replies)]
