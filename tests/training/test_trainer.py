"""Tests the training loop end to end on tiny models."""

import typing

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import packtrain
from packtrain.config.schema.root import OptimizerName
from tests import reference, tiny

LORA = {"adapter": "lora", "lora_target_linear": True}
ROWS = tiny.make_shared_prefix_rows()


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(count=st.integers(1, 12), batch=st.integers(1, 14), packing=st.booleans(), epochs=st.integers(1, 3))
def test_planned_steps_run_and_cover_every_epoch(config, tmp_path, count, batch, packing, epochs):
    rows = ROWS[:count]
    config = config | {"batch_size": batch, "sample_packing": packing, "num_epochs": epochs, "saves_per_epoch": 0}
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    estimate = packtrain.plan(config)
    lines = reference.read_metrics(packtrain.train(config, overwrite=True))
    assert [line["step"] for line in lines] == list(range(1, estimate.total_steps + 1))
    assert lines[-1]["epoch"] == epochs
    expected = {
        "examples": epochs * count,
        "tokens": epochs * sum(len(row["input_ids"]) for row in rows),
        "supervised_tokens": epochs * sum(label != -100 for row in rows for label in row["labels"]),
        "computed_tokens": estimate.computed_tokens,
    }
    assert {key: sum(line[key] for line in lines) for key in expected} == expected
    assert {key: getattr(estimate, key) for key in expected} == expected


def test_seed_determines_weights(config, tmp_path):
    config |= LORA | {"lora_dropout": 0.2, "optimizer": "adamw_torch", "batch_size": 5, "num_epochs": 2}
    baseline_directory = packtrain.train(config)
    torch.rand(3)
    reference.assert_identical_weights(baseline_directory, packtrain.train(config, output_dir=str(tmp_path / "again")))
    recomputed_directory = packtrain.train(
        config, output_dir=str(tmp_path / "recomputed"), gradient_checkpointing="full"
    )
    reference.assert_identical_weights(baseline_directory, recomputed_directory)
    for changed_keys in ({"seed": 1}, {"lora_dropout": 0}):
        with pytest.raises(AssertionError):
            reference.assert_identical_weights(
                baseline_directory,
                packtrain.train(config, output_dir=str(tmp_path / str(changed_keys)), **changed_keys),
            )


def test_eval_loss_is_token_mean(config):
    config |= LORA | {"val_set_size": 5, "pack_tokens": 20, "lora_dropout": 0.5}
    validation_set = packtrain.preprocess(config).evals["validation"]
    rows = [
        ROWS[int(validation_set.get_source_location(index).rpartition(":")[2]) - 1]
        for index in range(len(validation_set))
    ]
    output_directory = packtrain.train(config)
    initial_metrics, final_metrics = reference.read_metrics(output_directory, "eval_loss")
    for line, adapter in ((initial_metrics, None), (final_metrics, output_directory)):
        expected = reference.compute_mean_loss(
            reference.load_reference_model(config["base_model"], adapter).eval(), rows
        )
        assert line["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "logged", "evaluated", "saved"),
    [
        ({"logging_steps": 3}, [3, 6, 8], [0, 4, 8], [4, 8]),
        ({"logging_steps": 8, "evals_per_epoch": 2, "saves_per_epoch": 2}, [8], [0, 2, 4, 6, 8], [2, 4, 6, 8]),
        ({"logging_steps": 5, "eval_steps": 3, "save_steps": 0.5}, [5, 8], [0, 3, 6, 8], [4, 8]),
    ],
)
def test_log_eval_and_save_intervals_are_respected(config, overrides, logged, evaluated, saved):
    output_directory = packtrain.train(config | overrides, val_set_size=4, batch_size=2, num_epochs=2)
    assert [line["step"] for line in reference.read_metrics(output_directory)] == logged
    assert sum(line["examples"] for line in reference.read_metrics(output_directory)) == 16
    assert [line["step"] for line in reference.read_metrics(output_directory, "eval_loss")] == evaluated
    assert sorted(int(path.name.split("-")[1]) for path in output_directory.glob("checkpoint-*")) == saved


