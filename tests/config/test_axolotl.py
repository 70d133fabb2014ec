"""Every axolotl key is in exactly one category, and every supported key has an observable effect."""

import json
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest

import packtrain
from packtrain.config import axolotl
from packtrain.config.normalize import Topology, normalize_config
from packtrain.config.schema.data import DatasetConfig, FormatName
from packtrain.config.schema.root import Config
from packtrain.training import arguments
from tests import families, reference, tiny
from tests.data.decoding import render_example

BASE_CONFIG = {"base_model": "m", "datasets": [{"path": "d.jsonl", "type": "alpaca"}]}
SUPPORTED_KEYS = {*Config.model_fields, *(f"datasets[].{key}" for key in DatasetConfig.model_fields)}
KEY_CATEGORIES = (SUPPORTED_KEYS, axolotl.KEY_ALIASES, axolotl.UNNEEDED_KEYS, axolotl.UNSUPPORTED_KEYS)


def read_corpus_keys(corpus):
    lines = (corpus.parent / "peers/axolotl-keys.tsv").read_text().splitlines()[1:]
    return [key for line in lines if "=" not in (key := line.split("\t")[0])]


def test_key_categories_are_disjoint():
    assert max(Counter(key for category in KEY_CATEGORIES for key in category).values()) == 1


def test_every_axolotl_schema_key_has_a_category():
    """The file lists the fields and aliases of axolotl 0.21's AxolotlInputConfig, dataset classes and plugins."""
    schema_keys = set((Path(__file__).parent / "axolotl_schema_keys.txt").read_text().split())
    assert len(schema_keys) > 450
    assert schema_keys - {key for category in KEY_CATEGORIES for key in category} == set()


def test_every_corpus_key_has_a_category_and_supported_keys_have_tests(corpus):
    corpus_keys = set(read_corpus_keys(corpus))
    assert corpus_keys - {key for category in KEY_CATEGORIES for key in category} == set()
    assert corpus_keys & SUPPORTED_KEYS <= {*TRAINING_KEY_CASES, *DATA_KEY_CASES, *LAUNCH_KEY_CASES, *TEST_PATH_BY_KEY}


