"""Tests which parameters are trained: adapter variants, new tokens and partially frozen models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, BitsAndBytesConfig, GenerationConfig

import packtrain
from packtrain.model.call_state import get_call_state
from packtrain.model.packed.sequence_hooks import SequenceLengthHooks
from tests import families, reference, tiny
from tests.parity import ROWS, assert_matches_reference

LORA = {"adapter": "lora", "lora_target_linear": True}


@pytest.fixture
def config(config):
    return config | {"batch_size": 12, "num_epochs": 2}


def assert_resume_is_bit_exact(config, tmp_path):
    """Assert that resuming from checkpoint-1 reproduces the finished run in `output_dir` bit for bit."""
    resumed_directory = packtrain.train(
        config, output_dir=tmp_path / "again", resume_from_checkpoint=tmp_path / "out/checkpoint-1"
    )
    reference.assert_identical_weights(config["output_dir"], resumed_directory)


@pytest.mark.parametrize(
    ("family", "overrides", "is_fused"),
    [
        ("Llama", {"peft_use_rslora": True}, True),
        ("Llama", {"peft_use_dora": True}, False),
        ("Llama", {"lora_modules_to_save": ["embed_tokens", "lm_head", "norm"]}, True),
        ("Gemma 3", {"lora_modules_to_save": ["lm_head"]}, True),
        ("Qwen3-MoE", {"lora_target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, True),
        ("Mixtral", {}, True),
        ("GPT-2", {}, False),
    ],
    ids=str,
)
def test_lora_variant_matches_peft(config, tmp_path, family, overrides, is_fused):
    config |= LORA | overrides | {"base_model": families.make_family_model(tmp_path / "base", family)}
    fast_paths = assert_matches_reference(config, [ROWS] * 2)
    assert fast_paths >= {"shared_prefixes", "chunked_head"}
    assert ("fused_lora" in fast_paths) == is_fused
    assert_resume_is_bit_exact(config, tmp_path)


def test_lora_target_linear_extends_target_pattern(config):
    output_directory = packtrain.train(
        config | LORA, lora_target_modules=r".*\.0\.self_attn\.q_proj|lm_head", max_steps=1
    )
    adapted_modules = {
        name.split(".lora_A")[0] for name in reference.load_saved_weights(output_directory) if ".lora_A" in name
    }
    modules = reference.load_reference_model(config["base_model"]).named_modules(prefix="base_model.model")
    assert adapted_modules == {name for name, module in modules if isinstance(module, torch.nn.Linear)}


@pytest.mark.parametrize("family", ["Qwen3-Next", "Mamba"])
def test_lora_targets_all_linear_layers_of_hybrid_model(config, tmp_path, family):
    config |= LORA | {"base_model": families.make_family_model(tmp_path / "base", family)}
    assert_matches_reference(config, [ROWS] * 2)
    assert not [name for name in reference.load_saved_weights(config["output_dir"]) if ".experts." in name]


def test_resize_preserves_incorrectly_tied_lm_head(config, tmp_path):
    base_directory = Path(tiny.make_model(tmp_path / "base", vocab_size=len(tiny.make_tokenizer())))
    (base_directory / "config.json").write_text(
        json.dumps(json.loads((base_directory / "config.json").read_text()) | {"tie_word_embeddings": True})
    )
    tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    config |= {"base_model": base_directory, "tokens": ["<new>"], "learning_rate": 0}
    with pytest.raises(packtrain.UserError, match="would overwrite the head"):
        packtrain.train(config | LORA)
    assert torch.equal(
        reference.load_reference_model(packtrain.train(config)).lm_head.weight[:-1],
        reference.load_saved_weights(base_directory)["lm_head.weight"],
    )


def test_continued_adapter_requires_same_added_tokens(config, tmp_path):
    first_result = packtrain.train(config | LORA, tokens=["<a>", "<b>"], output_dir=tmp_path / "first")
    config |= {"adapter": "lora", "lora_model_dir": first_result}
    for tokens in ([], ["<b>", "<a>"]):
        with pytest.raises(packtrain.UserError, match="other added tokens"):
            packtrain.train(config, tokens=tokens)
    assert (
        "<b>" in AutoTokenizer.from_pretrained(packtrain.train(config, tokenizer_config=first_result)).get_added_vocab()
    )


def test_patterns_accept_multimodal_checkpoint_names(config, tmp_path):
    config["base_model"] = families.make_family_model(tmp_path / "base", "Qwen3.5, multimodal")
    packtrain.train(config, unfrozen_parameters=["^model.language_model.*"], output_dir=tmp_path / "full")
    output_directory = packtrain.train(
        config, adapter="lora", lora_target_modules=r"model\.language_model\.layers\.1\.mlp\.up_proj"
    )
    assert len(reference.load_saved_weights(output_directory)) == 2


def test_tied_lm_head_stays_tied_after_merge(config, tmp_path):
    base_directory = tiny.make_model(tmp_path / "tied", tie_word_embeddings=True)
    model = reference.load_reference_model(
        base_directory, packtrain.train(config | LORA, base_model=base_directory, lora_modules_to_save=["lm_head"])
    )
    before = reference.compute_mean_loss(model.eval(), ROWS)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = reference.load_reference_model(tmp_path / "merged")
    assert reference.compute_mean_loss(merged, ROWS).item() == pytest.approx(before.item(), rel=1e-5)
    assert torch.equal(merged.lm_head.weight, merged.model.embed_tokens.weight)
    assert not torch.equal(merged.lm_head.weight, reference.load_reference_model(base_directory).lm_head.weight)


def test_modules_to_save_train_in_fp32_under_bf16(config):
    output_directory = packtrain.train(config | LORA, bf16=True, lora_modules_to_save=["embed_tokens", "lm_head"])
    assert {weight.dtype for weight in reference.load_saved_weights(output_directory).values()} == {torch.float32}
    assert reference.read_run_record(output_directory)["fast_paths"]["shared_prefixes"]["used"]


def test_dora_with_bnb_config_kwargs_matches_reference(config):
    settings = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}
    quantization_config = BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=["up_proj", "lm_head"], **settings
    )
    config |= LORA | {"adapter": "qlora", "peft_use_dora": True}
    config["bnb_config_kwargs"] = settings | {"llm_int8_skip_modules": ["up_proj"], "bnb_4bit_quant_storage": "uint8"}
    assert_matches_reference(config, [ROWS] * 2, quantization_config=quantization_config, device_map="cpu")


def test_lora_plus_scales_lora_b_learning_rate(config, tmp_path):
    """B starts at zero, so after one step of SGD it is its learning rate times its gradient."""
    baseline_weights = reference.load_saved_weights(
        packtrain.train(config | LORA, max_steps=1, output_dir=tmp_path / "plain")
    )
    config |= LORA | {"loraplus_lr_ratio": 4}
    lora_plus_weights = reference.load_saved_weights(packtrain.train(config) / "checkpoint-1")
    for name, weight in baseline_weights.items():
        torch.testing.assert_close(lora_plus_weights[name], weight * (4 if "lora_B" in name else 1))
    assert_resume_is_bit_exact(config, tmp_path)


def test_resume_loads_adapter_on_cpu(config, tmp_path, monkeypatch):
    """peft's default device is `cuda`, which is GPU 0 on every rank. Here the default is a device that cannot load."""
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "meta")
    packtrain.train(config | LORA)
    assert_resume_is_bit_exact(config | LORA, tmp_path)


