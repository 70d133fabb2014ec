"""Generates tiny models, tokenizers and datasets."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 320
MODEL_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    # With weights this large, attention and positions affect the output measurably.
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def make_tokenizer(special_tokens=("<|im_start|>", "<|im_end|>")):
    """Return a byte-level BPE tokenizer with a few merges, one of which spans a line break."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|endoftext|>", *special_tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["the user asks and the assistant answers the question\n\n"] * 4, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", bos_token="<|endoftext|>")


def make_model(directory, family="llama", **overrides):
    """Save a seeded model and a tokenizer in `directory`, and return its path. An override of `...` removes the key."""
    torch.manual_seed(0)
    model_config = {key: value for key, value in (MODEL_CONFIG | overrides).items() if value is not ...}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **model_config)).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return str(directory)


def make_shared_prefix_rows(seed=0):
    """Return 12 tokenized rows that cover the edge cases of prefix sharing.

    They have nested prefixes, branches inside supervised text, duplicates, a row that is a prefix of another, and
    unsupervised tokens in the middle and at the end of a row.
    """
    rng = np.random.default_rng(seed)

    def draw_tokens(length):
        return rng.integers(3, VOCAB_SIZE, length).tolist()

    def make_row(prompt, answer, tail=()):
        return {"input_ids": [*prompt, *answer, *tail], "labels": [-100] * len(prompt) + answer + [-100] * len(tail)}

    system = draw_tokens(9)
    tools = draw_tokens(6)
    question = draw_tokens(4)
    answer_prefix = draw_tokens(5)
    full_row = make_row(system + question, answer_prefix + draw_tokens(7))
    partly_masked_row = make_row(draw_tokens(3), draw_tokens(14))
    partly_masked_row["labels"][8:12] = [-100] * 4
    return [
        make_row(system + draw_tokens(3), draw_tokens(4)),
        make_row(system + tools + draw_tokens(2), draw_tokens(6), tail=draw_tokens(3)),
        make_row(system + tools + draw_tokens(5), draw_tokens(2)),
        full_row,
        full_row,
        make_row(system + question, answer_prefix + draw_tokens(3)),
        make_row(system + question, answer_prefix),
        make_row(system[:4], system[4:] + question[:2]),
        make_row(system + question + answer_prefix, draw_tokens(1)),
        partly_masked_row,
        make_row(draw_tokens(1), draw_tokens(1)),
        make_row(draw_tokens(1), draw_tokens(30)),
    ]


def make_shared_prefix_pairs(seed=0):
    """Return preference pairs whose prompts or answers share prefixes. In one, an answer is a prefix of the other."""
    rng = np.random.default_rng(seed)

    def draw_tokens(length):
        return rng.integers(3, VOCAB_SIZE, length).tolist()

    system = draw_tokens(8)
    answer_prefix = draw_tokens(4)
    triples = [
        (system + draw_tokens(3), draw_tokens(5), draw_tokens(9)),
        (system + draw_tokens(1), answer_prefix + draw_tokens(6), answer_prefix + draw_tokens(2)),
        (system, answer_prefix, answer_prefix + draw_tokens(3)),
        (draw_tokens(1), draw_tokens(1), draw_tokens(1)),
        (draw_tokens(14), draw_tokens(30), draw_tokens(28)),
        *(
            (draw_tokens(rng.integers(2, 9)), draw_tokens(rng.integers(2, 9)), draw_tokens(rng.integers(2, 9)))
            for _ in range(4)
        ),
    ]
    return [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), triple, strict=True)) for triple in triples]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)
