"""Compares merged models, loaded with unmodified transformers, to their adapters in unmodified peft."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import packtrain
from packtrain.exporters import safetensors
from tests import families, processes, reference, tiny

LORA = {"adapter": "lora", "lora_target_linear": True, "max_steps": 3, "learning_rate": 0.5}
NEW_TOKENS = {"tokens": [f"<{number}>" for number in range(60)]}
TIED = {"tie_word_embeddings": True}
INPUT_IDS = torch.tensor([[*tiny.make_shared_prefix_rows()[1]["input_ids"], 319]])
CASES = {
    "LoRA": ({}, {}),
    "DoRA and rsLoRA": ({}, {"peft_use_dora": True, "peft_use_rslora": True}),
    "added tokens": ({}, NEW_TOKENS),
    "added tokens, tied": (TIED, NEW_TOKENS),
    "a tied head trained whole": (TIED, {"lora_modules_to_save": ["lm_head", "norm"]}),
    "a LoRA on a tied head": (TIED, {"lora_target_modules": ["lm_head", "embed_tokens"]}),
    "GPT-2": ("GPT-2", {}),
    "experts": ("Qwen3-MoE", {"lora_target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}),
    "a vision tower": ("Gemma 3, multimodal", {}),
}


@pytest.mark.parametrize("name", CASES)
def test_merged_logits_match_peft(config, tmp_path, monkeypatch, name):
    shape, overrides = CASES[name]
    base_directory = (
        families.make_family_model(tmp_path / "base", shape)
        if isinstance(shape, str)
        else tiny.make_model(tmp_path / "base", **shape)
    )
    if "tokens" in overrides:
        rows = [{"text": f"the <{number}> user <59> asks"} for number in range(60)]
        overrides = overrides | {
            "datasets": [{"path": tiny.write_rows(tmp_path / "new.jsonl", rows)}],
            "learning_rate": 0.03,
        }
    config |= LORA | overrides | {"base_model": base_directory}
    output_directory = packtrain.train(config)
    monkeypatch.setattr(safetensors, "MAX_SHARD_BYTES", 50_000)
    merged = packtrain.merge_lora(config)

    ids = torch.cat([INPUT_IDS, torch.tensor([[305, 329]])], 1) if "tokens" in overrides else INPUT_IDS
    expected = AutoPeftModelForCausalLM.from_pretrained(output_directory).eval()(ids).logits
    model, report = AutoModelForCausalLM.from_pretrained(output_directory / "merged", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert (
        reference.load_reference_model(base_directory)(INPUT_IDS).logits[..., :300]
        - expected[:, : INPUT_IDS.shape[1], :300]
    ).abs().max() > 0.05
    assert merged.largest_difference < 1e-4
    assert len(list(merged.folder.glob("model-*.safetensors"))) > 1
    if shape == TIED:
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == ("lora_target_modules" not in overrides)


@pytest.mark.parametrize("family", ["Llama", "GPT-2"])
def test_qlora_merges_into_dequantized_weights(config, tmp_path, family):
    config |= LORA | {"adapter": "qlora", "base_model": families.make_family_model(tmp_path / "base", family)}
    output_directory = packtrain.train(config)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    trained = reference.load_reference_model(
        config["base_model"], output_directory, quantization_config=nf4, device_map="cpu"
    )
    # In training mode bitsandbytes does not repack the weights for its 16-bit CPU kernel.
    for module in trained.modules():
        module.training = "4bit" in type(module).__name__
    merged = reference.load_reference_model(packtrain.merge_lora(config).folder)
    torch.testing.assert_close(merged(INPUT_IDS).logits, trained(INPUT_IDS).logits, atol=1e-3, rtol=1e-3)


def test_merge_into_bf16_base_keeps_fp32_precision_and_reports_rounding(config, tmp_path):
    reference.load_reference_model(config["base_model"]).bfloat16().save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    config |= LORA | {"base_model": str(tmp_path / "base"), "lora_modules_to_save": ["norm"]}
    trained = reference.load_reference_model(config["base_model"], packtrain.train(config))
    fp32_model = reference.load_reference_model(packtrain.merge_lora(config).folder)
    torch.testing.assert_close(fp32_model(INPUT_IDS).logits, trained(INPUT_IDS).logits, atol=1e-4, rtol=1e-4)

    merged = packtrain.merge_lora(config, dtype="bf16")
    assert {weight.dtype for weight in reference.load_saved_weights(merged.folder).values()} == {torch.bfloat16}
    measured = (
        (reference.load_reference_model(merged.folder)(INPUT_IDS).logits - trained(INPUT_IDS).logits)
        .abs()
        .mean()
        .item()
    )
    assert 1e-4 < merged.mean_difference == pytest.approx(measured, rel=0.5)


@pytest.mark.parametrize("kind", ["chat", "alpaca", "mapping", "mapped chat"])
def test_merge_preserves_chat_template_and_stop_token(chats, tmp_path, kind):
    rows = [{"instruction": "1?", "output": "one"}]
    types = {"alpaca": "alpaca", "mapping": {"format": "{{{{ 7*7 }}}} '\"{instruction}\n"}}
    types["mapped chat"] = {"as_chat": True}
    if kind != "chat":
        chats["datasets"] = [{"path": tiny.write_rows(tmp_path / "a.jsonl", rows), "type": types[kind]}]
    (branch,), question = packtrain.preprocess(chats).train[0], [{"role": "user", "content": "1?"}]
    prompt = branch.ids[: branch.loss_mask.argmax()].tolist()
    for directory in (packtrain.train(chats | LORA, num_epochs=1), packtrain.merge_lora(chats | LORA).folder):
        tokenizer = AutoTokenizer.from_pretrained(directory)
        assert tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"] == prompt
        stop_token_ids = json.loads((directory / "generation_config.json").read_text())["eos_token_id"]
        assert branch.ids[branch.loss_mask][-1] in (
            stop_token_ids if isinstance(stop_token_ids, list) else [stop_token_ids]
        )
    assert (
        packtrain.inference(chats | LORA).prompt_builder.encode_prompt(question if kind == "chat" else rows[0])
        == prompt
    )


def test_merge_uses_recorded_config(chats):
    packtrain.train(chats | LORA, load_in_4bit=True, chat_template="llama3")
    expected_weights = reference.load_saved_weights(packtrain.merge_lora(chats | LORA, load_in_4bit=True).folder)
    (directory := packtrain.merge_lora(chats).folder).joinpath("notes.txt").write_text("mine")
    assert all(
        torch.equal(weight, expected_weights[name]) for name, weight in reference.load_saved_weights(directory).items()
    )
    assert "start_header_id" in (directory / "chat_template.jinja").read_text()
    packtrain.merge_lora(chats)
    assert directory.with_name("merged.kept1").joinpath("notes.txt").exists()


def test_merge_preserves_user_files_and_rejects_invalid_inputs(config, tmp_path):
    config |= LORA | {"save_steps": 1}
    with pytest.raises(packtrain.UserError, match="no finished model here"):
        packtrain.merge_lora(config)
    output_directory = packtrain.train(config)
    (output_directory / "merged").mkdir()
    (output_directory / "merged/mine.txt").write_text("mine")
    first = reference.load_saved_weights(packtrain.merge_lora(config, checkpoint=1).folder)
    last = reference.load_saved_weights(packtrain.merge_lora(config, lora_model_dir=output_directory).folder)
    assert not all(torch.equal(first[name], last[name]) for name in first)
    assert [path.name for path in output_directory.glob("merged.*")] == ["merged.kept1"]
    with pytest.raises(packtrain.UserError, match="trained on other weights"):
        packtrain.merge_lora(config, base_model=tiny.make_model(tmp_path / "other", initializer_range=0.1))
    with pytest.raises(packtrain.UserError, match="can be one of 3, 2, 1"):
        packtrain.merge_lora(config, checkpoint=7)


@pytest.mark.slow
def test_disk_full_preserves_previous_merge(config, tmp_path):
    config_path = processes.write_config(tmp_path / "config.yml", config | LORA)
    packtrain.train(config_path)
    before = reference.load_saved_weights(packtrain.merge_lora(config_path).folder)
    result = processes.run_packtrain(
        "merge-lora", config_path, expected_status=1, preexec_fn=processes.make_file_size_limiter(20_000)
    )
    assert "error: cannot write" in result.stderr and "Traceback" not in result.stderr
    assert reference.load_saved_weights(Path(config["output_dir"], "merged")).keys() == before.keys()


@pytest.mark.parametrize(("initializer_range", "dtype"), [(0.02, "bf16"), (1.0, "fp32")])
def test_default_merge_dtype_depends_on_rounding_error(config, tmp_path, initializer_range, dtype):
    """Large weights make the model sensitive to rounding."""
    config |= LORA | {
        "base_model": tiny.make_model(tmp_path / "base", initializer_range=initializer_range),
        "bf16": True,
    }
    trained = reference.load_reference_model(config["base_model"], packtrain.train(config, max_steps=2))(
        INPUT_IDS
    ).logits
    merged = packtrain.merge_lora(config)
    assert merged.dtype == dtype
    assert (
        reference.load_reference_model(merged.folder)(INPUT_IDS).logits - trained
    ).abs().mean() < trained.std() / 100
