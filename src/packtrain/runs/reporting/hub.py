"""Pushes a run's result and checkpoints to the Hugging Face hub."""

import glob
import logging
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import HfApi, get_token

from packtrain.config.schema.root import Config
from packtrain.errors import RunError, UserError, format_exception
from packtrain.runs.checkpoints import MANIFEST_FILE, Checkpoint
from packtrain.runs.history import RunHistory
from packtrain.runs.reporting.model_card import get_model_card_path

# A push deletes these, as an earlier model's files could be loaded instead of the new ones. Git history keeps them.
_STALE_MODEL_PATTERNS = [
    *("adapter_model.safetensors", "adapter_config.json"),
    *("model*.safetensors", "model.safetensors.index.json", "config.json"),
]

log = logging.getLogger(__name__)


def require_token() -> None:
    if not get_token():
        raise UserError("pushing needs a token with write access. Set HF_TOKEN, or run hf auth login.", "hub_model_id")


def push_model(config: Config, history: RunHistory) -> None:
    """Push the final model, its tokenizer and its card as one commit. Metrics and samples are not pushed."""
    assert history.result_manifest
    file_names = [*history.result_manifest["files"], get_model_card_path(history.directory).name]
    try:
        repo_id = _upload_files(config, history.directory, file_names, "the trained model")
    except RunError as error:
        hint = f"The model is safe in {history.directory}; launching again, without --overwrite, retries the push."
        raise RunError(f"{error} {hint}") from None
    log.info("Pushed to %s", repo_id)


def push_checkpoint(config: Config, checkpoint: Checkpoint) -> None:
    """Push what `hub_strategy` selects from a new `checkpoint`. A failure is logged, and training continues."""
    if not config.hub_model_id or config.hub_strategy == "end":
        return
    path = checkpoint.path
    manifest = checkpoint.manifest
    subdirectory = {"checkpoint": "last-checkpoint", "all_checkpoints": path.name}.get(config.hub_strategy)
    try:
        _upload_files(config, path, manifest.model_files, f"the model at step {checkpoint.step}")
        if subdirectory:
            _upload_files(config, path, [*manifest.checksums, MANIFEST_FILE], path.name, subdirectory)
    except RunError as error:
        log.warning("%s was not pushed: %s", path.name, error)


def _upload_files(
    config: Config, directory: Path, file_names: Iterable[str], description: str, subdirectory: str = ""
) -> str:
    """Commit `file_names` from `directory` to `subdirectory` of `hub_model_id`, and return the repository ID."""
    assert config.hub_model_id
    api = HfApi()
    try:
        repo_id = api.create_repo(config.hub_model_id, private=config.hub_private_repo, exist_ok=True).repo_id
        if config.hub_private_repo and not api.model_info(repo_id).private:
            raise RunError(f"{repo_id} is public. To push there, set hub_private_repo: false.")
        api.upload_folder(
            repo_id=repo_id,
            folder_path=directory,
            path_in_repo=subdirectory,
            allow_patterns=list(map(glob.escape, file_names)),
            delete_patterns=_STALE_MODEL_PATTERNS,
            commit_message=f"Add {description}",
        )
    except RunError:
        raise
    except Exception as error:
        # The hub client, its HTTP library and its storage library raise errors with no common base class.
        raise RunError(f"cannot push to {config.hub_model_id}. {format_exception(error)}.") from None
    return repo_id
