"""Finds the keys that are set but have no effect, because the feature that they configure is disabled."""

from collections.abc import Iterable

from packtrain.config.schema.data import DatasetConfig
from packtrain.config.schema.objective import OBJECTIVES_BY_KEY
from packtrain.config.schema.root import Config

_PAIR_KEYS = {"field_chosen", "field_rejected"}
_CHAT_KEYS = {
    key
    for key in (*Config.model_fields, *DatasetConfig.model_fields)
    if key.startswith(
        ("chat_template", "eot_", "field_", "message_", "roles", "train_on_eo", "drop_system", "default_system")
    )
} - _PAIR_KEYS


def describe_inactive_keys(config: Config) -> list[str]:
    """Return one notice for each condition under which keys that `config` sets have no effect."""
    explicit_keys = sorted(config.model_fields_set)
    has_step_limit = config.max_steps or config.max_tokens
    keys_by_condition = {
        "without an adapter": [
            key for key in explicit_keys if key.startswith(("lora", "peft_")) and not config.adapter
        ],
        "with lora_model_dir, whose adapter has its own settings": [
            key
            for key in explicit_keys
            if key.startswith(("lora_", "peft_")) and key != "lora_model_dir" and config.lora_model_dir
        ],
        "with lr_scheduler: constant": [
            key for key in explicit_keys if key.startswith("warmup") and config.lr_scheduler == "constant"
        ],
        f"with rl: {config.rl}" if config.rl else "without rl": [
            key for key in explicit_keys if key in OBJECTIVES_BY_KEY and config.rl not in OBJECTIVES_BY_KEY[key]
        ],
        "on preference data": [key for key in explicit_keys if key == "min_sample_len" and config.rl],
        "without hub_model_id": [key for key in explicit_keys if key.startswith("hub_") and not config.hub_model_id],
        "without quantization": [
            key for key in explicit_keys if key == "bnb_config_kwargs" and not config.quantization
        ],
        "without evaluation data": [
            key for key in explicit_keys if key.startswith("eval") and not config.has_eval_data
        ],
        "with max_steps or max_tokens": [key for key in explicit_keys if key == "num_epochs" and has_step_limit],
    }
    datasets = config.all_datasets
    non_chat_datasets = [dataset for dataset in datasets if not dataset.can_contain_chats]
    non_chat_keys = _get_explicit_keys(non_chat_datasets)
    if len(non_chat_datasets) == len(datasets):
        non_chat_keys |= config.model_fields_set
    keys_by_condition["on data that is not a chat"] = sorted(_CHAT_KEYS & non_chat_keys)
    if not config.rl:
        keys_by_condition["without rl"] += sorted(_PAIR_KEYS & _get_explicit_keys(datasets))
    non_text_datasets = [dataset for dataset in datasets if dataset.type not in (None, "completion", "pretrain")]
    keys_by_condition["on data that is not raw text"] = sorted(
        {"field", "text_column"} & _get_explicit_keys(non_text_datasets)
    )
    return [f"No effect {condition}: {', '.join(keys)}." for condition, keys in keys_by_condition.items() if keys]


def _get_explicit_keys(datasets: Iterable[DatasetConfig]) -> set[str]:
    return {key for dataset in datasets for key in dataset.model_fields_set}