def test_adamw_warmup_decay_and_clipping_match_reference_loop(config):
    overrides = {
        "optimizer": "adamw_torch",
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-4,
    }
    overrides |= {"lr_scheduler": "linear", "warmup_steps": 2, "max_grad_norm": 0.5, "max_steps": 6, "batch_size": 12}
    output_directory = packtrain.train(config | overrides)

    model = reference.load_reference_model(config["base_model"])
    initial_weights = reference.copy_trainable_weights(model)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == dimensions], "weight_decay": decay}
        for dimensions, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.9), eps=1e-4)
    for line, learning_rate in zip(
        reference.read_metrics(output_directory), [0, 0.005, 0.01, 0.0075, 0.005, 0.0025], strict=True
    ):
        reference.compute_mean_loss(model, ROWS).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        optimizer.step()
        optimizer.zero_grad()
        assert (line["learning_rate"], line["grad_norm"]) == pytest.approx((learning_rate, norm.item()), rel=1e-4)
    reference.assert_same_updates(
        initial_weights,
        reference.copy_trainable_weights(model),
        reference.copy_trainable_weights(reference.load_reference_model(output_directory)),
    )


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("optimizer", typing.get_args(OptimizerName))
def test_every_optimizer_lowers_the_loss(config, optimizer, bf16):
    learning_rate = 0.1 if optimizer == "sgd" else 1e-3
    output_directory = packtrain.train(
        config, optimizer=optimizer, bf16=bf16, learning_rate=learning_rate, batch_size=12, max_steps=4
    )
    losses = [line["loss"] for line in reference.read_metrics(output_directory)]
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.parametrize("master_weights", [False, True])
def test_small_updates_accumulate_in_bf16(config, tmp_path, master_weights):
    """Each update is a tenth of the bf16 spacing near a typical weight, so rounding to nearest would discard it."""
    base_directory = tmp_path / "rounded"
    reference.load_reference_model(tiny.make_model(base_directory)).bfloat16().save_pretrained(base_directory)
    config |= {
        "base_model": str(base_directory),
        "optimizer": "adamw_torch",
        "learning_rate": 1e-4,
        "batch_size": 12,
        "max_steps": 30,
    }
    initial_weights = reference.load_saved_weights(base_directory)
    fp32_weights = reference.load_saved_weights(packtrain.train(config, saves_per_epoch=0))
    output_directory = packtrain.train(
        config, bf16=True, master_weights=master_weights, overwrite=True, saves_per_epoch=0
    )
    bf16_weights = reference.load_saved_weights(output_directory)

    name = "model.layers.0.mlp.up_proj.weight"
    assert bf16_weights[name].dtype == (torch.float32 if master_weights else torch.bfloat16)
    is_large = initial_weights[name].abs() > 0.125
    expected_update, actual_update = (
        (weights[name].float() - initial_weights[name].float())[is_large] for weights in (fp32_weights, bf16_weights)
    )
    assert (actual_update @ expected_update / (expected_update @ expected_update)).item() == pytest.approx(1, abs=0.08)


def test_chatml_run_saves_template_and_stop_token(config, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    chat = [{"role": "user", "content": "the question"}, {"role": "assistant", "content": "answers"}]
    dataset = {"path": tiny.write_rows(tmp_path / "chat.jsonl", [{"messages": chat}]), "type": "chat_template"}
    config |= LORA | {"datasets": [dataset], "chat_template": "chatml"}
    output_directory = packtrain.train(config)
    tokenizer = AutoTokenizer.from_pretrained(output_directory)
    assert tokenizer.apply_chat_template(chat)["input_ids"] == packtrain.preprocess(config).train[0][0].ids.tolist()
    assert (
        tokenizer.convert_tokens_to_ids("<|im_end|>") in GenerationConfig.from_pretrained(output_directory).eos_token_id
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"adapter": "lora", "lora_target_modules": ["q_proj", "k_prj"]}, 'no layer "k_prj".*k_proj'),
        ({"lr_scheduler": "cosine_with_min_lr"}, "lr_scheduler_kwargs: .*min_lr"),
    ],
)
def test_invalid_settings_are_rejected_before_writing_files(config, tmp_path, overrides, message):
    with pytest.raises(packtrain.UserError, match=message):
        packtrain.train(config | overrides)
    assert not list((tmp_path / "out").glob("*.json*"))


def test_out_of_vocabulary_token_ids_are_rejected(config, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 9999]}])
    with pytest.raises(packtrain.UserError, match="token id 9999"):
        packtrain.train(config)
