"""Computes and compares run identities, which decide whether a launch continues an existing run."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from packtrain.config.normalize import RunSpec
from packtrain.config.schema.data import DataConfig
from packtrain.config.schema.reporting import ReportingConfig
from packtrain.config.schema.root import Config

RunIdentity = dict[str, Any]

LENGTH_KEYS = ("num_epochs", "max_steps", "max_tokens")
# These keys affect the weights only through rounding, or are covered by another entry, such as the data's digests.
_IGNORED_CONFIG_KEYS = {
    *(set(DataConfig.model_fields) - {"sequence_len", "seed", "tokens", "special_tokens", "added_tokens_overrides"}),
    *ReportingConfig.model_fields,
    *("output_dir", "micro_batch_size", "gradient_accumulation_steps", "batch_size", "eval_batch_size"),
    *("pack_tokens", "share_prefixes", "gradient_checkpointing", "device_map", "tf32"),
    *("kernel_backend", "lora_model_dir"),
    *("logging_steps", "eval_steps", "evals_per_epoch", "early_stopping_patience", "load_best_model_at_end"),
    *("save_steps", "saves_per_epoch", "save_minutes", "save_total_limit", "save_only_model"),
    *("resume_from_checkpoint", "auto_resume_from_checkpoints", "loss_watchdog_threshold", "loss_watchdog_patience"),
    *("load_in_4bit", "load_in_8bit", "deepspeed", "fsdp", "fsdp_config", "ddp_find_unused_parameters"),
}
# An identity's keys and values appear in messages, but are also stored and compared, so their text must not change.
_CHECKSUM_KEYS = ("base model checksum", "starting adapter checksum")
_FILE_CONFIG_KEYS = ("base model config", "starting adapter config")
_DIGEST_KEYS = ("training data", "evaluation data", "base model", *_CHECKSUM_KEYS)


def compute_run_identity(spec: RunSpec, data_identity: Mapping[str, Any]) -> RunIdentity:
    """Return the values that determine the trained weights. `data_identity` has the entries for the data.

    Config keys at their defaults are omitted, so that a release that adds a key can still resume older runs.
    """
    config = spec.config
    return {
        **config.model_dump(mode="json", exclude=_IGNORED_CONFIG_KEYS, exclude_defaults=True),
        "learning_rate": spec.learning_rate,
        "sample_packing": config.uses_sample_packing,
        "quantization": config.quantization,
        "rows per step": spec.rows_per_step,
        "engine": _describe_optimizer_layout(spec),
        **{
            f"DeepSpeed {key}": value
            for key, value in (spec.deepspeed or {}).items()
            if key in ("optimizer", "scheduler")
        },
        **data_identity,
    }


def resolve_pinned_keys(config: Config, run_metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return values for the keys that `config` leaves unset and that the run in `run_metadata` has resolved."""
    recorded_config = run_metadata.get("config", {})
    pinned_keys = {}
    if not config.revision_of_model and recorded_config.get("base_model") == config.base_model:
        pinned_keys["revision_of_model"] = recorded_config.get("revision_of_model")
    if config.dataset_exact_deduplication is None and recorded_config.get("dataset_exact_deduplication") is False:
        pinned_keys["dataset_exact_deduplication"] = False
    if _uses_adapter_tokenizer(config, recorded_config):
        pinned_keys["tokenizer_config"] = config.lora_model_dir
    return pinned_keys


def _uses_adapter_tokenizer(config: Config, recorded_config: Mapping[str, Any]) -> bool:
    """Return whether a preference run uses its starting adapter's tokenizer, whose template has its prompt.

    `recorded_config` is the config of the existing run, or empty for a new run.
    """
    if not (config.rl and config.lora_model_dir) or config.tokenizer_config or config.tokenizer_use_mistral_common:
        return False
    if recorded_config:
        return (
            bool(recorded_config.get("tokenizer_config"))
            and recorded_config["tokenizer_config"] == recorded_config["lora_model_dir"]
        )
    has_template = all(
        Path(config.lora_model_dir, name).is_file() for name in ("chat_template.jinja", "tokenizer.json")
    )
    return has_template and not (config.chat_template or config.chat_template_jinja)


def _describe_optimizer_layout(spec: RunSpec) -> str:
    """Return the name of the optimizer state's format, which depends on the strategy and, for ZeRO, the world size."""
    if spec.deepspeed:
        return f"ZeRO-{spec.zero_stage} on {spec.topology.world_size} ranks"
    return "FSDP" if spec.strategy == "fsdp" else "one process or DDP"


def list_identity_differences(
    saved: Mapping[str, Any], current: Mapping[str, Any], ignored_keys: Collection[str] = ()
) -> list[str]:
    """Describe each key, other than `ignored_keys`, in which the identities `saved` and `current` differ.

    The base model is compared only if `current` has it, since that requires a download. Its config and checksum are
    compared only if both identities have them: an older run has neither, and a hub model has no checksum.
    """
    descriptions = []
    for key in {**saved, **current}:
        if key in ignored_keys or saved.get(key) == current.get(key):
            continue
        if key == "base model" and key not in current:
            continue
        if key in (*_CHECKSUM_KEYS, *_FILE_CONFIG_KEYS) and not (key in saved and key in current):
            continue
        if key in _DIGEST_KEYS:
            descriptions.append(f"the {key}")
        elif key in _FILE_CONFIG_KEYS:
            descriptions += [
                f"the {key}'s {description}" for description in list_identity_differences(saved[key], current[key])
            ]
        else:
            descriptions.append(f"{key} (was {saved.get(key, 'the default')}, now {current.get(key, 'the default')})")
    return descriptions
