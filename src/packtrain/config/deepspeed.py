"""Reads a DeepSpeed config and reconciles it with the packtrain config."""

import copy
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from packtrain.config.resources import get_resource_directory
from packtrain.config.schema.root import Config
from packtrain.errors import UserError

# These features would change what a step computes, or how the model is partitioned.
_UNSUPPORTED_KEYS = ("amp", "pipeline", "tensor_parallel", "sequence_parallel_size", "elasticity", "autotuning")
LEARNING_RATE_KEYS = ("optimizer.params.lr", "scheduler.params.warmup_max_lr")
# The sections that packtrain reads or writes.
_SECTIONS = (
    *("bf16", "fp16", "data_types", "optimizer", "scheduler", "zero_optimization"),
    *("zero_optimization.offload_optimizer", "zero_optimization.offload_param"),
)
_ZERO3_DIFFERENCE = (
    "Unlike axolotl's, it keeps DeepSpeed's cache of gathered weights, which takes more GPU memory. "
    "To use less, set stage3_max_live_parameters and stage3_max_reuse_distance to 0 in a copy."
)
# How a bundled config differs from axolotl's config of the same name, by the prefix of that name.
_AXOLOTL_DIFFERENCES = {
    "zero2.json": "Unlike axolotl's, it keeps the optimizer on the GPU. To offload it, use zero2_cpuoffload.json.",
    "zero3": _ZERO3_DIFFERENCE,
}

log = logging.getLogger(__name__)


def read_deepspeed_config(name: str) -> dict[str, Any]:
    """Read the DeepSpeed config at the path `name`.

    If that file does not exist, a path such as `deepspeed_configs/zero2.json` selects the bundled config of the same
    name.
    """
    requested_path = Path(name).expanduser()
    bundled_directory = get_resource_directory("deepspeed_configs")
    candidate_paths = [requested_path]
    if requested_path.parent.name in ("", "deepspeed", "deepspeed_configs"):
        candidate_paths.append(bundled_directory / requested_path.name)
    # Before Python 3.14, Path.is_file raises PermissionError below a directory such as /root.
    path = next(filter(os.path.isfile, candidate_paths), None)
    if not path:
        names = sorted(candidate.name for candidate in bundled_directory.glob("*.json"))
        raise UserError(f"no such file. The bundled configs are {', '.join(names)}.", name)
    if path != requested_path:
        differences = [text for prefix, text in _AXOLOTL_DIFFERENCES.items() if path.name.startswith(prefix)]
        log.info(" ".join(["There is no file %s, so the bundled config %s is used.", *differences]), name, path)
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read the DeepSpeed config: {error.strerror}.", name) from None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"not valid JSON: {getattr(error, 'msg', 'unreadable')}.", f"{name}:{getattr(error, 'lineno', 1)}"
        ) from None
    if not isinstance(content, dict):
        raise UserError("the DeepSpeed config should be a JSON object.", name)
    return content


def get_zero_stage(deepspeed_config: Mapping[str, Any]) -> int:
    stage = _get_nested_value(deepspeed_config, "zero_optimization.stage") or 0
    if stage not in (0, 1, 2, 3):
        raise UserError(f"zero_optimization.stage is {stage!r}, but should be 0, 1, 2 or 3.", "deepspeed")
    return stage


def reconcile_deepspeed_config(config: Config, launch_values: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return a copy of `config.deepspeed` in which the settings that Trainer fills in are "auto".

    Raise UserError if one of them contradicts `config` or `launch_values`, which holds the values that depend on the
    launch topology, by dotted key. DeepSpeed sees each optimizer step as one micro-batch, whose end packtrain signals.
    """
    assert isinstance(config.deepspeed, dict)
    deepspeed_config = config.deepspeed
    micro_batch_size, accumulation_steps = config.batch_factors
    expected = {
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_accumulation_steps": accumulation_steps,
        "gradient_clipping": config.max_grad_norm,
        "optimizer.params.betas": [config.adam_beta1, config.adam_beta2],
        "optimizer.params.eps": config.adam_epsilon,
        "optimizer.params.weight_decay": config.weight_decay,
        **({} if config.learning_rate is None else dict.fromkeys(LEARNING_RATE_KEYS, config.learning_rate)),
        **(launch_values or {}),
    }
    if errors := list(_find_errors(config, deepspeed_config, expected)):
        raise UserError(" ".join(errors), "deepspeed")
    reconciled = copy.deepcopy(dict(deepspeed_config))
    for key in expected:
        section, _, name = key.rpartition(".")
        if not section:
            reconciled[name] = "auto"
        elif not section.endswith("params"):
            reconciled[section] = {**(reconciled.get(section) or {}), name: "auto"}
    # If either check were disabled, ZeRO would apply a non-finite gradient.
    for section, name in (("bf16", "check_grad_overflow"), ("zero_optimization", "compute_grad_norm")):
        if _get_nested_value(reconciled, f"{section}.{name}") is False:
            reconciled[section][name] = True
    if (launch_values or {}).get("bf16.enabled") and config.adapter and get_zero_stage(deepspeed_config) >= 2:
        # As without DeepSpeed, an adapter's gradients are summed in fp32. ZeRO-1 has no gradient shard for the sums.
        reconciled.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
        reconciled.setdefault("communication_data_type", "fp32")
    return reconciled


def _find_errors(config: Config, settings: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[str]:
    """Yield a message for each entry of `settings` that is malformed, unsupported or differs from `expected`."""
    for key in _SECTIONS:
        if not isinstance(_get_nested_value(settings, key), Mapping | None):
            yield f"{key} should be a JSON object."
    if config.quantization and get_zero_stage(settings) == 3:
        yield "ZeRO-3 cannot shard quantized weights. Use zero2.json, or FSDP for QLoRA."
    for key in _UNSUPPORTED_KEYS:
        value = settings.get(key)
        is_enabled = value.get("enabled", True) is True if isinstance(value, dict) else value not in (None, 1)
        if is_enabled:
            yield f"packtrain does not support DeepSpeed's {key}."
    for key, value in expected.items():
        if (actual := _get_nested_value(settings, key)) not in (None, "auto", value):
            yield f'{key} is {actual} in the DeepSpeed config, but this run uses {value}. Change it, or use "auto".'
    if config.loraplus_lr_ratio and {"optimizer", "scheduler"} & set(settings):
        yield "loraplus_lr_ratio needs two learning rates, but DeepSpeed's own optimizer and scheduler have one."
    if config.optimizer_arguments and "optimizer" in settings:
        yield "optim_args does not apply to the DeepSpeed config's own optimizer. Set its params there."


def _get_nested_value(node: object, key: str) -> Any:  # noqa: ANN401 (raw JSON)
    """Return the value at the dotted `key` under `node`, or None if it is missing."""
    for part in key.split("."):
        node = node.get(part) if isinstance(node, Mapping) else None
    return node
