"""Generates completions with a trained model, in the prompt format that it was trained on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np
import torch

from packtrain.config.schema.sampling import SamplingParams
from packtrain.data.readers.rows import BadRowError, UntrainableRowError
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError
from packtrain.generation.engine import Completion, GenerationEngine
from packtrain.results.saved_model import SavedModel
from packtrain.runtime.device import configure_thread_count
from packtrain.utils.environment import TorchRandomState, preserve_process_state
from packtrain.utils.logging import configure_logging

# The requests of this many batches are sorted by length together, which reduces padding.
_BATCHES_PER_SORT_WINDOW = 8
_BENCHMARK_ROUNDS = 5
_UNLIMITED_TOKENS = 1 << 30


@dataclass(frozen=True)
class _EmptyDataRequirements:
    """The `DataRequirements` of a model that is loaded without a dataset."""

    tokenizer: ModelTokenizer
    max_branch_length: int = 0
    max_token_id: int = 0
    chat_template: str | None = None


class InferenceSession:
    """Generates completions with one model, whose weights are loaded on first use.

    A prompt is a string, a list of messages, or a row in the format of the training data.
    """

    def __init__(self, saved_model: SavedModel, sampling_params: SamplingParams) -> None:
        self.saved_model = saved_model
        self.prompt_builder = saved_model.prompt_builder
        stop_strings = (*sampling_params.stop, *self.prompt_builder.stop_strings)
        self.sampling_params = sampling_params.model_copy(update={"stop": stop_strings})
        self._random_state: TorchRandomState | None = None

    @cached_property
    @configure_logging()
    def generation_engine(self) -> GenerationEngine:
        saved_model = self.saved_model
        loaded_model = saved_model.load_weights(_EmptyDataRequirements(saved_model.base_tokenizer))
        return GenerationEngine(
            saved_model.spec,
            loaded_model,
            saved_model.tokenizer.hf_tokenizer,
            saved_model.generation_config.eos_token_id,
        )

    @configure_logging()
    def ask(self, prompt: object, show: Callable[[str], None] | None = None) -> Completion:
        """Return one completion of `prompt`. `show` is called with each chunk of text as it is generated."""
        token_ids = self._encode_prompt(prompt, "prompt")
        self._check_prompt_length(token_ids, "prompt")
        return self._generate_batch([token_ids], self.sampling_params, show)[0]

    def continue_chat(self, messages: list[dict[str, str]], show: Callable[[str], None] | None = None) -> Completion:
        """Return the next reply to `messages`.

        While the conversation exceeds the prompt limit, its oldest turn is dropped. System messages are kept.
        """
        while len(self._encode_prompt(messages, "prompt")) > self._max_prompt_tokens:
            user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
            if len(user_indices) < 2:
                break
            dropped_messages = messages[: user_indices[1]]
            system_messages = [message for message in dropped_messages if message["role"] in ("system", "developer")]
            messages = system_messages + messages[user_indices[1] :]
        return self.ask(messages, show)

    def iter_completions(self, prompts: Iterable[tuple[str, object]]) -> Iterator[list[Completion]]:
        """Yield the `samples` completions of each prompt, in input order.

        `prompts` holds (location, prompt) pairs. All of them are validated before generation starts.
        """
        sample_count = self.sampling_params.samples
        requests = [token_ids for token_ids in self._encode_prompts(prompts) for _ in range(sample_count)]
        prompts_per_window = max(_BATCHES_PER_SORT_WINDOW * self.sampling_params.parallel // sample_count, 1)
        for window in batched(requests, sample_count * prompts_per_window):
            yield from map(list, batched(self._generate_in_length_order(window), sample_count))

    def run_benchmark(self, prompts: Sequence[tuple[str, object]]) -> list[dict[str, float]]:
        """Return the throughput and latencies for the batch sizes 1, 2, 4 and so on, up to `parallel`."""
        requests = self._encode_prompts(prompts)
        warmup_params = self.sampling_params.model_copy(update={"max_new_tokens": 2})
        self._generate_batch(requests[:1], warmup_params)
        max_batch_size = self.sampling_params.parallel
        batch_sizes = {min(1 << exponent, max_batch_size) for exponent in range(max_batch_size.bit_length() + 1)}
        return [self._measure_batch_size(requests, batch_size) for batch_size in sorted(batch_sizes)]

    def _measure_batch_size(self, requests: Sequence[list[int]], batch_size: int) -> dict[str, float]:
        """Return one row of the benchmark table. Latencies are in seconds."""
        completions = []
        total_seconds = 0.0
        for round_index in range(_BENCHMARK_ROUNDS):
            batch = [requests[(round_index * batch_size + index) % len(requests)] for index in range(batch_size)]
            batch_completions = self._generate_batch(batch, self.sampling_params)
            completions += batch_completions
            total_seconds += max(completion.seconds for completion in batch_completions)
        latencies = np.percentile([completion.seconds for completion in completions], [50, 90, 99]).tolist()
        return {
            "batch": batch_size,
            "requests": len(completions),
            "tokens/s": sum(completion.tokens for completion in completions) / total_seconds,
            "first token": float(np.median([completion.first_token_seconds for completion in completions])),
            **dict(zip(("p50", "p90", "p99"), latencies, strict=True)),
        }

    def _generate_in_length_order(self, requests: Sequence[list[int]]) -> list[Completion]:
        """Batch `requests` by length, and return their completions in input order."""
        sorted_indices = sorted(range(len(requests)), key=lambda index: len(requests[index]))
        completions: dict[int, Completion] = {}
        for batch_indices in batched(sorted_indices, self.sampling_params.parallel):
            batch = [requests[index] for index in batch_indices]
            completions.update(zip(batch_indices, self._generate_batch(batch, self.sampling_params), strict=True))
        return [completions[index] for index in range(len(requests))]

    @preserve_process_state()
    def _generate_batch(
        self, batch: Sequence[list[int]], sampling_params: SamplingParams, on_text: Callable[[str], None] | None = None
    ) -> list[Completion]:
        """Return a completion of each prompt in `batch`.

        transformers samples from torch's global generator, which is restored after each call. The session therefore
        keeps its own generator state, which starts from the config's `seed` and advances across calls.
        """
        engine = self.generation_engine
        spec = self.saved_model.spec
        if spec.device == "cpu":
            configure_thread_count(spec.topology)
        if self._random_state is None:
            torch.manual_seed(spec.config.seed)
        else:
            self._random_state.restore_generators()
        try:
            return engine.generate_completions(batch, sampling_params, on_text)
        finally:
            self._random_state = TorchRandomState()

    @property
    def _max_prompt_tokens(self) -> int:
        """The prompt limit, which leaves the model at least one position to generate."""
        max_positions = self.generation_engine.max_positions or _UNLIMITED_TOKENS
        return min(self.sampling_params.max_input_tokens or _UNLIMITED_TOKENS, max_positions - 1)

    def _encode_prompts(self, prompts: Iterable[tuple[str, object]]) -> list[list[int]]:
        """Return the token IDs of each (location, prompt) pair. Lengths are checked last, as that loads the model."""
        encoded_prompts = [(location, self._encode_prompt(prompt, location)) for location, prompt in prompts]
        for location, token_ids in encoded_prompts:
            self._check_prompt_length(token_ids, location)
        return [token_ids for _, token_ids in encoded_prompts]

    def _encode_prompt(self, prompt: object, location: str) -> list[int]:
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        try:
            token_ids = self.prompt_builder.encode_prompt(prompt, self.sampling_params.system)
        except (BadRowError, UntrainableRowError) as error:
            raise UserError(str(error), location) from None
        if not token_ids:
            raise UserError("the prompt is empty.", location)
        return token_ids

    def _check_prompt_length(self, token_ids: list[int], location: str) -> None:
        if len(token_ids) > self._max_prompt_tokens:
            raise UserError(
                f"the prompt has {len(token_ids):,} tokens, and the limit is {self._max_prompt_tokens:,}.", location
            )
