"""Computes rotary scaling and NEFTune's noise from each sample's own length, and not from the length of the pack."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from packtrain.model.call_state import get_call_state


def get_rope_scaling_threshold(config: PreTrainedConfig) -> int | None:
    """Return the length above which the rotary frequencies depend on a sample's length, or None if they never do."""
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    layer_type_parameters = [value for value in rope_parameters.values() if isinstance(value, dict)]
    thresholds = []
    for parameters in (rope_parameters, *layer_type_parameters):
        if parameters.get("rope_type") == "dynamic":
            thresholds.append(config.max_position_embeddings)
        elif parameters.get("rope_type") == "longrope":
            thresholds.append(parameters["original_max_position_embeddings"])
    return min(thresholds, default=None)


class SequenceLengthHooks:
    """Registers the hooks on `model`. Prefixes are not shared while they are in use, so each segment is one sample."""

    def __init__(self, model: PreTrainedModel, has_dynamic_rope: bool, noise_alpha: float) -> None:
        self.noise_alpha = noise_alpha
        if noise_alpha:
            model.get_input_embeddings().register_forward_hook(self._add_noise)
        if has_dynamic_rope:
            for module in model.get_decoder().modules():
                if hasattr(module, "rope_type"):
                    module.register_forward_hook(self._compute_rope_tables, with_kwargs=True)

    def _add_noise(self, module: nn.Module, args: object, embeddings: Tensor) -> Tensor:
        """`embeddings` is [1, nodes, hidden_size], or [samples, padded_length, hidden_size] with stock attention."""
        state = get_call_state()
        if not (module.training and state.segment_lengths):
            return embeddings
        noise = torch.empty_like(embeddings).uniform_(-1, 1)
        sample_noises = noise if len(noise) > 1 else noise[0].split(state.segment_lengths)
        for sample_noise, sample_length in zip(sample_noises, state.sample_lengths, strict=True):
            sample_noise.mul_(self.noise_alpha / (sample_length * noise.shape[-1]) ** 0.5)
        return embeddings + noise

    def _compute_rope_tables(
        self, module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, object], output: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        """Return the rotary tables that `module` computes for each sample alone, joined in the layout of `output`."""
        state = get_call_state()
        if not state.segment_lengths:
            return output
        hidden = args[0]
        other_kwargs = {key: value for key, value in kwargs.items() if key != "position_ids"}
        is_batched = len(hidden) > 1
        sample_tables = []
        for segment_length, sample_length in zip(state.segment_lengths, state.sample_lengths, strict=True):
            table_length = hidden.shape[1] if is_batched else segment_length
            positions = torch.arange(max(sample_length, table_length), device=hidden.device)[None]
            # Dynamic scaling keeps the frequencies of the longest input so far, and a short input resets them.
            module.forward(hidden, positions[:, :1], *args[2:], **other_kwargs)
            full_tables = module.forward(hidden, positions.clamp(max=sample_length - 1), *args[2:], **other_kwargs)
            sample_tables.append([table[:, :table_length] for table in full_tables])
        return tuple(torch.cat(tables, dim=0 if is_batched else 1) for tables in zip(*sample_tables, strict=True))
