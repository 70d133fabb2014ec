"""Resizes a model's embeddings and LM head to the run's tokenizer, and finds the tokens that need training."""

import math

from torch import Tensor
from transformers import PreTrainedModel

from packtrain.config.normalize import RunSpec
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError
from packtrain.model.introspection import get_unsharded_shape, get_weight, has_tied_head, untie_config


def resize_vocabulary(
    model: PreTrainedModel, spec: RunSpec, tokenizer: ModelTokenizer, chat_template: str | None = None
) -> list[int]:
    """Add the embedding rows that `tokenizer` needs, and return the ids of the tokens that `model` was not trained on.

    New rows are initialized at the mean of the existing rows.
    """
    config = spec.config
    embedding_weight = get_weight(model.get_input_embeddings())
    if config.lora_model_dir:
        _check_adapter_tokens(tokenizer, config.lora_model_dir)
    row_count = get_unsharded_shape(embedding_weight)[0]
    vocabulary_size = len(tokenizer.hf_tokenizer) if tokenizer.added_ids or tokenizer.is_external else row_count
    new_token_ids = {*tokenizer.added_ids, *range(row_count, vocabulary_size)}
    if not config.lora_model_dir:
        new_token_ids.update(config.added_tokens_overrides)
        has_readable_weight = not (spec.has_sharded_weights or embedding_weight.is_meta)
        if chat_template and config.adapter and has_readable_weight:
            new_token_ids.update(_find_untrained_tokens(embedding_weight, tokenizer, chat_template))
    if config.resize_token_embeddings_to_32x:
        vocabulary_size = math.ceil(len(tokenizer.hf_tokenizer) / 32) * 32

    is_tied = has_tied_head(model)
    if (
        model.get_output_embeddings() is not None
        and not is_tied
        and getattr(model.config, "tie_word_embeddings", False)
    ):
        # Resizing and FSDP both tie the weights if the config says so, which would replace the checkpoint's own head.
        if spec.strategy == "fsdp":
            raise UserError(
                "its config sets tie_word_embeddings, but its LM head is not tied. "
                "Set model_config: {tie_word_embeddings: false}.",
                "base_model",
            )
        if config.adapter and vocabulary_size > row_count:
            raise UserError(
                "its config sets tie_word_embeddings, but its LM head is not tied, so loading an adapter with new "
                "tokens would overwrite the head.",
                "base_model",
            )
        untie_config(model)
    trained_names = (*config.lora_modules_to_save, *config.unfrozen_parameters)
    trains_embeddings = new_token_ids or any("embed" in name or "head" in name for name in trained_names)
    if is_tied and trains_embeddings and config.adapter and spec.strategy == "fsdp":
        raise UserError("FSDP cannot shard an adapter that trains tied embeddings. Use DDP or ZeRO-2.", "fsdp_config")

    if vocabulary_size > row_count:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=not embedding_weight.is_meta)
    return sorted(new_token_ids)


def _find_untrained_tokens(embedding_weight: Tensor, tokenizer: ModelTokenizer, chat_template: str) -> list[int]:
    """Return the ids of the added tokens in `chat_template` whose embedding norm is below 1% of the median.

    A base model never sees its chat tokens, so weight decay can shrink their embeddings to almost zero.
    """
    template_token_ids = [
        token_id
        for text, token_id in tokenizer.hf_tokenizer.get_added_vocab().items()
        if text in chat_template and token_id < len(embedding_weight)
    ]
    sampled_rows = embedding_weight.detach()[:: len(embedding_weight) // 1000 + 1]
    median_norm = sampled_rows.float().norm(dim=1).median()
    return [
        token_id
        for token_id in template_token_ids
        if embedding_weight.detach()[token_id].float().norm() < median_norm / 100
    ]


def _check_adapter_tokens(tokenizer: ModelTokenizer, adapter_path: str) -> None:
    """Raise UserError if the added tokens of the adapter at `adapter_path` differ from those of `tokenizer`."""
    adapter_tokenizer = ModelTokenizer.from_directory(adapter_path, tokenizer.config)
    if (
        adapter_tokenizer.digest
        and adapter_tokenizer.hf_tokenizer.get_added_vocab() != tokenizer.hf_tokenizer.get_added_vocab()
    ):
        raise UserError(
            "this adapter was trained with other added tokens. Set tokenizer_config to its directory, and add none.",
            "lora_model_dir",
        )
