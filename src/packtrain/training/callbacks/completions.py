"""Generates and stores completions of `eval_table_size` evaluation prompts at each evaluation."""

import logging
from collections.abc import Mapping
from itertools import batched, chain, islice, zip_longest
from pathlib import Path
from typing import override

import numpy as np
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from packtrain.branch import Branch
from packtrain.config.schema.root import Config
from packtrain.config.schema.sampling import SamplingParams
from packtrain.data.dataset import TokenizedDataset
from packtrain.errors import format_exception
from packtrain.generation.engine import GenerationEngine
from packtrain.runs.completions import write_samples
from packtrain.utils.logging import escape_control_characters

_MAX_PREVIEW_LENGTH = 200

log = logging.getLogger(__name__)


class LogCompletionsCallback(TrainerCallback):
    def __init__(
        self,
        config: Config,
        generation_engine: GenerationEngine,
        tokenizer: PreTrainedTokenizerBase,
        eval_datasets: Mapping[str, TokenizedDataset],
        output_directory: Path,
    ) -> None:
        self.generation_engine = generation_engine
        self.tokenizer = tokenizer
        self.output_directory = output_directory
        self.sampling_params = SamplingParams(max_new_tokens=config.eval_max_new_tokens)
        interleaved_examples = filter(None, chain.from_iterable(zip_longest(*eval_datasets.values())))
        self.prompt_target_pairs = [
            _split_prompt_and_target(example[0]) for example in islice(interleaved_examples, config.eval_table_size)
        ]

    @override
    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if not self.prompt_target_pairs:
            return
        try:
            completions = self._generate_completions()
        except Exception as error:
            # The memory plan does not cover generation, and a failure here must not end the run.
            log.warning("Continuing without sample completions. %s", format_exception(error))
            self.prompt_target_pairs = []
            return
        decode = self.tokenizer.decode
        samples = [
            {"prompt": str(decode(prompt_ids)), "expected": str(decode(target_ids)), "answer": completion}
            for (prompt_ids, target_ids), completion in zip(self.prompt_target_pairs, completions, strict=True)
        ]
        write_samples(self.output_directory, state.global_step, samples)
        preview = " ".join(completions[0].split())[:_MAX_PREVIEW_LENGTH]
        log.info("First answer: %s", escape_control_characters(preview))

    def _generate_completions(self) -> list[str]:
        prompts = [prompt_ids for prompt_ids, _ in self.prompt_target_pairs]
        return [
            completion.text
            for batch in batched(prompts, self.sampling_params.parallel)
            for completion in self.generation_engine.generate_completions(list(batch), self.sampling_params)
        ]


def _split_prompt_and_target(branch: Branch) -> tuple[list[int], list[int]]:
    """Return the tokens before the last supervised span of `branch`, and that span. Raw text is split in half."""
    supervised_indices = np.flatnonzero(branch.loss_mask)
    span_starts = supervised_indices[np.diff(supervised_indices, prepend=-1) > 1]
    split_index = int(span_starts[-1])
    if split_index == 1:
        split_index = max(len(branch.ids) // 2, 1)
    return branch.ids[:split_index].tolist(), branch.ids[split_index : supervised_indices[-1] + 1].tolist()
