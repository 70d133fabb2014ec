"""The tables of axolotl keys and values that have an equivalent in packtrain's schema."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from packtrain.config.schema.base import is_disabled

ConfigValues = Mapping[str, Any]


class KeyAlias(NamedTuple):
    """The translation of one key into packtrain's keys."""

    description: str
    """The equivalent packtrain keys in Markdown, for docs/axolotl-keys.md and the notice about aliases."""
    translate_value: Callable[[Any], ConfigValues]
    """Maps the alias's value to packtrain keys and values. It raises ValueError if the value has no translation."""
    overridden_values: tuple[object, ...] = ()
    """The explicit values of the target keys that the alias may override. Any other differing value is a conflict."""


def make_rename_alias(key: str) -> KeyAlias:
    """Return an alias that passes its value to `key`, which may be nested as in `special_tokens.eos_token`."""
    section, _, name = key.rpartition(".")
    return KeyAlias(f"`{key}`", lambda value: {section: {name: value}} if section else {key: value})


def make_flag_alias(description: str, keys: ConfigValues, *overridden_values: object) -> KeyAlias:
    """Return an alias that sets `keys` unless its value is false or empty."""
    return KeyAlias(description, lambda value: {} if is_disabled(value) else keys, overridden_values)


def _make_strategy_alias(description: str, **choices: ConfigValues) -> KeyAlias:
    """Return the alias of a Trainer `*_strategy` key. `choices` has the keys that each additional strategy sets."""
    keys_by_strategy = {"steps": {}, "epoch": {}, **choices}

    def get_keys(value: object) -> ConfigValues:
        if (strategy := "no" if is_disabled(value) else str(value)) not in keys_by_strategy:
            raise ValueError(f"should be one of {', '.join(keys_by_strategy)}")
        return keys_by_strategy[strategy]

    return KeyAlias(
        f"{description}. With `steps` or `epoch`, the `*_steps` and `*_per_epoch` keys set the interval", get_keys
    )


def _translate_dpo_loss(value: object) -> ConfigValues:
    if value in (["sigmoid"], "sigmoid"):
        return {"rl": "dpo"}
    if value in (["ipo"], "ipo"):
        return {"rl": "ipo"}
    raise ValueError("should be [sigmoid] or [ipo]. To add a supervised loss, set rpo_alpha")


def _translate_trl(value: object) -> ConfigValues:
    if not isinstance(value, dict):
        raise ValueError('should be a mapping of "key: value" lines')
    return {"rl_beta": value["beta"]} if value.get("beta") is not None else {}


def _translate_report_to(value: object) -> ConfigValues:
    names = value if isinstance(value, list) else [value]
    return {f"use_{name}": True for name in ("wandb", "tensorboard", "mlflow") if name in names}


def _translate_shards(value: object) -> ConfigValues:
    if not isinstance(value, int) or value < 0:
        raise ValueError("should be a positive integer")
    return {"weight": 1 / value} if value > 1 else {}


def parse_optimizer_arguments(text: str) -> ConfigValues:
    """Parse Trainer's `name=value,name=value` form of `optim_args`."""
    arguments: dict[str, Any] = {}
    for assignment in text.replace(" ", "").split(","):
        name, separator, value = assignment.partition("=")
        if not separator:
            raise ValueError("should be a mapping, or name=value pairs separated by commas")
        arguments[name] = value
        with suppress(ValueError):
            arguments[name] = json.loads(value.lower())
    return arguments


def _translate_betas(value: object) -> ConfigValues:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("should be a list of two numbers")
    return {"adam_beta1": value[0], "adam_beta2": value[1]}


