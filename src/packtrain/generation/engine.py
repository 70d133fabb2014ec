"""Generates completions with the model's own attention and key-value cache."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase, StoppingCriteria

from packtrain.config.normalize import RunSpec
from packtrain.config.schema.sampling import SamplingParams
from packtrain.model.introspection import get_weight
from packtrain.model.loading import LoadedModel, create_autocast_context
from packtrain.model.packed.causal_lm import ForwardConfig
from packtrain.model.packed.sequence_hooks import get_rope_scaling_threshold
from packtrain.ops.dispatch import CPU_KERNELS

_UNLIMITED_LENGTH = 1 << 30


@dataclass
class Completion:
    """The text that was generated for one prompt, with its token count and timings."""

    text: str = ""
    tokens: int = 0
    stopped: bool = False
    """True if a stop token or stop string ended the completion, and False if the length limit did."""
    first_token_seconds: float = 0
    seconds: float = 0


@dataclass(frozen=True)
class GenerationEngine:
    spec: RunSpec
    loaded_model: LoadedModel
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: Collection[int]

    @property
    def max_positions(self) -> int | None:
        return getattr(self.loaded_model.base_model.config.get_text_config(), "max_position_embeddings", None)

    def generate_completions(
        self,
        prompts: Sequence[Sequence[int]],
        sampling_params: SamplingParams,
        on_text: Callable[[str], None] | None = None,
    ) -> list[Completion]:
        """Complete each of `prompts` independently of the others. `on_text` receives the first completion in pieces."""
        # The longest prompt of a batch determines its token budget and its rotary scaling. A prompt whose completion
        # can reach either limit is therefore batched only with prompts of the same length.
        rope_threshold = get_rope_scaling_threshold(self.loaded_model.base_model.config.get_text_config())
        length_limit = min(filter(None, (self.max_positions, rope_threshold)), default=_UNLIMITED_LENGTH)
        batches: dict[int | None, list[int]] = defaultdict(list)
        for index, prompt in enumerate(prompts):
            can_reach_limit = len(prompt) + sampling_params.max_new_tokens > length_limit
            batches[len(prompt) if can_reach_limit else None].append(index)
        completions: dict[int, Completion] = {}
        start_time = time.perf_counter()
        for indices in batches.values():
            batch = [prompts[index] for index in indices]
            batch_completions = self._generate_batch(
                batch, sampling_params, on_text if 0 in indices else None, start_time
            )
            completions.update(zip(indices, batch_completions, strict=True))
        return [completions[index] for index in range(len(prompts))]

    def _generate_batch(
        self,
        prompts: Sequence[Sequence[int]],
        sampling_params: SamplingParams,
        on_text: Callable[[str], None] | None,
        start_time: float,
    ) -> list[Completion]:
        device = get_weight(self.loaded_model.base_model.get_input_embeddings()).device
        max_length = max(map(len, prompts))
        input_ids = torch.tensor([[0] * (max_length - len(prompt)) + list(prompt) for prompt in prompts], device=device)
        attention_mask = torch.tensor(
            [[0] * (max_length - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device
        )
        sampling_kwargs = {key: getattr(sampling_params, key) for key in ("temperature", "top_p", "top_k", "min_p")}
        free_positions = (self.max_positions or _UNLIMITED_LENGTH) - max_length
        generation_config = GenerationConfig(
            max_new_tokens=max(min(sampling_params.max_new_tokens, free_positions), 1),
            do_sample=bool(sampling_params.temperature),
            pad_token_id=0,
            use_cache=True,
            **(sampling_kwargs if sampling_params.temperature else {}),
        )
        stop_criteria = _StopStringCriteria(self, sampling_params.stop, len(prompts), max_length, on_text, start_time)
        with self._enter_generation_mode():
            self.loaded_model.model.generate(  # type: ignore[operator]  # Only subclasses of PreTrainedModel define it.
                input_ids=input_ids,
                attention_mask=attention_mask,
                generation_config=generation_config,
                stopping_criteria=[stop_criteria],
            )
        stop_criteria.emit_text(0)
        return stop_criteria.completions

    @contextmanager
    def _enter_generation_mode(self) -> Iterator[None]:
        """Switch the model to stock attention and a default generation config, and restore both on exit.

        `generate` would otherwise take unset values, such as a repetition penalty, from the checkpoint's config.
        """
        base_model = self.loaded_model.base_model
        forward_config = base_model.forward_config
        generation_config = base_model.generation_config
        # Triton kernels would recompile for the cache's shapes, and their launch overhead exceeds one token's work.
        cpu_kernels = tuple(name for name in forward_config.kernels if name in CPU_KERNELS)
        base_model.set_forward_config(ForwardConfig("stock", kernels=cpu_kernels))
        base_model.generation_config = GenerationConfig()
        self.loaded_model.model.eval()
        try:
            with torch.no_grad(), create_autocast_context(self.spec):
                yield
        finally:
            base_model.set_forward_config(forward_config)
            base_model.generation_config = generation_config


class _StopStringCriteria(StoppingCriteria):
    """Decodes each completion after every token, and ends it at a stop token or a stop string."""

    def __init__(
        self,
        engine: GenerationEngine,
        stop_strings: Sequence[str],
        batch_size: int,
        prompt_length: int,
        on_text: Callable[[str], None] | None,
        start_time: float,
    ) -> None:
        self.engine = engine
        self.stop_strings = stop_strings
        self.prompt_length = prompt_length
        self.on_text = on_text
        self.completions = [Completion() for _ in range(batch_size)]
        self._start_time = start_time
        self._emitted_length = 0

    @override
    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: object) -> Tensor:
        decode = self.engine.tokenizer.backend_tokenizer.decode
        # The prompt's last token is decoded too, so that SentencePiece keeps the completion's leading space.
        for completion, ids in zip(self.completions, input_ids[:, self.prompt_length - 1 :].tolist(), strict=True):
            if completion.stopped:
                continue
            completion.tokens = len(ids) - 1
            completion.seconds = time.perf_counter() - self._start_time
            completion.first_token_seconds = completion.first_token_seconds or completion.seconds
            if ids[-1] in self.engine.stop_token_ids:
                completion.stopped = True
                continue
            prefix_length = len(decode(ids[:1], skip_special_tokens=False))
            text = decode(ids, skip_special_tokens=False)[prefix_length:]
            stop_offsets = [text.index(stop_string) for stop_string in self.stop_strings if stop_string in text]
            completion.text = text[: min(stop_offsets, default=None)]
            completion.stopped = bool(stop_offsets)
        # The end of the text is withheld if it can be an incomplete character or the start of a stop string.
        text = self.completions[0].text
        incomplete_length = len(text) - len(text.rstrip("\ufffd"))
        overlap_lengths = [_count_stop_overlap(text, stop_string) for stop_string in self.stop_strings]
        self.emit_text(max([incomplete_length, *overlap_lengths]))
        return torch.tensor([completion.stopped for completion in self.completions], device=input_ids.device)

    def emit_text(self, withheld_length: int) -> None:
        """Pass the first completion's new text to `on_text`, except for its last `withheld_length` characters."""
        text = self.completions[0].text
        if self.on_text and (end := len(text) - withheld_length) > self._emitted_length:
            self.on_text(text[self._emitted_length : end])
            self._emitted_length = end


def _count_stop_overlap(text: str, stop_string: str) -> int:
    """Return the length of the longest prefix of `stop_string` that `text` ends with."""
    return next((length for length in range(len(stop_string), 0, -1) if text.endswith(stop_string[:length])), 0)


def collect_stop_token_ids(generation_config: GenerationConfig, *extra_token_ids: int | None) -> list[int]:
    """Return the distinct end-of-sequence ids of `generation_config`, followed by `extra_token_ids`."""
    eos_token_ids = generation_config.eos_token_id
    eos_token_ids = eos_token_ids if isinstance(eos_token_ids, list) else [eos_token_ids]
    return [token_id for token_id in dict.fromkeys([*eos_token_ids, *extra_token_ids]) if token_id is not None]
