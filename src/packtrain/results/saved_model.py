"""Loads a run's base model, checkpoint or final model outside training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import GenerationConfig

from packtrain.config.normalize import RunSpec, normalize_config
from packtrain.config.schema.data import DatasetConfig
from packtrain.config.schema.root import Config
from packtrain.data.formats.prompts import ChatPromptBuilder, TextPromptBuilder, create_prompt_builder
from packtrain.data.prepare import prepare_data
from packtrain.data.tokenization.tokenizer import ModelTokenizer
from packtrain.errors import UserError
from packtrain.generation.engine import collect_stop_token_ids
from packtrain.model.fingerprint import compute_initial_digest, fingerprint_initial_files
from packtrain.model.loading import DataRequirements, LoadedModel, load_model
from packtrain.runs.fingerprint import list_identity_differences
from packtrain.runs.integrity import verify_weights
from packtrain.runs.model_lookup import ModelReference, list_recorded_datasets
from packtrain.runtime.device import configure_cpu_training, detect_topology

_TEMPLATE_RESET_OVERRIDES = dict.fromkeys(("chat_template", "chat_template_jinja"))
_SINGLE_PROCESS_OVERRIDES = {"deepspeed": None, "fsdp": (), "fsdp_config": None, "neftune_noise_alpha": 0}


@dataclass(frozen=True)
class SavedModel:
    """A model with its tokenizer, prompt format and generation config, each of which is loaded on first use.

    Construction raises UserError if the model does not match `config` or its base model has changed.
    """

    config: Config
    """The config, with the values that the model's run recorded."""
    model_reference: ModelReference

    def __post_init__(self) -> None:
        config = self.config
        directory = self.model_reference.directory
        if directory and bool(config.adapter) != (directory / "adapter_config.json").is_file():
            if config.adapter:
                raise UserError("this directory holds a full model, but the config has an adapter.", str(directory))
            raise UserError("this directory holds an adapter, but the config has no adapter.", str(directory))
        if not directory:
            verify_weights(config.base_model, config.lora_model_dir)
        elif config.adapter:
            self._check_base_model()

    def _check_base_model(self) -> None:
        """Raise UserError if the base model is corrupt, or differs from the one that the adapter was trained on."""
        config = self.config
        identity = self.model_reference.identity
        location = str(self.model_reference.directory)
        verified_checksums = verify_weights(config.base_model)
        if not (recorded_digest := identity.get("base model")):
            return
        if recorded_digest.partition("+")[0] != compute_initial_digest(config, include_adapter=False):
            raise UserError(f"this adapter was trained on other weights than {config.base_model}'s.", location)
        current_identity = identity | fingerprint_initial_files(config, verified_checksums, include_adapter=False)
        if identity_changes := list_identity_differences(identity, current_identity):
            message = f"this adapter was trained on another model than {config.base_model}."
            raise UserError(f"{message} What differs: {'; '.join(identity_changes)}.", location)

    @cached_property
    def spec(self) -> RunSpec:
        """The single-process spec. A trained adapter is loaded through `lora_model_dir`."""
        directory = self.model_reference.directory
        topology = detect_topology()
        if topology.world_size > 1:
            raise UserError("this command runs in one process. Start it without a launcher.")
        adapter_overrides = {"lora_model_dir": str(directory)} if directory and self.config.adapter else {}
        spec = normalize_config(self.config.model_copy(update=_SINGLE_PROCESS_OVERRIDES | adapter_overrides), topology)
        if spec.device == "cpu":
            configure_cpu_training(topology)
        return replace(spec, is_training=False)

    @cached_property
    def training_precision_spec(self) -> RunSpec:
        """`spec` with the precision of the training run, instead of this machine's default."""
        return replace(self.spec, precision=self.model_reference.run_metadata.get("precision", self.spec.precision))

    @cached_property
    def base_tokenizer(self) -> ModelTokenizer:
        """The tokenizer that the config builds, which tracks the tokens that it adds to the base model's."""
        return ModelTokenizer(self.config)

    @cached_property
    def tokenizer(self) -> ModelTokenizer:
        """The tokenizer that was saved with the model, which has the chat template used in training."""
        if directory := self.model_reference.directory:
            return ModelTokenizer.from_directory(directory, self.config)
        return self.base_tokenizer

    @cached_property
    def prompt_builder(self) -> ChatPromptBuilder | TextPromptBuilder:
        """The prompt builder for the first chat dataset used in training, or else for the first dataset."""
        config = self.config
        datasets, descriptions = self._describe_training_datasets()
        dataset, description = max(zip(datasets, descriptions, strict=False), key=lambda pair: pair[1]["chat"])
        if self.model_reference.directory:
            # The saved tokenizer already has the template.
            config = config.model_copy(update=_TEMPLATE_RESET_OVERRIDES)
            dataset = dataset.model_copy(update=_TEMPLATE_RESET_OVERRIDES)
        format_name = "chat_template" if description["chat"] else str(description["format"])
        return create_prompt_builder(config, dataset, self.tokenizer, format_name)

    def _describe_training_datasets(self) -> tuple[list[DatasetConfig], Sequence[Mapping[str, Any]]]:
        """Return the training datasets, and for each a description with the keys `chat` and `format`.

        They come from run.json if it has them. Otherwise a format that the config omits is detected from the data.
        """
        run_metadata = self.model_reference.run_metadata
        if "data" in run_metadata:
            return list_recorded_datasets(run_metadata), run_metadata["data"]["sets"]
        datasets = list(self.config.training_datasets)
        if not all(dataset.type for dataset in datasets):
            return datasets, prepare_data(self.config).describe_datasets()
        return datasets, [
            {"chat": dataset.type == "chat_template" or dataset.has_chat_mapping, "format": dataset.type}
            for dataset in datasets
        ]

    @cached_property
    def generation_config(self) -> GenerationConfig:
        """The model's generation config, with every token that ends a completion in `eos_token_id`."""
        tokenizer = self.tokenizer.hf_tokenizer
        source = self.model_reference.directory or self.config.base_model
        try:
            generation_config = GenerationConfig.from_pretrained(
                source, revision=self.config.revision_of_model or "main"
            )
        except OSError:
            generation_config = GenerationConfig()
        stop_token_ids = map(tokenizer.get_added_vocab().get, self.prompt_builder.stop_strings)
        generation_config.eos_token_id = collect_stop_token_ids(
            generation_config, tokenizer.eos_token_id, *stop_token_ids
        )
        return generation_config

    def load_weights(self, data_requirements: DataRequirements) -> LoadedModel:
        directory = self.model_reference.directory
        full_model_path = str(directory) if directory and not self.config.adapter else None
        return load_model(self.spec, data_requirements, full_model_path)
