"""Aliases and placeholder values in real configs are accepted, and all of a config's errors are reported at once."""

import re
from pathlib import Path

import pytest

import packtrain
from packtrain.config import axolotl_keys

HEADER = "base_model: m\ndatasets:\n- path: data.jsonl\n  type: chat_template\n"


@pytest.fixture
def check_config_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check_config_text(text, header=HEADER):
        Path("config.yml").write_text(header + text)
        return packtrain.check("config.yml")

    return check_config_text


def get_errors(check_config_text, text, header=HEADER):
    """Return the error messages for the config `header + text`, by line number."""
    with pytest.raises(packtrain.UserError) as exc_info:
        check_config_text(text, header)
    errors = re.findall(r"config\.yml:(\d+): (.*)", str(exc_info.value))
    assert len(errors) == len(dict(errors))
    return {int(line): message for line, message in errors}


def test_hub_strategy_without_a_repository_has_no_effect(check_config_text, capsys):
    check_config_text("sequence_len: 1024\nhub_model_id: null\nhub_strategy: every_save\n")
    assert "No effect without hub_model_id: hub_strategy." in capsys.readouterr().err


def test_best_model_is_selected_by_eval_loss(check_config_text):
    best_model_yaml = "val_set_size: 0.1\nload_best_model_at_end: true\n"
    assert check_config_text(
        best_model_yaml + "metric_for_best_model: eval_loss\ngreater_is_better: false\n"
    ).should_load_best_model
    accuracy_yaml = "metric_for_best_model: eval_accuracy\ngreater_is_better: true\n"
    assert get_errors(check_config_text, best_model_yaml + accuracy_yaml).keys() == {7, 8}
    assert not check_config_text(accuracy_yaml).should_load_best_model


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("optim_args:\n  eps: 1.0e-06", "adam_epsilon: 1.0e-06"),
        ("optim_args: {betas: [0.5, 0.6], fused: true}", "adam_beta1: 0.5\nadam_beta2: 0.6"),
        ("optim_args: 'eps=1e-6, weight_decay=0.1'\nweight_decay: 0.1", "adam_epsilon: 1e-6\nweight_decay: 0.1"),
        (
            "optimizer: sgd\noptim_args: momentum=0.9,nesterov=True",
            "optimizer: sgd\noptim_args: {momentum: 0.9, nesterov: true}",
        ),
        ("lr: 0.1\nepochs: 3\ndata_seed: 7\nseed: 7", "learning_rate: 0.1\nnum_epochs: 3\nseed: 7"),
        ("pad_token: a\nspecial_tokens: {eos_token: b, pad_token: }", "special_tokens: {eos_token: b, pad_token: a}"),
        ("bnb_4bit_quant_type: fp4", "bnb_config_kwargs: {bnb_4bit_quant_type: fp4}"),
        ("rl: dpo\ntrl: {beta: 0.3, use_vllm: false}", "rl: dpo\nrl_beta: 0.3"),
        ("optimizer: adamw_hf\nfloat32: true", "optimizer: adamw_torch\nbf16: false\nfp16: false"),
        ("report_to: [tensorboard]", "use_tensorboard: true"),
        ("hub_model_id: a/b\npush_to_hub: false", ""),
        ("max_grad_norm: false\nwarmup_steps: false", "max_grad_norm: 0\nwarmup_steps: 0"),
        ("deepspeed: false\nadapter: false\nfsdp_config: false\nwandb_project: ''\nmax_steps: -1", ""),
        ("fp8: no\npeft: {loftq_config: {loftq_bits: }}\nrope_scaling: {type: }\nuse_private_fork: false", ""),
        ("qgalore_rank: 256\nray_num_workers: 1\nembedding_lr_scale: 1.0\nshuffle_merged_datasets: false", ""),
        ("deepspeed: no\nhub_model_id: off\nlora_model_dir: None\nrl: none\nwarmup_steps: None", ""),
        ("wandb_project: a\nwandb_mode: false", "wandb_project: a\nwandb_mode: disabled"),
        ("wandb_project: a\nwandb_mode: off", "wandb_project: a\nwandb_mode: disabled"),
        ("seed: 1\ndata_seed: 2", "seed: 1"),
        ("data_seed: 2", "seed: 2"),
        ("max_steps:\nseed: 1\nmax_steps: 4", "seed: 1\nmax_steps: 4"),
        ("tokens: [a, b]\ntokens:\n- a\n- b", "tokens: [a, b]"),
        ("model_config:\n  rope_scaling:\n    type:\n    factor:", ""),
        ("lora_target_modules: [all-linear]", "lora_target_modules: all-linear"),
        ("- {path: a, type: raw}", "- {path: a, type: completion}"),
        ("- {path: a, type: alpaca_chat, conversation: instruct}", "- {path: a, type: alpaca}"),
        ("seed: 1\nseed: 1\nstrict: false\nstrict:", "seed: 1"),
        ("optimizer: paged_adamw_32bit\nfsdp: [full_shard]", "optimizer: adamw_torch_fused\nfsdp: [full_shard]"),
        ("device_map: auto\nfsdp: [full_shard]", "fsdp: [full_shard]"),
        ("fsdp_config: {fsdp_xla: false, cpu_offload_pin_memory: true}", "fsdp_config: {}"),
        ("  train_on_split: dev\n  shards: 4\n  train_on_inputs: false", "  split: dev\n  weight: 0.25"),
        (
            "  train_on_eos: last\ntrain_on_eos: all\nroles_to_train: [user]",
            "  train_on_eos: last\n  roles_to_train: [user]",
        ),
        ("- {path: a, type: oasst}\n- {path: b, type: json}", "- {path: a, type: alpaca}\n- {path: b, ds_type: json}"),
        ("- {data_files: [a.csv], ds_type: csv}", "- {path: csv, data_files: [a.csv], ds_type: csv}"),
        (
            "- {path: a, type: sharegpt, conversation: llama-3, field_human: customer}",
            "- {path: a, type: chat_template, chat_template: llama3, roles: {user: [customer]}}",
        ),
    ],
    ids=lambda text: text[:30],
)
def test_alias_equals_canonical_config(check_config_text, text, equivalent):
    assert check_config_text(text).model_dump() == check_config_text(equivalent).model_dump()


