"""Tests that runs and data caches from earlier commits still load. tests/fixtures/write_fixtures.py wrote them."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import packtrain
from tests import reference

FIXTURE_DIRECTORIES = sorted((Path(__file__).parents[1] / "fixtures").glob("commit_*"))
INTERRUPTED_STEP, FINAL_STEP = 3, 8
parametrize_run_name = pytest.mark.parametrize("run_name", ["full", "lora", "dpo"])


@pytest.fixture(autouse=True, params=FIXTURE_DIRECTORIES, ids=lambda directory: directory.name)
def _enter_fixture_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "fixture"))


def snapshot_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def load_reference_result(run_name):
    directory = f"finished/{run_name}"
    return (
        reference.load_reference_model(directory)
        if run_name == "full"
        else reference.load_reference_model("base_model", directory)
    )


@parametrize_run_name
def test_finished_run_is_not_trained_again(run_name, capsys):
    expected = snapshot_files(f"finished/{run_name}")
    packtrain.train(f"{run_name}.yml")
    assert "is finished" in capsys.readouterr().err
    assert snapshot_files(f"finished/{run_name}") == expected


@parametrize_run_name
def test_evaluate_reproduces_the_stored_eval_losses(run_name):
    first, *_, last = reference.read_metrics(f"finished/{run_name}", "eval_loss")
    metrics = packtrain.evaluate(f"{run_name}.yml")
    assert metrics["base"]["validation"]["loss"] == pytest.approx(first["eval_loss"], rel=1e-4)
    assert metrics["result"]["validation"]["loss"] == pytest.approx(last["eval_loss"], rel=1e-4)


@parametrize_run_name
def test_inference_equals_stock_generation(run_name):
    question = "Why?"
    tokenizer = AutoTokenizer.from_pretrained(f"finished/{run_name}")
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def generate_text(model):
        output_ids = model.generate(**inputs, max_new_tokens=4, do_sample=False)
        return tokenizer.decode(output_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    expected = generate_text(load_reference_result(run_name))
    assert expected != generate_text(reference.load_reference_model("base_model"))
    assert packtrain.inference(f"{run_name}.yml", max_new_tokens=4).ask(question).text == expected


@parametrize_run_name
def test_report_shows_the_stored_eval_loss(run_name):
    eval_loss = reference.read_metrics(f"finished/{run_name}", "eval_loss")[-1]["eval_loss"]
    assert f"{eval_loss:.4f}" in packtrain.report(f"finished/{run_name}", output="new.html").read_text()


@pytest.mark.parametrize("run_name", ["lora", "dpo"])
def test_merged_model_equals_stock_peft(run_name):
    packtrain.merge_lora(f"{run_name}.yml", dtype="fp32")
    input_ids = torch.arange(3, 40)[None]
    actual = reference.load_reference_model(f"finished/{run_name}/merged")(input_ids).logits
    torch.testing.assert_close(actual, load_reference_result(run_name)(input_ids).logits, rtol=1e-4, atol=1e-4)


@parametrize_run_name
def test_interrupted_run_resumes_to_the_finished_weights(run_name, capsys):
    output_directory = f"interrupted/{run_name}"
    checkpoint_directory = f"{output_directory}/checkpoint-{INTERRUPTED_STEP}"
    checkpoint_weights = reference.load_saved_weights(checkpoint_directory)
    stored_metrics = reference.read_metrics(output_directory)
    # DPO's reference log-probabilities must come from the checkpoint.
    shutil.rmtree("cache")

    packtrain.train(f"{run_name}.yml", output_dir=output_directory)

    assert f"Resuming from {checkpoint_directory}" in capsys.readouterr().err
    metrics = reference.read_metrics(output_directory)
    # Each line has its step's duration, so a repeated step would change it.
    assert metrics[:INTERRUPTED_STEP] == stored_metrics
    assert [line["step"] for line in metrics] == list(range(1, FINAL_STEP + 1))
    expected, actual = map(reference.load_saved_weights, (f"finished/{run_name}", output_directory))
    reference.assert_same_updates(checkpoint_weights, expected, actual)


@parametrize_run_name
def test_data_cache_is_reused(run_name):
    expected = snapshot_files("cache")
    assert len(packtrain.preprocess(f"{run_name}.yml").train) == 8
    assert snapshot_files("cache") == expected
