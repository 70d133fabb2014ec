"""The values that a row format returns: text or token ids in which the trained parts are marked."""

from array import array
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

# A half-open range of character or token indices.
Span = tuple[int, int]
# A text, where None stands for EOS, and whether it is trained.
TextSegment = tuple[str | None, bool]


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix. It bisects on slices, so the comparisons run in C."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect(lengths, False, key=lambda length: first[:length] != second[:length])


class SpanAnnotatedText(NamedTuple):
    """A branch that is tokenized as one text. A token is trained if it overlaps one of the character `spans`."""

    text: str
    spans: list[Span]
    masked_spans: Sequence[Span] = ()
    """A token that overlaps one of these is not trained, even if it is in `spans`."""
    reply_spans: Sequence[Span] | None = None
    """The spans of the replies alone, if `spans` covers prompts too."""


class OverlongChat(list[SpanAnnotatedText]):
    """The first branches, or none, of a chat that exceeds `sequence_len`, with the token counts of the full chat."""

    def __init__(self, branches: Sequence[SpanAnnotatedText], length: int, supervised_token_count: int) -> None:
        super().__init__(branches)
        self.length = length
        self.supervised_token_count = supervised_token_count


class TextSegments(NamedTuple):
    """A branch whose segments are tokenized separately and then concatenated."""

    segments: list[TextSegment]
    add_special_tokens: bool = True
    """Whether to start with BOS, if the tokenizer adds one, and to end with a trained EOS."""
    is_raw_text: bool = False
    """Raw text has no prompt, so it is split into chunks if it exceeds `sequence_len`."""
    strip_prefix_space: bool = False
    """Whether segments after the first omit SentencePiece's prefix space. axolotl's formats keep that space."""
    train_on_inputs: bool = False
    """Whether every segment is trained. The segments' own flags then only mark the replies."""


class TokenizedSequence(NamedTuple):
    """A branch as int32 token ids, with masks of one byte per token."""

    ids: array
    loss_mask: bytearray
    reply_mask: bytearray | None = None
    """The mask of the replies alone, if `loss_mask` covers prompts too."""


# A chat has a list of branches, because a template may rewrite earlier turns. Every other example has one branch.
ParsedExample = list[SpanAnnotatedText] | TextSegments | TokenizedSequence


class PreferenceExample(NamedTuple):
    """A chosen and a rejected completion, or one labelled completion. Each is one branch that includes the prompt."""

    completions: list[ParsedExample]
    is_desirable: bool
    """The label of the first completion."""
