"""Writes the GPU benchmark's random-weight models: python gpu_models.py MODELS.json

MODELS.json maps each output directory to the arguments of `AutoConfig.for_model`. Each is published atomically.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


def write_model(output_directory: Path, model_config: dict[str, Any]) -> None:
    staging_directory = output_directory.with_name(f"{output_directory.name}.partial")
    tokens = [f"<{token_id}>" for token_id in range(model_config["vocab_size"])]
    config = AutoConfig.for_model(**model_config, eos_token_id=len(tokens) - 1)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(staging_directory, max_shard_size="4GB")
    backend = Tokenizer(models.WordLevel({token: token_id for token_id, token in enumerate(tokens)}, tokens[-3]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokens[-1], pad_token=tokens[-2])
    tokenizer.save_pretrained(staging_directory)
    staging_directory.rename(output_directory)


if __name__ == "__main__":
    for directory, arguments in json.loads(Path(sys.argv[1]).read_text()).items():
        write_model(Path(directory), arguments)
        torch.cuda.empty_cache()
    os._exit(0)