def test_most_corpus_configs_use_only_accepted_keys(corpus):
    def is_accepted(entry):
        key, _, value = entry.partition("=")
        if key == "datasets[].type":
            return value in get_args(FormatName)
        if key.startswith("fsdp_config."):
            key, value = "fsdp_config", {key.partition(".")[2]: "?"}
        if key == "plugins":
            value = [value] if value else []
        try:
            packtrain.check(BASE_CONFIG | {key: int(value) if str(value).isdecimal() else value or "?"})
        except packtrain.UserError as error:
            is_rejected = "is not supported" in str(error) or "unknown key" in str(error)
            if key.startswith("datasets[]") or ("=" not in entry and key in axolotl.VALUE_CONSTRAINTS):
                return key not in axolotl.UNSUPPORTED_KEYS and any(key in category for category in KEY_CATEGORIES)
            return not (is_rejected or ("=" in entry and key in ("optimizer", "lr_scheduler", "adapter")))
        return True

    key_sets = list(map(json.loads, (corpus.parent / "peers/axolotl-key-sets.jsonl").read_text().splitlines()))
    rejected_entries = {
        entry for entry in {entry for key_set in key_sets for entry in key_set} if not is_accepted(entry)
    }
    accepted_count = sum(not rejected_entries & set(key_set) for key_set in key_sets)
    print(
        f"{accepted_count} of {len(key_sets)}",
        Counter(entry for key_set in key_sets for entry in rejected_entries & set(key_set)).most_common(),
    )
    assert accepted_count >= 0.7 * len(key_sets)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"activation_offloading": True, "gradient_checkpointing": True}, {"gradient_checkpointing": "offload"}),
        ({"activation_offloading": False}, {"gradient_checkpointing": None}),
        ({"gradient_checkpointing": "unsloth"}, {"gradient_checkpointing": "offload"}),
        ({"max_packed_sequence_len": 2048}, {"sample_packing": True}),
        ({"tf32": "auto", "unfrozen_parameters": "lm_head"}, {"tf32": True, "unfrozen_parameters": ("lm_head",)}),
        (
            {"rl": "dpo", "dpo_loss_type": ["ipo"], "dpo_beta": 2, "cpo_alpha": 3},
            {"rl": "ipo", "rl_beta": 2, "rpo_alpha": 0},
        ),
        ({"rl": "simpo", "cpo_alpha": 3}, {"rpo_alpha": 3}),
        ({"adam_eps": 0.5}, {"adam_epsilon": 0.5}),
        ({"bfloat16": True, "bf16": "auto"}, {"bf16": True}),
        ({"float16": True, "fp16": False}, {"fp16": True}),
        ({"save_strategy": "no", "evaluation_strategy": False}, {"saves_per_epoch": 0, "evals_per_epoch": 0}),
        ({"save_strategy": "best", "val_set_size": 1}, {"load_best_model_at_end": True}),
        ({"warmup_steps": 0.1}, {"warmup_ratio": 0.1, "warmup_steps": None}),
        ({"model_revision": "v1", "noisy_embedding_alpha": 5}, {"revision_of_model": "v1", "neftune_noise_alpha": 5}),
        ({"tensor_parallel_size": 1, "gptq": False, "base_model_config": "m", "plugins": ["x.LigerPlugin"]}, {}),
    ],
    ids=str,
)
def test_aliases_translate_to_canonical_keys(overrides, expected):
    assert packtrain.check(BASE_CONFIG | overrides).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("qat:\n  weight_dtype: int4", ":5: qat is not supported: only linear layers are quantized"),
        ("tensor_parallel_size: 2", ":5: tensor_parallel_size is not supported"),
        ("plugins: [axolotl.integrations.kd.KDPlugin]", ":5: plugins is not supported"),
        ("    step_separator: a", ":5: step_separator is not supported"),
        ("dpo_loss_type: [hinge]", ":5: dpo_loss_type should be"),
        ("curriculum_sampling: true", ":5: curriculum_sampling is not supported"),
        ("adam_epsilon: 1\nadam_eps: 2", ":6: adam_eps and adam_epsilon have conflicting values"),
        ("\nadam_eps: tiny", ":6: adam_epsilon is 'tiny'"),
        ("save_strategy: often", ":5: save_strategy should be one of"),
        ("save_strategy: 'no'\nsaves_per_epoch: 2", ":5: save_strategy and saves_per_epoch have conflicting values"),
        ("unfrozen_parameters: ['^embed$[:100]']", ":5: .* selects a row range"),
    ],
)
def test_unsupported_key_error_includes_line_number(tmp_path, text, message):
    (tmp_path / "config.yml").write_text(f"base_model: m\ndatasets:\n  - path: d\n    type: alpaca\n{text}\n")
    with pytest.raises(packtrain.UserError, match=message):
        packtrain.check(tmp_path / "config.yml")


def test_unsupported_tracker_key_logs_warning(capsys):
    packtrain.check(BASE_CONFIG | {"use_swanlab": False, "trackio_space_id": "mine"})
    assert "Ignoring trackio_space_id: packtrain logs only metrics" in capsys.readouterr().err


