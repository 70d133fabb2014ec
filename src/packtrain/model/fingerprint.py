"""Computes digests of a model's weight and config files that do not depend on the files' location."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from packtrain.config.schema.root import Config
from packtrain.errors import UserError
from packtrain.storage.checksums import Checksum, compute_checksums
from packtrain.utils.hub import resolve_model_directory

_ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_FILE_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_SAMPLE_COUNT = 256
_SAMPLE_BYTES = 4096
# Config keys that do not affect training or merging.
_METADATA_KEYS = {
    *("_name_or_path", "transformers_version", "use_cache"),
    *("base_model_name_or_path", "revision", "peft_version", "inference_mode"),
}


def compute_initial_digest(config: Config, include_adapter: bool = True) -> str:
    """Return the digest of the base model's weights, and with `include_adapter` that of `lora_model_dir` too."""
    digest = compute_weights_digest(config.base_model, config.revision_of_model)
    adapter_path = include_adapter and config.lora_model_dir
    return f"{digest}+{compute_weights_digest(adapter_path, is_adapter=True)}" if adapter_path else digest


def fingerprint_initial_files(
    config: Config, verified: Mapping[Path, Checksum], include_adapter: bool = True
) -> dict[str, Any]:
    """Return the identity keys that `compute_initial_digest` lacks: config files, and checksums of local weights.

    `verified` has the checksums of files that were just read. `include_adapter` adds the keys of `lora_model_dir`.
    """
    fingerprint = _fingerprint_model(
        "base model", config.base_model, config.revision_of_model, verified, is_adapter=False
    )
    if include_adapter and config.lora_model_dir:
        fingerprint |= _fingerprint_model("starting adapter", config.lora_model_dir, None, verified, is_adapter=True)
    return fingerprint


def read_model_config(name: str, revision: str | None, is_adapter: bool = False) -> dict[str, Any]:
    """Return the config file of `name`, a model or with `is_adapter` an adapter, as it is stored."""
    file_name = "adapter_config.json" if is_adapter else "config.json"
    config_key = "lora_model_dir" if is_adapter else "base_model"
    try:
        directory = resolve_model_directory(name, revision, [file_name], config_key)
        return dict(json.loads((directory / file_name).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise UserError(f"{name} has no valid {file_name}.", config_key) from None


def _fingerprint_model(
    label: str, name: str, revision: str | None, verified: Mapping[Path, Checksum], is_adapter: bool
) -> dict[str, Any]:
    stored_config = read_model_config(name, revision, is_adapter)
    model_config = {key: value for key, value in stored_config.items() if key not in _METADATA_KEYS}
    # NaN is converted to a string, because it would compare unequal to itself.
    fingerprint: dict[str, Any] = {f"{label} config": json.loads(json.dumps(model_config), parse_constant=str)}
    # A hub model's commit determines its files.
    if Path(name).is_dir():
        paths = [Path(name, path.name) for path in _find_weight_files(name, revision, is_adapter)]
        computed = compute_checksums(Path(name), [path.name for path in paths if path not in verified])
        digests = "".join((verified.get(path) or computed[path.name])["xxh3"] for path in paths)
        fingerprint[f"{label} checksum"] = xxhash.xxh3_64_hexdigest(digests.encode())
    return fingerprint


def _find_weight_files(name: str, revision: str | None, is_adapter: bool) -> list[Path]:
    config_key = "lora_model_dir" if is_adapter else "base_model"
    for pattern in _ADAPTER_WEIGHT_FILES if is_adapter else _WEIGHT_FILE_PATTERNS:
        if files := sorted(resolve_model_directory(name, revision, [pattern], config_key).glob(pattern)):
            return files
    missing_description = "adapter." if is_adapter else "model weights. If it is an adapter, name its base model."
    raise UserError(f"{name} has no {missing_description}", config_key)


def compute_weights_digest(name: str, revision: str | None = None, is_adapter: bool = False) -> str:
    """Return a hash of each weight file's size and of evenly spaced samples of its bytes, which training changes."""
    digest = xxhash.xxh3_64()
    for path in _find_weight_files(name, revision, is_adapter):
        size_bytes = path.stat().st_size
        digest.update(str(size_bytes).encode())
        with path.open("rb") as file:
            for sample_index in range(_SAMPLE_COUNT):
                file.seek(size_bytes * sample_index // _SAMPLE_COUNT)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
