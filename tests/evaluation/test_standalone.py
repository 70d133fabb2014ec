"""Tests `packtrain evaluate` against reference models and the metrics logged during training."""

import json
import math

import pytest
import torch

import packtrain
from tests import processes, reference, tiny


def compute_accuracy(model, rows):
    matches = []
    for row in rows:
        predictions = model(torch.tensor([row["input_ids"]])).logits[0, :-1].argmax(-1).tolist()
        matches += [
            prediction == label
            for prediction, label in zip(predictions, row["labels"][1:], strict=True)
            if label != -100
        ]
    return sum(matches) / len(matches)


@pytest.fixture
def eval_sets(config, tmp_path):
    rows = {"seen": tiny.make_shared_prefix_rows(), "unseen": tiny.make_shared_prefix_rows(1)[:5]}
    config["test_datasets"] = [{"path": tiny.write_rows(tmp_path / f"{name}.jsonl", rows[name])} for name in rows]
    config["dataset_exact_deduplication"] = False
    config |= {"batch_size": 12, "num_epochs": 8, "save_steps": 4, "optimizer": "adamw_torch", "learning_rate": 0.02}
    return rows


@pytest.mark.parametrize("overrides", [{}, {"adapter": "lora", "lora_target_linear": True}], ids=["full", "lora"])
def test_metrics_match_transformers_for_each_model_and_dataset(config, eval_sets, overrides):
    base_directory = config["base_model"]
    assert list(packtrain.evaluate(config | overrides)) == ["base"]
    output_directory = packtrain.train(config | overrides)
    metrics = packtrain.evaluate(config | overrides, checkpoints=["base", 4, "result"])
    for name, directory in {
        "base": None,
        "checkpoint-4": output_directory / "checkpoint-4",
        "result": output_directory,
    }.items():
        model = (
            reference.load_reference_model(base_directory, directory)
            if overrides
            else reference.load_reference_model(directory or base_directory)
        )
        for key, rows in eval_sets.items():
            loss = reference.compute_mean_loss(model, rows).item()
            expected = {"loss": loss, "perplexity": math.exp(loss), "accuracy": compute_accuracy(model, rows)}
            assert {metric: metrics[name][key][metric] for metric in expected} == pytest.approx(expected, rel=1e-4)
    assert metrics["result"]["seen"]["accuracy"] > 0.1


def test_rewards_use_initial_model_as_reference(config, tmp_path):
    pairs = [{"path": tiny.write_rows(tmp_path / "pairs.jsonl", tiny.make_shared_prefix_pairs())}]
    config |= {"rl": "dpo", "datasets": pairs, "val_set_size": 3, "learning_rate": 0.02}
    logged_metrics = reference.read_metrics(packtrain.train(config), "eval_loss")[-1]
    results = packtrain.evaluate(config, checkpoints=["result"], dataset_prepared_path=tmp_path / "empty")
    for key in ("loss", "rewards/margins"):
        assert results["result"]["validation"][key] == pytest.approx(logged_metrics[f"eval_{key}"], rel=1e-4)


def test_evaluate_rejects_validation_split_added_after_training(config):
    packtrain.train(config, max_steps=1)
    with pytest.raises(packtrain.UserError, match="may have trained on these examples"):
        packtrain.evaluate(config, val_set_size=3)


def test_training_logs_per_dataset_loss(config, eval_sets):
    config |= {"datasets": config.pop("test_datasets"), "batch_size": 17, "max_steps": 1}
    (line,) = reference.read_metrics(packtrain.train(config))
    for name, rows in eval_sets.items():
        assert line[f"loss/{name}"] == pytest.approx(
            reference.compute_mean_loss(reference.load_reference_model(config["base_model"]), rows).item()
        )


@pytest.mark.slow
def test_evaluate_command_prints_single_json_object(config, eval_sets, tmp_path):
    result = processes.run_packtrain("evaluate", processes.write_config(tmp_path / "config.yml", config), "-j")
    assert json.loads(result.stdout)["base"]["unseen"]["examples"] == 5