def test_legacy_2023_config_trains(config, capsys):
    null_keys = "lora_model_dir wandb_project wandb_watch local_rank debug fsdp fsdp_config eval_table_size deepspeed"
    enabled_keys = (
        "is_llama_derived_model is_mistral_derived_model group_by_length xformers_attention flash_attn_rms_norm"
    )
    disabled_keys = (
        "strict fp16 flash_attn_cross_entropy flash_attn_fuse_qkv flash_attn_fuse_mlp eval_sample_packing load_in_8bit"
    )
    config |= (
        dict.fromkeys(null_keys.split())
        | dict.fromkeys(enabled_keys.split(), True)
        | dict.fromkeys(disabled_keys.split(), False)
    )
    config |= {"model_type": "LlamaForCausalLM", "tokenizer_type": "LlamaTokenizer", "float16": True}
    config |= {"eval_table_max_new_tokens": 128, "special_tokens": {"bos_token": "<s>", "eos_token": "</s>"}}
    assert packtrain.check(config, deepspeed="deepspeed/zero2.json").deepspeed["zero_optimization"]["stage"] == 2
    (notice,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Not needed")]
    assert all(key in notice for key in enabled_keys.split())
    assert len(reference.read_metrics(packtrain.train(config, max_steps=2))) == 2


LORA_KEYS = {"adapter": "lora"}
ADAM_KEYS = {"optimizer": "adamw_torch"}
EVAL_KEYS = {"val_set_size": 3}
DIVERGING_EVAL_KEYS = EVAL_KEYS | {"learning_rate": 50, "eval_steps": 1}
# Each key maps to a non-default value, and to the other keys that must be set for that value to have an effect.
TRAINING_KEY_CASES = {
    "adam_beta1": (0.1, ADAM_KEYS),
    "adam_beta2": (0.1, ADAM_KEYS),
    "adam_epsilon": (0.1, ADAM_KEYS),
    "adapter": ("lora", {}),
    "base_model": ("other", {}),
    "batch_size": (2, {}),
    "bf16": (True, {}),
    "bnb_config_kwargs": ({"bnb_4bit_quant_type": "fp4"}, {"adapter": "qlora"}),
    "cosine_min_lr_ratio": (0.5, {"lr_scheduler": "cosine"}),
    "dataset_exact_deduplication": (True, {}),
    "dataset_prepared_path": ("other_directory", {}),
    "datasets": ([{"path": "rows.jsonl", "split": "train[:5]"}], {}),
    "early_stopping_patience": (1, DIVERGING_EVAL_KEYS),
    "eval_steps": (1, EVAL_KEYS),
    "evals_per_epoch": (12, EVAL_KEYS),
    "gradient_accumulation_steps": (2, {}),
    "gradient_checkpointing": ("full", {}),
    "learning_rate": (0.01, {}),
    "load_in_4bit": (True, LORA_KEYS),
    "load_in_8bit": (True, LORA_KEYS),
    "logging_steps": (2, {}),
    "lora_alpha": (1, LORA_KEYS),
    "lora_dropout": (0.5, LORA_KEYS),
    "lora_modules_to_save": (["norm"], LORA_KEYS),
    "lora_r": (2, LORA_KEYS),
    "lora_target_linear": (True, LORA_KEYS),
    "lora_target_modules": (["o_proj"], LORA_KEYS),
    "lora_target_parameters": (["experts.down_proj"], LORA_KEYS | {"base_model": "other", "lora_target_linear": True}),
    "loss_watchdog_patience": (1, {"loss_watchdog_threshold": 0.1}),
    "loss_watchdog_threshold": (0.1, {}),
    "lr_scheduler": ("linear", {}),
    "max_grad_norm": (0.1, {}),
    "max_steps": (2, {}),
    "micro_batch_size": (2, {}),
    "num_epochs": (2, {"max_steps": None, "batch_size": 12}),
    "optimizer": ("adagrad", {}),
    "output_dir": ("other_directory", {}),
    "peft_use_rslora": (True, LORA_KEYS),
    "resize_token_embeddings_to_32x": (True, {"tokens": [f"<{index}>" for index in range(40)]}),
    "sample_packing": (True, {}),
    "save_only_model": (True, {}),
    "save_steps": (1, {}),
    "save_total_limit": (1, {"save_steps": 1}),
    "saves_per_epoch": (0, {}),
    "seed": (1, {}),
    "sequence_len": (16, {"excess_length_strategy": "drop"}),
    "special_tokens": ({"pad_token": "<pad>"}, LORA_KEYS),
    "tokenizer_config": ("other", {}),
    "tokens": (["<new>"], LORA_KEYS),
    "unfrozen_parameters": (["lm_head"], {}),
    "val_set_size": (2, {}),
    "warmup_ratio": (0.7, {"lr_scheduler": "linear"}),
    "warmup_steps": (2, {"lr_scheduler": "linear"}),
    "weight_decay": (0.5, ADAM_KEYS),
}


def train_and_collect_outputs(config):
    """Train with `config`, delete the output directory, and return its observable contents, except the saved config."""
    with suppress(packtrain.RunError):
        packtrain.train(config)
    output_directory = Path(config["output_dir"])
    outputs = {
        path: path.read_bytes() for name in ("*.safetensors", "tokenizer.json") for path in output_directory.glob(name)
    }
    outputs["files"] = sorted(output_directory.rglob("*")), Path("other_directory").exists()
    outputs["metrics"] = (output_directory / "metrics.jsonl").exists() and reference.read_deterministic_metrics(
        output_directory
    )
    outputs["recomputed"] = reference.read_run_record(output_directory)["recomputed_layers"]
    shutil.rmtree(output_directory)
    return outputs


@pytest.fixture
def short_run_config(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return config | {"max_steps": 3}


def test_same_config_produces_identical_outputs(short_run_config):
    assert train_and_collect_outputs(short_run_config) == train_and_collect_outputs(short_run_config)


@pytest.mark.parametrize("key", TRAINING_KEY_CASES)
def test_key_changes_training_outputs(short_run_config, key):
    value, prerequisites = TRAINING_KEY_CASES[key]
    if "other" in (value, *prerequisites.values()):
        families.make_family_model("other", "Qwen3-MoE")
        tiny.make_tokenizer(special_tokens=["<other>"]).save_pretrained("other")
    assert train_and_collect_outputs(short_run_config | prerequisites) != train_and_collect_outputs(
        short_run_config | prerequisites | {key: value}
    )


CHAT = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
ALTERNATE_CHAT = [
    {"role": "user", "content": "q", "who": "system", "text": "p"},
    {"role": "assistant", "content": "b", "who": "assistant", "text": "c", "why": "w"},
]
DATA_KEY_CASES = {
    "chat_template": ("llama3", {}),
    "eot_tokens": (
        ["<|im_end|>"],
        {"chat_template_jinja": "{% for m in messages %}{{ m.content }}<x><|im_end|>{% endfor %}"},
    ),
    "train_on_inputs": (True, {}),
    "datasets[].data_files": ("data/b.jsonl", {"path": ".", "data_files": "data/a.jsonl"}),
    "datasets[].drop_system_message": (True, {}),
    "datasets[].field": ("title", {"type": "completion"}),
    "datasets[].field_messages": ("other", {}),
    "datasets[].field_thinking": ("why", {"field_messages": "other"}),
    "datasets[].message_field_content": ("text", {"field_messages": "other"}),
    "datasets[].message_field_role": ("who", {"field_messages": "other"}),
    "datasets[].message_property_mappings": ({"content": "text"}, {"field_messages": "other"}),
    "datasets[].name": ("more", {"path": ".", "name": "data"}),
    "datasets[].path": ("data/b.jsonl", {}),
    "datasets[].roles": ({"user": ["system"]}, {}),
    "datasets[].split": ("train[:1]", {}),
    "datasets[].text_column": ("title", {"type": "completion"}),
    "datasets[].type": ("completion", {}),
}


@pytest.mark.parametrize("key", DATA_KEY_CASES)
def test_key_changes_tokenized_examples(short_run_config, key):
    row = {"messages": CHAT, "other": ALTERNATE_CHAT, "text": "the text", "title": "the title"}
    for name, count in (("data/a.jsonl", 2), ("data/b.jsonl", 3), ("more/c.jsonl", 4)):
        Path(name).parent.mkdir(exist_ok=True)
        tiny.write_rows(Path(name), [row] * count)
    value, prerequisites = DATA_KEY_CASES[key]

    def preprocess_examples(overrides, dataset_overrides):
        dataset = {"path": "data/a.jsonl", "type": "chat_template"} | prerequisites | dataset_overrides
        config = short_run_config | {"datasets": [dataset], "chat_template": "chatml", "sequence_len": 400} | overrides
        return list(packtrain.preprocess(config).to_dataset())

    override_args = ({}, {key.partition(".")[2]: value}) if "." in key else ({key: value}, {})
    assert preprocess_examples({}, {}) != preprocess_examples(*override_args)


@pytest.mark.parametrize(
    ("dataset", "expected_prompt"),
    [
        ({"type": "completion"}, "why?"),
        ({"type": "chatml.intel"}, "<|im_start|>user\nwhy?<|im_end|>\n<|im_start|>assistant\n"),
    ],
    ids=str,
)
def test_preference_fields_are_read_from_the_dataset_entry(short_run_config, dataset, expected_prompt):
    path = tiny.write_rows(Path("pairs.jsonl"), [{"prompt": "unused", "ask": "why?", "good": "yes", "bad": "no"}])
    fields = {"path": path, "field_prompt": "ask", "field_chosen": "good", "field_rejected": "bad"}
    data = packtrain.preprocess(short_run_config | {"rl": "dpo", "datasets": [dataset | fields], "sequence_len": 200})
    chosen, rejected = (tiny.make_tokenizer().decode(branch.ids) for branch in data.train[0])
    assert chosen.startswith(expected_prompt + "yes")
    assert rejected.startswith(expected_prompt + "no")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("alpaca", "<|endoftext|>s\n\n### Instruction:\nq\n\n### Response:\n«a<|endoftext|>»"),
        ("inst", "<|endoftext|> [INST] s\n\nq [/INST]« a<|endoftext|>»"),
    ],
)
def test_prompt_style_replaces_model_chat_template(short_run_config, name, expected):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained("tokenizer")
    dataset = {"path": tiny.write_rows(Path("chats.jsonl"), [{"messages": CHAT}]), "type": "chat_template"}
    overrides = {"datasets": [dataset], "tokenizer_config": "tokenizer", "chat_template": name, "sequence_len": 200}
    assert render_example(packtrain.preprocess(short_run_config | overrides)) == [expected]