def test_lora_model_dir_continues_adapter_training(config, tmp_path):
    full_run_directory = packtrain.train(config | LORA, lora_r=3, output_dir=tmp_path / "whole")
    partial_run_directory = shutil.copytree(full_run_directory / "checkpoint-1", tmp_path / "half")
    config |= {"adapter": "lora", "lora_model_dir": partial_run_directory, "num_epochs": 1}
    weights = [
        reference.load_saved_weights(directory)
        for directory in (partial_run_directory, full_run_directory, packtrain.train(config))
    ]
    reference.assert_same_updates(*weights)
    with pytest.raises(packtrain.UserError, match="What differs: the base model"):
        packtrain.train(config, lora_model_dir=full_run_directory)
    with pytest.raises(packtrain.UserError, match="starting adapter is here"):
        packtrain.train(config, lora_model_dir=full_run_directory, output_dir=full_run_directory, overwrite=True)
    deeper_model_directory = tiny.make_model(tmp_path / "deeper", num_hidden_layers=3)
    with pytest.raises(packtrain.UserError, match=r"lora_model_dir: .*missing adapter keys"):
        packtrain.train(config, base_model=deeper_model_directory, output_dir=tmp_path / "other")


def test_only_unfrozen_parameters_are_updated(config, tiny_llama):
    patterns = ["^lm_head.weight$", "model.layers.1.mlp.[a-z]+_proj"]
    before, after = map(
        reference.load_saved_weights, (tiny_llama, packtrain.train(config, unfrozen_parameters=patterns))
    )
    updated_names = {name for name in before if not torch.equal(before[name], after[name])}
    assert updated_names == {
        "lm_head.weight",
        *(f"model.layers.1.mlp.{projection}_proj.weight" for projection in ("gate", "up", "down")),
    }
    with pytest.raises(packtrain.UserError, match='starts with "layers"'):
        packtrain.train(config, unfrozen_parameters=["layers"], overwrite=True)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("unused_row_count", [0, 20])