def test_recorded_initial_adapter_is_used_as_reference(config, tmp_path):
    config |= {"adapter": "lora", "lora_target_linear": True}
    first_adapter = str(packtrain.train(config, output_dir=tmp_path / "first"))
    other_adapter = str(packtrain.train(config, output_dir=tmp_path / "other", seed=1))
    pairs = [{"path": tiny.write_rows(tmp_path / "pairs.jsonl", tiny.make_shared_prefix_pairs())}]
    config |= {"rl": "dpo", "datasets": pairs, "val_set_size": 3, "learning_rate": 0.02}
    logged_metrics = reference.read_metrics(packtrain.train(config, lora_model_dir=first_adapter), "eval_loss")[-1]
    assert packtrain.evaluate(config)["result"]["validation"]["loss"] == pytest.approx(
        logged_metrics["eval_loss"], rel=1e-4
    )
    with pytest.raises(packtrain.UserError, match="started from other weights"):
        packtrain.evaluate(config, lora_model_dir=other_adapter)


@pytest.mark.parametrize("overrides_datasets", [False, True])
def test_training_rows_are_excluded_from_new_test_sets(config, tmp_path, overrides_datasets):
    trained_rows = tiny.make_shared_prefix_rows()[:3]
    new_rows = tiny.make_shared_prefix_rows(1)[:4]
    output_directory = packtrain.train(config, max_steps=1)
    training_datasets = config["datasets"]
    if overrides_datasets:
        config["datasets"] = [{"path": tiny.write_rows(tmp_path / "other.jsonl", tiny.make_shared_prefix_rows(2))}]
    test_datasets = [{"path": tiny.write_rows(tmp_path / "mixed.jsonl", trained_rows + new_rows)}]

    metrics = packtrain.evaluate(config, test_datasets=test_datasets)
    expected_loss = reference.compute_mean_loss(reference.load_reference_model(output_directory), new_rows).item()
    assert metrics["result"]["mixed"]["loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert metrics["base"]["mixed"]["examples"] == 4
    with pytest.raises(packtrain.UserError, match="trained on every prompt or text in rows"):
        packtrain.evaluate(config, test_datasets=training_datasets)

    tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_shared_prefix_rows(3))
    with pytest.raises(packtrain.UserError, match="training data is missing or changed"):
        packtrain.evaluate(config, test_datasets=test_datasets)
    metrics = packtrain.evaluate(
        config, checkpoints=["result"], test_datasets=test_datasets, dataset_exact_deduplication=False
    )
    assert metrics["result"]["mixed"]["examples"] == 7


def test_new_test_set_leaves_the_validation_split_unchanged(config, tmp_path):
    config |= {"val_set_size": 3, "max_steps": 1}
    expected_loss = reference.read_metrics(packtrain.train(config), "eval_loss")[-1]["eval_loss"]
    test_datasets = [
        {
            "path": tiny.write_rows(
                tmp_path / "mixed.jsonl", tiny.make_shared_prefix_rows() + tiny.make_shared_prefix_rows(1)
            )
        }
    ]
    metrics = packtrain.evaluate(config, checkpoints=["result"], test_datasets=test_datasets)["result"]
    assert metrics["validation"]["loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert metrics["mixed"]["examples"] == 12 + 3


@pytest.mark.parametrize("overrides", [{"chat_template": "phi"}, {"default_system_message": "Be brief."}])
def test_training_rows_are_detected_under_different_template(config, tmp_path, overrides):
    chats = [
        {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": "b"}]} for word in "abcd"
    ]
    config |= {"datasets": [{"path": tiny.write_rows(tmp_path / "chats.jsonl", chats[:3])}], "sequence_len": 128}
    config |= {"chat_template": "chatml", "max_steps": 1}
    packtrain.train(config)
    metrics = packtrain.evaluate(config, checkpoints=["result"], test_datasets=[chats], **overrides)
    assert metrics["result"]["test"]["examples"] == 1