def test_tokenizer_legacy_changes_ids_after_special_token(short_run_config, corpus):
    Path("llama").mkdir()
    shutil.copy(corpus / "tokenizers/mistral_v1/tokenizer.model", "llama")
    Path("llama/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    short_run_config |= {
        "tokenizer_config": "llama",
        "datasets": [{"path": tiny.write_rows(Path("t.jsonl"), [{"text": "a</s>b"}])}],
    }
    legacy_ids, default_ids = (
        packtrain.preprocess(short_run_config, tokenizer_legacy=is_legacy).train[0][0].ids.tolist()
        for is_legacy in (True, False)
    )
    assert legacy_ids != default_ids


LAUNCH_KEY_CASES = {
    "deepspeed": "zero2.json",
    "device_map": "auto",
    "eval_batch_size": 4,
    "fp16": True,
    "fsdp": ["full_shard"],
    "fsdp_config": {"offload_params": True},
    "tf32": True,
}


@pytest.mark.parametrize("key", LAUNCH_KEY_CASES)
def test_key_changes_gpu_launch_settings(monkeypatch, key):
    monkeypatch.setattr(arguments, "SingleDeviceArguments", lambda **kwargs: SimpleNamespace(**kwargs, world_size=1))

    def resolve_launch_settings(overrides):
        spec = normalize_config(packtrain.check(BASE_CONFIG | overrides), Topology("cuda", True))
        return (
            spec.strategy,
            spec.device_map,
            spec.eval_pack_tokens,
            arguments.build_training_arguments(spec, 9, Path(), {}),
        )

    assert resolve_launch_settings({}) != resolve_launch_settings({key: LAUNCH_KEY_CASES[key]})


