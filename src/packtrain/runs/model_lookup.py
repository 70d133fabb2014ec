"""Resolves a command's model argument to a run's base model, one of its checkpoints, or its final model."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packtrain.config.loading import remove_defaults, update_config
from packtrain.config.schema.data import DatasetConfig
from packtrain.config.schema.root import Config
from packtrain.errors import UserError
from packtrain.runs.checkpoints import Checkpoint
from packtrain.runs.directory import RunDirectory
from packtrain.runs.final_model import MODEL_CONFIG_FILES
from packtrain.runs.fingerprint import resolve_pinned_keys
from packtrain.runs.integrity import MERGE_FILE, verify_weights
from packtrain.storage import atomic_io

BASE_MODEL_NAME = "base"
RESULT_MODEL_NAME = "result"
# These keys determine how the weights are loaded.
_WEIGHT_KEYS = (
    *("adapter", "load_in_4bit", "load_in_8bit", "bnb_config_kwargs"),
    *("overrides_of_model_config", "resize_token_embeddings_to_32x"),
)
# For a trained model, these keys come from run.json, not from the current config.
_RECORDED_KEYS = (
    *_WEIGHT_KEYS,
    *("tokens", "special_tokens", "added_tokens_overrides"),
    *("chat_template_kwargs", "chat_template_date", "default_system_message"),
)


@dataclass(frozen=True)
class ModelReference:
    name: str
    directory: Path | None
    """The model's directory, or None for the model that the run starts from."""
    run_metadata: dict[str, Any]
    """The run.json of the model's run, or an empty dict if that run is unknown."""

    @property
    def identity(self) -> dict[str, Any]:
        return self.run_metadata.get("identity", {})

    def apply_recorded_config(self, config: Config, override_keys: Collection[str]) -> Config:
        """Return `config` with the model and tokenizer keys that the run recorded, except for `override_keys`."""
        if "config" not in self.run_metadata:
            return config
        override_keys = set(override_keys)
        if override_keys & {"model_config", "rope_scaling"}:
            override_keys.add("overrides_of_model_config")
        recorded_keys = list(_RECORDED_KEYS)
        # The starting model includes the starting adapter. A path in `config` has priority, as it may have moved.
        if not (self.directory or config.lora_model_dir or "base_model" in override_keys):
            recorded_keys.append("lora_model_dir")
        recorded_config = remove_defaults(self.run_metadata["config"])
        recorded_values = {key: recorded_config.get(key) for key in recorded_keys if key not in override_keys}
        pinned_keys = resolve_pinned_keys(config, self.run_metadata)
        if self.directory and "tokenizer_config" in pinned_keys and not Path(pinned_keys["tokenizer_config"]).is_dir():
            # The starting adapter has been deleted, and this model has a copy of its tokenizer.
            pinned_keys["tokenizer_config"] = str(self.directory)
        return update_config(config, recorded_values | pinned_keys)


def has_result(config: Config) -> bool:
    return _has_model_config(Path(config.output_dir).expanduser())


def resolve_model_reference(config: Config, selector: str | int | Path) -> ModelReference:
    """Return the model that `selector` names: `base`, `result`, a checkpoint's step, or a directory.

    Raise UserError if there is no such model, or if its weights are corrupt.
    """
    run_directory = RunDirectory(config, overwrite=False)
    name = str(selector)
    if name == BASE_MODEL_NAME:
        return ModelReference(name, None, run_directory.metadata)
    if name.isdecimal() or (name.startswith("checkpoint-") and not Path(name).is_dir()):
        name = f"checkpoint-{name.removeprefix('checkpoint-')}"
        directory = run_directory.path / name
    elif name == RESULT_MODEL_NAME:
        directory = run_directory.path
    else:
        directory = Path(name).expanduser()
    if not _has_model_config(directory):
        steps = ", ".join(str(checkpoint.step) for checkpoint in run_directory.checkpoint_store.list_checkpoints())
        hint = f"--checkpoint can be one of {steps}." if steps else "Train it first, or pass --checkpoint."
        description = "finished model" if name == RESULT_MODEL_NAME else "model"
        raise UserError(f"there is no {description} here. {hint}", str(directory))
    verify_weights(directory)
    source_directory = directory.parent if Checkpoint.from_directory(directory) else directory
    source_config = config.model_copy(update={"output_dir": str(source_directory)})
    return ModelReference(name, directory, RunDirectory(source_config, overwrite=False).metadata)


def get_starting_model_keys(model: str) -> dict[str, Any]:
    """Return the config keys of a run that starts from `model`, which may be an earlier run's adapter."""
    directory = Path(model).expanduser()
    if not (directory / "adapter_config.json").is_file():
        return {"base_model": model}
    run_metadata = read_run_metadata(directory)
    if "config" not in run_metadata:
        raise UserError("this is an adapter. Name its base model, then set lora_model_dir in the config.", model)
    recorded_config = remove_defaults(run_metadata["config"])
    inherited_keys = {
        key: recorded_config[key]
        for key in ("base_model", "revision_of_model", *_WEIGHT_KEYS)
        if key in recorded_config
    }
    # The saved tokenizer has the template and the tokens that the adapter was trained with.
    return inherited_keys | {"lora_model_dir": model, "tokenizer_config": model}


def read_run_metadata(model_directory: Path) -> dict[str, Any]:
    """Return the run.json of the run whose result, checkpoint or merge is in `model_directory`, or an empty dict."""
    is_nested = Checkpoint.from_directory(model_directory) or (model_directory / MERGE_FILE).is_file()
    return atomic_io.read_json((model_directory.parent if is_nested else model_directory) / "run.json") or {}


def list_recorded_datasets(run_metadata: dict[str, Any]) -> list[DatasetConfig]:
    """Return the training sets in the run.json `run_metadata`."""
    recorded_config = remove_defaults(run_metadata["config"])
    datasets = recorded_config.get("datasets") or recorded_config["pretraining_dataset"]
    return [DatasetConfig.model_validate(dataset) for dataset in datasets]


def _has_model_config(directory: Path) -> bool:
    return any((directory / name).is_file() for name in MODEL_CONFIG_FILES)