@pytest.mark.parametrize("adapter", [None, "lora"])
def test_new_tokens_are_trained_saved_and_reloaded(config, tmp_path, adapter, unused_row_count, is_tied):
    vocab_size = len(tiny.make_tokenizer())
    base_directory = tiny.make_model(
        tmp_path / "base", vocab_size=vocab_size + unused_row_count, tie_word_embeddings=is_tied
    )
    texts = tiny.write_rows(
        tmp_path / "texts.jsonl", [{"text": "the <tool>user asks<x> the"}, {"text": "<x>answers<tool>"}]
    )
    config |= {
        "base_model": base_directory,
        "datasets": [{"path": texts}],
        "test_datasets": [{"path": texts, "split": "train"}],
    }
    config |= {"tokens": ["<tool>"], "special_tokens": {"eos_token": "<stop>", "additional_special_tokens": ["<x>"]}}
    config |= {"adapter": adapter, "dataset_exact_deduplication": False}
    output_directory = packtrain.train(config)

    tokenizer = AutoTokenizer.from_pretrained(output_directory)
    rows = list(packtrain.preprocess(config).to_dataset())
    stop_id, tool_id, extra_id = new_ids = tokenizer.convert_tokens_to_ids(["<stop>", "<tool>", "<x>"])
    assert (sorted(new_ids), tokenizer.eos_token_id) == ([vocab_size, vocab_size + 1, vocab_size + 2], stop_id)
    assert rows[1]["input_ids"] == [extra_id, *tokenizer.encode("answers"), tool_id, stop_id]
    assert stop_id in GenerationConfig.from_pretrained(output_directory).eos_token_id

    def load_model(directory):
        return (
            AutoPeftModelForCausalLM.from_pretrained(directory)
            if adapter
            else reference.load_reference_model(directory)
        )

    first_result = load_model(output_directory / "checkpoint-1").eval()
    final_model = load_model(output_directory).eval()
    assert reference.compute_mean_loss(final_model, rows).item() == pytest.approx(
        reference.read_metrics(output_directory, "eval_loss")[-1]["eval_loss"], rel=1e-5
    )
    hidden = torch.randn(32)
    inputs = torch.tensor([5, tool_id])
    for embed in (
        lambda model: model.get_input_embeddings()(inputs),
        lambda model: model.get_output_embeddings()(hidden)[inputs],
    ):
        (old_before, new_before), (old_after, new_after) = embed(first_result), embed(final_model)
        assert not torch.equal(new_before, new_after)
        assert not adapter or torch.equal(old_before, old_after)
    assert reference.read_run_record(output_directory)["fast_paths"]["chunked_head"]["used"]
    assert_resume_is_bit_exact(config, tmp_path)


def test_new_embedding_row_gradients_match_peft(config, tmp_path):
    assert_matches_reference(config | LORA | {"tokens": [f"<{index}>" for index in range(15)]}, [ROWS] * 2)


@pytest.mark.parametrize("family", ["Llama", "Falcon"])
def test_neftune_scales_by_sequence_length(config, tmp_path, monkeypatch, family):
    rows = [{"input_ids": [7] * 40, "labels": [7] * 20 + [-100] * 20}, {"input_ids": [7] * 10}]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    add_noise = SequenceLengthHooks._add_noise
    bounds = []

    def record_noise(self, module, args, embedded):
        noisy_embeddings = add_noise(self, module, args, embedded)
        if (segment_lengths := get_call_state().segment_lengths) and (args[0] == 7).all():
            parts = (noisy_embeddings - embedded)[0].split(segment_lengths)
            bounds.extend(tensor.abs().max().item() for tensor in parts)
        return noisy_embeddings

    monkeypatch.setattr(SequenceLengthHooks, "_add_noise", record_noise)
    config |= {
        "base_model": families.make_family_model(tmp_path / "base", family),
        "num_epochs": 1,
        "neftune_noise_alpha": 5,
    }
    packtrain.train(
        config, test_datasets=[config["datasets"][0] | {"split": "train"}], dataset_exact_deduplication=False
    )
    # Evaluation has no noise.
    assert sorted(bounds) == pytest.approx([0] * 4 + [5 / (length * 32) ** 0.5 for length in (40, 10)], rel=0.03)


def test_untrained_template_token_is_trained(config, tmp_path):
    model = reference.load_reference_model(config["base_model"])
    end_id = tiny.make_tokenizer().convert_tokens_to_ids("<|im_end|>")
    model.get_input_embeddings().weight.data[end_id] = 1e-21
    model.save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    config |= {"datasets": [{"path": tiny.write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])}]}
    output_directory = packtrain.train(config, base_model=tmp_path / "base", adapter="lora", chat_template="chatml")
    trained_model = reference.load_reference_model(tmp_path / "base", output_directory).merge_and_unload()
    changed_rows = (trained_model.lm_head.weight != model.lm_head.weight).any(1).nonzero()
    assert changed_rows.tolist() == [[end_id]]