TRACKER_TEST_PATH = "training/test_trackers.py"
# The supported keys whose effect is tested elsewhere, with the file that tests it.
TEST_PATH_BY_KEY = {
    "auto_resume_from_checkpoints": "training/test_resume.py",
    **dict.fromkeys(("datasets[].field_chosen", "datasets[].field_rejected"), "data/test_preference.py"),
    **dict.fromkeys(("kto_desirable_weight", "orpo_alpha", "rl", "rl_beta"), "objectives/test_preference.py"),
    **dict.fromkeys(("eval_max_new_tokens", "eval_table_size", "hub_model_id"), "runs/test_reporting.py"),
    **dict.fromkeys(
        ("otel_metrics_host", "otel_metrics_port", "use_otel_metrics", "use_tensorboard"), TRACKER_TEST_PATH
    ),
    **dict.fromkeys(
        ("use_wandb", "wandb_entity", "wandb_mode", "wandb_name", "wandb_project", "wandb_run_id"), TRACKER_TEST_PATH
    ),
    "ddp_find_unused_parameters": "training/test_strategies.py",
    "hub_strategy": "runs/test_hub.py",
    "lora_model_dir": "model/test_lora.py",
    "min_sample_len": "config/test_key_effects.py",
    "pretraining_dataset": "data/test_pretraining.py",
    "resume_from_checkpoint": "training/test_resume.py",
    "revision_of_model": "model/test_families.py",
    "streaming": "data/test_remote.py",
    "tokenizer_legacy": "config/test_axolotl.py",
    "tokenizer_use_mistral_common": "data/test_mistral.py",
    "trust_remote_code": "model/test_families.py",
}


@pytest.mark.parametrize("key", TEST_PATH_BY_KEY)
def test_key_appears_in_its_registered_test_file(key):
    assert key.removeprefix("datasets[].") in (Path(__file__).parents[1] / TEST_PATH_BY_KEY[key]).read_text()
