"""Formats prepared examples for a terminal or a notebook."""

import html
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from typing import TYPE_CHECKING

import numpy as np

from packtrain.branch import Branch
from packtrain.data.dataset import TokenizedDataset
from packtrain.utils.logging import escape_control_characters

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SAMPLE_COUNT = 5


def format_totals(train: TokenizedDataset, evals: Mapping[str, TokenizedDataset]) -> str:
    return "\n".join(
        f"{name}: {len(examples):,} examples, {examples.token_counts.sum():,} tokens, "
        f"{examples.supervised_counts.sum():,} supervised"
        for name, examples in {"train": train, **evals}.items()
    )


def compute_length_histogram(examples: TokenizedDataset) -> list[tuple[str, int, float]]:
    """Return the label, count and fraction of the largest count for each power-of-two range of example sizes."""
    counts = np.bincount(np.ceil(np.log2(examples.sizes)).astype(int))
    return [
        (f"{2**exponent // 2 + 1:,}-{2**exponent:,}", int(counts[exponent]), counts[exponent] / counts.max())
        for exponent in range(int(np.flatnonzero(counts)[0]), len(counts))
    ]


def format_histogram(examples: TokenizedDataset) -> str:
    rows = [
        f"{label:>15} {count:>10,} {'#' * round(30 * fraction)}"
        for label, count, fraction in compute_length_histogram(examples)
    ]
    return "\n".join([f"{'tokens':>15} {'examples':>10}", *rows])


def format_samples(examples: TokenizedDataset, tokenizer: "PreTrainedTokenizerBase", use_color: bool) -> str:
    """Return a few of `examples` as text, with the supervised tokens highlighted."""
    highlight_start, highlight_end = ("\x1b[30;42m", "\x1b[0m") if use_color else ("«", "»")
    lines = [f"Trained tokens are {highlight_start}marked like this{highlight_end}."]
    for source, spans in _iter_samples(examples, tokenizer):
        lines += [
            "",
            f"--- {escape_control_characters(source)}",
            "".join(highlight_start + text + highlight_end if is_supervised else text for text, is_supervised in spans),
        ]
    return "\n".join(lines)


def render_html(summary: str, examples: TokenizedDataset, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return `summary`, the length histogram and a few of `examples` as HTML for a notebook."""
    bars = "".join(
        f"<tr><td>{label}</td><td>{count:,}</td>"
        f'<td><div style="background:#4c8bd4;height:1em;width:{300 * fraction:.0f}px"></div></td></tr>'
        for label, count, fraction in compute_length_histogram(examples)
    )
    highlight = '<mark style="background:#b7ebc0;color:#000">{}</mark>'.format
    samples = "".join(
        f"<details{' open' if index == 0 else ''}><summary>{html.escape(source)}</summary>"
        '<pre style="white-space:pre-wrap">'
        + "".join(highlight(html.escape(text)) if is_supervised else html.escape(text) for text, is_supervised in spans)
        + "</pre></details>"
        for index, (source, spans) in enumerate(_iter_samples(examples, tokenizer))
    )
    table = f"<table><tr><th>tokens</th><th>examples</th><th></th></tr>{bars}</table>"
    body = f"<pre>{html.escape(summary)}</pre>{table}<p>Trained tokens are {highlight('marked')}.</p>{samples}"
    # MathJax would typeset text between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _iter_samples(
    examples: TokenizedDataset, tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[tuple[str, list[tuple[str, bool]]]]:
    """Yield the location and the spans of evenly spaced examples, so that each dataset is likely to appear."""
    for index in np.unique(np.linspace(0, len(examples) - 1, SAMPLE_COUNT).astype(int)):
        for branch in islice(examples[index], SAMPLE_COUNT):
            yield examples.get_source_location(index), _decode_spans(branch, tokenizer)


def _decode_spans(branch: Branch, tokenizer: "PreTrainedTokenizerBase") -> list[tuple[str, bool]]:
    """Return the text of each span of `branch` that has a constant loss mask, and whether it is supervised.

    Decoding a span alone would lose a SentencePiece token's leading space, so each span is sliced from the decoded
    prefix that ends with it.
    """
    ids = branch.ids.tolist()
    spans = []
    end = 0
    previous_text = ""
    for is_supervised, group in groupby(branch.loss_mask.tolist()):
        end += len(list(group))
        text = tokenizer.backend_tokenizer.decode(ids[:end], skip_special_tokens=False)
        if end < len(ids):
            # The span may end within a multi-byte character, which then belongs to the next span.
            text = text.rstrip("\ufffd")
        spans.append((escape_control_characters(text[len(previous_text) :]), is_supervised))
        previous_text = text
    return spans
