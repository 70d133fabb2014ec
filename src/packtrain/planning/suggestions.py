"""Searches for the smallest sets of config overrides with which a run fits in memory."""

from dataclasses import replace
from itertools import combinations

from packtrain.config.loading import update_config
from packtrain.config.normalize import RunSpec, normalize_config
from packtrain.errors import UserError
from packtrain.planning.estimator import ResourceEstimator

_MAX_SUGGESTIONS = 4
_MIN_SEQUENCE_LEN = 256

# Config keys and their new values. None unsets a key.
Overrides = dict[str, str | int | None]


def suggest_overrides(estimator: ResourceEstimator) -> list[Overrides]:
    """Return sets of overrides that fit, none of which contains the keys of an earlier one.

    Smaller sets come first, and then those that affect the training result less.
    """
    spec = estimator.spec
    memory_limits = replace(estimator.hardware_limits, disk=None)
    suggestions: list[Overrides] = []
    candidates = _list_candidate_overrides(spec, estimator.data.max_branch_length)
    for combination in (subset for count in (1, 2, 3) for subset in combinations(candidates, count)):
        overrides = {key: value for candidate in combination for key, value in candidate.items()}
        has_overlap = len(overrides) < sum(map(len, combination))
        if has_overlap or any(suggestion.keys() <= overrides.keys() for suggestion in suggestions):
            continue
        try:
            candidate_spec = normalize_config(update_config(spec.config, overrides), spec.topology)
            requirements = estimator.estimate_requirements(candidate_spec)
        except UserError:
            continue
        if not requirements.list_insufficient_resources(memory_limits):
            suggestions.append(overrides)
        if len(suggestions) == _MAX_SUGGESTIONS:
            break
    # An override that unsets a key is shown only if the config sets that key.
    return [
        {key: value for key, value in overrides.items() if value or getattr(spec.config, key)}
        for overrides in suggestions
    ]


def format_overrides(overrides: Overrides) -> str:
    """Return `overrides` as comma-separated YAML entries."""
    return ", ".join(f"{key}: {'null' if value is None else str(value).lower()}" for key, value in overrides.items())


def _list_candidate_overrides(spec: RunSpec, max_length: int) -> list[Overrides]:
    """Return the overrides that apply to `spec`, starting with those that do not change the training result.

    `max_length` is the length of the data's longest branch.
    """
    config = spec.config
    unset_strategy: Overrides = {"deepspeed": None, "fsdp": None, "fsdp_config": None}
    candidates: list[Overrides] = []
    if not config.checkpointing_mode:
        candidates.append({"gradient_checkpointing": True})
    if spec.pack_tokens > max_length:
        candidates.append({"pack_tokens": max_length})
    if spec.topology.world_size > 1 and spec.device != "cpu":
        candidates.extend(unset_strategy | {"deepspeed": f"zero{stage}.json"} for stage in (1, 2, 3))
        candidates.append(unset_strategy | {"fsdp": True})
    if not config.adapter and "8bit" not in config.optimizer:
        candidates.append({"optimizer": "adamw_8bit"})
    if spec.device != "cpu":
        candidates.append(unset_strategy | {"deepspeed": "zero3_bf16_cpuoffload_all.json"})
    if not config.adapter:
        candidates.append({"adapter": "lora", "lora_target_linear": True})
    if config.quantization != "nf4":
        candidates.append({"adapter": "qlora", "lora_target_linear": True, "load_in_8bit": None, "load_in_4bit": None})
    next_power_of_two = 1 << (max_length - 1).bit_length()
    candidates.extend(
        {"sequence_len": next_power_of_two // divisor}
        for divisor in (2, 4, 8)
        if max_length // divisor >= _MIN_SEQUENCE_LEN
    )
    return candidates
