"""Writes a model or adapter with its tokenizer, chat template and generation config."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from packtrain.config.normalize import RunSpec
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.model.introspection import is_multimodal
from packtrain.model.loading import LoadedModel
from packtrain.model.saving.portable_config import rewrite_model_config
from packtrain.model.saving.portable_tokenizer import save_tokenizer
from packtrain.runtime.device import DTYPES


class ModelWriter:
    def __init__(self, spec: RunSpec, loaded_model: LoadedModel, tokenizer: ModelTokenizer) -> None:
        self.spec = spec
        self.model = loaded_model.model
        self.base_model = loaded_model.base_model
        self.tokenizer = tokenizer
        self.model_files: list[str] = []
        """The relative paths of the files that the last `write_model` wrote."""

    def write_model(self, output_directory: Path, state_dict: dict[str, Tensor]) -> None:
        """Write the unsharded weights in `state_dict`, and the files needed to load them, to `output_directory`."""
        self._write_weights(output_directory, state_dict)
        if not self.spec.config.adapter:
            model_config = self.base_model.config
            if self.spec.strategy == "fsdp":
                # transformers has recorded the dtype of the master weights.
                model_config.dtype = DTYPES[self.spec.precision]
                model_config.save_pretrained(output_directory)
            rewrite_model_config(output_directory, type(model_config), self.spec.config)
        # peft writes a model card that is an empty template.
        (output_directory / "README.md").unlink(missing_ok=True)
        for name, content in self._auxiliary_files.items():
            (output_directory / name).parent.mkdir(exist_ok=True)
            (output_directory / name).write_bytes(content)
        self.model_files = sorted(path.as_posix() for path in _list_relative_files(output_directory))

    def _write_weights(self, output_directory: Path, state_dict: dict[str, Tensor]) -> None:
        save_kwargs: dict[str, Any] = {}
        if hasattr(self.model, "peft_config"):
            # By default, peft queries the hub to find out whether the embeddings were resized.
            save_kwargs["save_embedding_layers"] = False
        elif self.spec.zero_stage == 3 and is_multimodal(self.base_model):
            # Under ZeRO-3, transformers reverts renamings that loading never made, which repeats part of each name.
            save_kwargs["save_original_format"] = False
        # transformers refuses to save some generation settings that it loads, such as a temperature without sampling.
        generation_config = self.base_model.generation_config
        self.base_model.generation_config = GenerationConfig()
        try:
            self.model.save_pretrained(str(output_directory), state_dict=state_dict, **save_kwargs)
        finally:
            self.base_model.generation_config = generation_config

    @cached_property
    def _auxiliary_files(self) -> dict[Path, bytes]:
        """The contents of the files that never change. Serializing a tokenizer takes longer than saving an adapter."""
        with TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            save_tokenizer(self.tokenizer.hf_tokenizer, directory, self.tokenizer.directory)
            files = {path: (directory / path).read_bytes() for path in _list_relative_files(directory)}
        files |= {Path(path.name): path.read_bytes() for path in self.tokenizer.processor_files}
        files[Path("generation_config.json")] = self.base_model.generation_config.to_json_string().encode()
        return files


def _list_relative_files(directory: Path) -> list[Path]:
    return [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