@pytest.mark.parametrize("value", [None, False])
def test_axolotl_keys_accept_null_or_false(value):
    axolotl_key_names = [*axolotl_keys.UNNEEDED_KEYS, *axolotl_keys.UNSUPPORTED_KEYS]
    dataset = {key.removeprefix("datasets[]."): value for key in axolotl_key_names if key.startswith("datasets[].")}
    minimal_config = {"base_model": "m", "datasets": [{"path": "d"}]}
    raw_config = (
        {key: value for key in axolotl_key_names if "." not in key}
        | minimal_config
        | {"datasets": [dataset | {"path": "d"}]}
    )
    assert packtrain.check(raw_config) == packtrain.check(minimal_config)


def test_every_error_is_reported_once_with_its_key_and_line(check_config_text):
    lines = [
        "  tpye: alpaca",
        "  step_separator: x",
        "  field_instruction: question",
        "  weight: -1",
        "sample_paking: true",
        "share_prefixs: false",
        "lora_r: many",
        "qat: {weight_dtype: int4}",
        "save_strategy: often",
        "adam_eps: tiny",
        "streaming: true",
        "load_in_8bit: true",
        "early_stopping_patience: 3",
        "optim_args: {momentum: 0.9}",
        "fsdp_config: {fsdp_offload_params: perhaps}",
        "lora_target_modules: [q_proj, [x]]",
        "deepspeed_typo: 1",
    ]
    errors = get_errors(check_config_text, "\n".join(lines))
    assert list(errors) == list(range(5, 5 + len(lines)))
    for line, message in zip(lines, errors.values(), strict=True):
        assert re.findall(r"(\w+):", line)[-1] in message or line.split(":")[0] in message
        assert "Remove" not in message