_EVAL_STRATEGY_ALIAS = _make_strategy_alias("`no` is `evals_per_epoch: 0`", no={"evals_per_epoch": 0})
# Key names from Trainer, TRL and other frameworks. They occur in real axolotl configs, although axolotl ignores them.
FOREIGN_ALIASES = {
    **{
        alias: make_rename_alias(key)
        for key, aliases in {
            "eval_batch_size": "per_device_eval_batch_size",
            "learning_rate": "lr",
            "lora_r": "lora_rank",
            "lora_target_modules": "target_modules",
            "lr_scheduler": "lr_scheduler_type",
            "micro_batch_size": "per_device_train_batch_size train_batch_size",
            "num_epochs": "epochs num_train_epochs",
            "optimizer": "optim",
            "seed": "data_seed",
            "sequence_len": "max_seq_len max_seq_length sequence_length",
            "tokenizer_config": "tokenizer_name tokenizer_path",
            "wandb_name": "run_name wandb_run_name",
        }.items()
        for alias in aliases.split()
    },
    **{key: make_rename_alias(f"special_tokens.{key}") for key in ("bos_token", "eos_token", "pad_token", "unk_token")},
    **{
        key: make_rename_alias(f"bnb_config_kwargs.{key}")
        for key in ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
    },
    "report_to": KeyAlias("`use_wandb`, `use_tensorboard` and `use_mlflow`", _translate_report_to),
}
KEY_ALIASES = {
    "activation_offloading": make_flag_alias(
        "`gradient_checkpointing: offload`", {"gradient_checkpointing": "offload"}, True, False
    ),
    "adam_eps": make_rename_alias("adam_epsilon"),
    "bfloat16": make_flag_alias("`bf16: true`", {"bf16": True}, False, "auto"),
    "cpo_alpha": make_rename_alias("rpo_alpha")._replace(description="`rpo_alpha`, only with `rl: simpo`"),
    "datasets[].shards": KeyAlias("`weight: 1/shards`, a random fraction of the rows", _translate_shards),
    "datasets[].train_on_split": make_rename_alias("split"),
    "dpo_beta": make_rename_alias("rl_beta"),
    "dpo_loss_type": KeyAlias("`[sigmoid]` is `rl: dpo`, and `[ipo]` is `rl: ipo`", _translate_dpo_loss, ("dpo",)),
    "eval_strategy": _EVAL_STRATEGY_ALIAS,
    "eval_table_max_new_tokens": make_rename_alias("eval_max_new_tokens"),
    "evaluation_strategy": _EVAL_STRATEGY_ALIAS,
    "float16": make_flag_alias("`fp16: true`", {"fp16": True}, False),
    "float32": make_flag_alias("`bf16: false` and `fp16: false`", {"bf16": False, "fp16": False}, "auto"),
    "max_packed_sequence_len": make_flag_alias("`sample_packing: true`", {"sample_packing": True}, False),
    "model_config": make_rename_alias("overrides_of_model_config"),
    "model_revision": make_rename_alias("revision_of_model"),
    "noisy_embedding_alpha": make_rename_alias("neftune_noise_alpha"),
    "push_to_hub": KeyAlias("`false` unsets `hub_model_id`", lambda value: {}),
    "rope_scaling": make_rename_alias("overrides_of_model_config.rope_scaling"),
    "save_strategy": _make_strategy_alias(
        "`no` is `saves_per_epoch: 0`, and `best` is `load_best_model_at_end`",
        no={"saves_per_epoch": 0},
        best={"load_best_model_at_end": True},
    ),
    "trl": KeyAlias("Its `beta` is `rl_beta`. Its other keys apply only to GRPO", _translate_trl),
    **FOREIGN_ALIASES,
}
# The entries of `optim_args` that have a top-level key, with substrings of the names of the optimizers that read it.
OPTIMIZER_ARGUMENTS = {
    "lr": (make_rename_alias("learning_rate"), ("",)),
    "weight_decay": (make_rename_alias("weight_decay"), ("",)),
    "eps": (make_rename_alias("adam_epsilon"), ("adamw", "ademamix", "muon")),
    "beta1": (make_rename_alias("adam_beta1"), ("adamw", "ademamix", "muon", "lion")),
    "beta2": (make_rename_alias("adam_beta2"), ("adamw", "ademamix", "muon", "lion")),
    "betas": (KeyAlias("", _translate_betas), ("adamw", "ademamix", "muon", "lion")),
}
# Values that axolotl accepts for packtrain's own keys, and their equivalents. None unsets the key.
VALUE_ALIASES: dict[str, list[tuple[tuple[Any, ...], Any]]] = {
    "adapter": [(("none", "None"), None)],
    "bf16": [(("full",), True)],
    "gradient_checkpointing": [(("unsloth", "offload_disk"), "offload")],
    "lora_target_modules": [((["all-linear"],), "all-linear")],
    "max_steps": [((-1, 0), None)],
    "optimizer": [
        (("adamw", "adamw_hf"), "adamw_torch"),
        (("adamw_apex_fused", "optimi_adamw"), "adamw_torch_fused"),
        (("ao_adamw_8bit",), "adamw_torch_8bit"),
        (("ao_adamw_4bit",), "adamw_torch_4bit"),
    ],
    "resume_from_checkpoint": [((True,), None)],
    "tf32": [(("auto",), True)],
    "wandb_mode": [((False,), "disabled")],
    **{key: [((False,), None)] for key in ("dataset_prepared_path", "hub_strategy", "loss_watchdog_patience")},
    **{key: [((0,), None)] for key in ("early_stopping_patience", "eval_steps", "save_steps")},
    **{
        key: [((False,), 0)]
        for key in (
            "evals_per_epoch",
            "max_grad_norm",
            "save_minutes",
            "saves_per_epoch",
            "warmup_ratio",
            "warmup_steps",
        )
    },
    **{key: [((False,), "none")] for key in ("train_on_eos", "train_on_eot")},
}
# Dataset keys that apply to every dataset when they are written at the top level.
DATASET_DEFAULTS = (
    *("field_messages", "message_field_content", "message_field_role", "message_property_mappings"),
    *("roles_to_train", "train_on_eos", "train_on_eot"),
)
# The dataset keys that replace each of these values of `type`.
DATASET_TYPES: dict[str, ConfigValues] = {
    **{name: {"type": "alpaca"} for name in ("alpaca:instruct", "alpaca_instruct", "gpteacher", "oasst")},
    **{name: {"type": "completion"} for name in ("raw", "raw_text", "text")},
    **{name: {"type": "alpaca:chat"} for name in ("alpaca_chat", "alpaca_chat.load_concise")},
    "metharme": {"type": {"field_instruction": "prompt", "field_output": "generation", "format": "{instruction}"}},
    "pygmalion": {"type": "chat_template"},
    **{name: {"ds_type": "json"} for name in ("json", "jsonl")},
}
# The types that `conversation` selects under `type: alpaca_chat`.
ALPACA_CHAT_STYLES = {"chat": "alpaca:chat", "instruct": "alpaca"}
# axolotl's preference types name a chat template and a dataset's fields. packtrain detects the fields from the rows.
PREFERENCE_TYPES: dict[str, ConfigValues] = {
    "chat_template": {"type": "chat_template"},
    "chatml": {"type": "chat_template", "chat_template": "chatml"},
    "llama3": {"type": "chat_template", "chat_template": "llama3"},
    "zephyr": {"type": "chat_template"},
    **{name: {"type": "prompt_completion"} for name in ("completion", "passthrough")},
}
# The values of `conversation` under `type: sharegpt` that are one of packtrain's chat templates.
SHAREGPT_TEMPLATES = {
    **{name: name for name in ("chatml", "gemma", "llama3", "mistral", "phi_3")},
    "llama-3": "llama3",
}
