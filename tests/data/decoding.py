"""Decodes prepared examples, so that tests can compare them with literal text."""

from itertools import groupby


def decode_spans(tokenizer, branch):
    groups = groupby(zip(branch.ids.tolist(), branch.loss_mask.tolist(), strict=True), key=lambda pair: pair[1])
    return [(tokenizer.decode([token for token, _ in group]), is_trained) for is_trained, group in groups]


def render_example(data, index=0):
    """Return the text of each branch of the example at `index`, with its trained text in «»."""
    return [
        "".join(
            f"«{text}»" if is_trained else text
            for text, is_trained in decode_spans(data.tokenizer.hf_tokenizer, branch)
        )
        for branch in data.train[index]
    ]


def get_trained_texts(data, index=0):
    return [
        text
        for branch in data.train[index]
        for text, is_trained in decode_spans(data.tokenizer.hf_tokenizer, branch)
        if is_trained
    ]


def get_tokens_and_masks(data):
    return [[(branch.ids.tolist(), branch.loss_mask.tolist()) for branch in example] for example in data.train]