@pytest.mark.parametrize(
    ("text", "expected_lines"),
    [
        ("adapter: lorra\nload_in_8bit: true", [5]),
        ("adaptr: lora\nload_in_8bit: true", [5]),
        ("val_set_size: -1\nload_best_model_at_end: true", [5]),
        ("- 3\n- {type: alpaca}\n- {path: a, chat_template: chatlm}", [5, 6, 7]),
        ("seed: 1\nseed: 2\nlora_r: 0\ndeepspeed: missing.json", [6, 7, 8]),
        ("adapter: lora\nunfrozen_parameters: ['(']\nlr: 1\nlearning_rate: 2", [6, 7]),
        ("- {path: a, type: sharegpt}\n- {path: b, type: sharegpt}", [5, 6]),
        ("- {type: alpaca}\n- {type: alpaca}", [5, 6]),
        ("- {path: a, chat_template: chatlm}\n- {path: b, chat_template: jinja}\nchat_template: jinja", [5, 6, 7]),
        ("- {path: a, type: pretrain}\n- {path: b, type: input_output}\nrl: dpo", [5, 6]),
        ("- {path: a, type: {field_prompt: b}}\nrl: dop", [6]),
        ("- {path: a, type: alpaca_chat, conversation: chatml}\nneftune_noise_alpha: true", [5, 6]),
        ("max_steps: 4\nmax_steps:\ntokens: [a]\ntokens: [b]", [6, 8]),
        ("train_on_eos: never\ntest_datasets: [{path: a}]", [5]),
    ],
    ids=str,
)
def test_errors_are_reported_independently(check_config_text, text, expected_lines):
    assert list(get_errors(check_config_text, text)) == expected_lines


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("epochs: 3", {"num_epochs": 1}, {"num_epochs": 1}),
        ("learning_rate: 0.1", {"lr": 0.2}, {"learning_rate": 0.2}),
        ("learning_rate: 0.1\nlr: 0.2", {"lr": None}, {"learning_rate": 0.1}),
        ("bfloat16: true", {"bf16": False}, {"bf16": False}),
        ("activation_offloading: true", {"gradient_checkpointing": False}, {"gradient_checkpointing": False}),
        ("report_to: wandb", {"use_wandb": False}, {"use_wandb": False}),
    ],
    ids=str,
)
def test_override_replaces_aliases_of_its_key(check_config_text, text, overrides, expected):
    Path("config.yml").write_text(HEADER + text)
    assert packtrain.check("config.yml", **overrides).model_dump(include=set(expected)) == expected


def test_every_error_of_a_deepspeed_config_is_reported_before_launch(check_config_text):
    config_text = "learning_rate: 0.1\nloraplus_lr_ratio: 2\noptimizer: sgd\noptim_args: {momentum: 0.9}\n"
    errors = get_errors(
        check_config_text, config_text + "deepspeed: {bf16: true, gradient_clipping: 3, optimizer: {params: {lr: 1}}}"
    )
    for key in ("bf16", "gradient_clipping", "optimizer.params.lr", "loraplus_lr_ratio", "optim_args"):
        assert key in errors[9]


def test_missing_required_keys_do_not_hide_other_errors(check_config_text):
    with pytest.raises(packtrain.UserError, match=r'(?s)3 errors.*"base_model" is required.*"datasets".*:1: lora_r'):
        check_config_text("lora_r: 0", header="")


def test_credential_is_not_logged(check_config_text, capsys):
    check_config_text("comet_api_key: s3cret-value")
    stderr = capsys.readouterr().err
    assert "Ignoring comet_api_key" in stderr
    assert "s3cret" not in stderr
