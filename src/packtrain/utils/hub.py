"""Downloads selected files of a Hugging Face hub repository."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from packtrain.errors import UserError, format_exception


@contextmanager
def translate_download_errors(name: str, location: str, *extra_error_types: type[Exception]) -> Iterator[None]:
    """Raise network errors and `extra_error_types` as a UserError about the repository `name`.

    After its last retry, the hub's HTTP client raises errors that are not subclasses of `OSError`.
    """
    from huggingface_hub.utils import httpx

    error_types: tuple[type[Exception], ...] = (httpx.HTTPError, httpx.InvalidURL, *extra_error_types)
    try:
        yield
    except error_types as error:
        raise UserError(
            f"cannot download {name} ({format_exception(error)}). Check the network and run again.", location
        ) from None


def resolve_model_directory(name: str, revision: str | None, patterns: Sequence[str], location: str) -> Path:
    """Return `name` if it is a directory, and otherwise download the files of that hub model that match `patterns`."""
    return Path(name) if Path(name).is_dir() else download_snapshot(name, revision, patterns, location)


def download_snapshot(
    name: str, revision: str | None, patterns: Sequence[str], location: str, repo_type: str = "model"
) -> Path:
    """Download the files of the repository `name` that match `patterns`, and return the snapshot's directory.

    Offline, the directory has only the files that were already cached. `location` is the config key for errors.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    has_weights = any(pattern.endswith((".safetensors", ".bin")) for pattern in patterns)
    should_show_progress = has_weights and sys.stderr.isatty()
    # The Xet storage client raises RuntimeError.
    with translate_download_errors(name, location, RuntimeError):
        try:
            with nullcontext() if should_show_progress else disable_progress_bars():
                directory = snapshot_download(
                    name,
                    repo_type=repo_type,
                    revision=revision,
                    allow_patterns=list(patterns),
                    ignore_patterns="original/*",
                )
            return Path(directory)
        except errors.IncompleteSnapshotError as error:
            return Path(error.snapshot_path)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise UserError(
                f'"{name}" is not a local path, and the hub returned no {repo_type} of that name ({cause}). '
                "For a gated or private repository, set HF_TOKEN.",
                location,
            ) from None
