"""Compares every model family with stock transformers, run on one example at a time."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import BitsAndBytesConfig

import packtrain
from tests import families, reference, tiny
from tests.parity import ROWS, assert_matches_reference

LORA = {"adapter": "lora", "lora_target_linear": True}
EXPECTED_FAST_PATHS = {
    "shared": {"chunked_head", "segment_attention", "lean_last_layer", "shared_prefixes"},
    "packed": {"chunked_head", "segment_attention", "lean_last_layer"},
    "stock": {"chunked_head"},
}


@pytest.fixture
def config(config):
    return config | {"batch_size": 12, "learning_rate": 0.5}


@pytest.mark.parametrize("name", families.FAMILIES)
def test_family_matches_reference_with_expected_fast_paths(config, tmp_path, name):
    fast_paths = assert_matches_reference(
        config | {"base_model": families.make_family_model(tmp_path / "base", name)}, [ROWS]
    )
    assert fast_paths == EXPECTED_FAST_PATHS[families.FAMILIES[name][0]] | {"cpu_kernels"}


def test_support_table_is_up_to_date():
    assert families.format_support_table() in (Path(__file__).parents[2] / "docs/models.md").read_text()


@pytest.mark.parametrize("name", [name for name in families.FAMILIES if "multimodal" in name])
def test_adapter_skips_vision_encoder(config, tmp_path, name):
    base_directory = families.make_family_model(tmp_path / "base", name)
    (tmp_path / "base/preprocessor_config.json").write_text("{}")
    assert_matches_reference(config | LORA | {"base_model": base_directory, "num_epochs": 2}, [ROWS] * 2)
    names = list(reference.load_saved_weights(config["output_dir"]))
    assert names
    assert not [weight_name for weight_name in names if "vis" in weight_name or "projector" in weight_name]
    assert (tmp_path / "out/preprocessor_config.json").exists()


@pytest.mark.parametrize("name", ["Mixtral", "Qwen3-MoE", "gpt-oss"])
@pytest.mark.parametrize("recompute", [False, "full"])
def test_router_aux_loss_counts_shared_tokens_once(config, tmp_path, name, recompute):
    """Two examples share a prefix, and the reference's mask excludes the second example's copy of it."""
    base_directory = families.make_family_model(tmp_path / "base", name, router_aux_loss_coef=0.5)
    first_ids = list(range(3, 20))
    second_ids = [*range(3, 9), *range(50, 61)]
    rows = [{"input_ids": ids, "labels": ids} for ids in (first_ids, second_ids)]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    output_directory = packtrain.train(
        config, base_model=base_directory, model_config={"output_router_logits": True}, gradient_checkpointing=recompute
    )

    reference_model = reference.load_reference_model(base_directory)
    initial_weights = reference.copy_trainable_weights(reference_model)
    loss = reference.compute_mean_loss(reference_model, rows)
    router_logits = reference_model(
        input_ids=torch.tensor([first_ids[:-1], second_ids[:-1]]), output_router_logits=True
    ).router_logits
    token_mask = torch.tensor([[1] * 16, [0] * 6 + [1] * 10])
    aux_loss_function = sys.modules[reference_model.__module__].load_balancing_loss_func
    (loss + 0.5 * aux_loss_function(router_logits, 4, 2, token_mask)).backward()
    torch.optim.SGD(reference_model.parameters(), lr=0.5).step()
    reference.assert_same_updates(
        initial_weights,
        reference.copy_trainable_weights(reference_model),
        reference.copy_trainable_weights(reference.load_reference_model(output_directory)),
    )
    assert reference.read_metrics(output_directory)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_prequantized_4bit_checkpoint_requires_adapter(config, tmp_path, tiny_llama):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base_directory = tmp_path / "quantized"
    reference.load_reference_model(tiny_llama, quantization_config=nf4, device_map="cpu").save_pretrained(
        base_directory
    )
    tiny.make_tokenizer().save_pretrained(base_directory)
    config |= {"base_model": str(base_directory), "num_epochs": 2}
    with pytest.raises(packtrain.UserError, match="quantized with bitsandbytes"):
        packtrain.train(config)
    assert "fused_lora" in assert_matches_reference(config | LORA | {"adapter": "qlora"}, [ROWS] * 2, device_map="cpu")


def test_mxfp4_experts_are_dequantized(config, tmp_path):
    """Every code is 2, which encodes 1.0, and every scale is 2^-5."""
    base_directory = Path(families.make_family_model(tmp_path / "base", "gpt-oss"))
    weights = reference.load_saved_weights(base_directory)
    packed = {}
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        packed[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        packed[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights | packed, base_directory / "model.safetensors", {"format": "pt"})
    settings = json.loads((base_directory / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4"}
    }
    (base_directory / "config.json").write_text(json.dumps(settings))
    output_directory = packtrain.train(config, base_model=base_directory, bf16=True, learning_rate=0)
    assert reference.load_reference_model(output_directory).model.layers[0].mlp.experts.down_proj.unique().tolist() == [
        2**-5
    ]


REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({mark!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_requires_trust_remote_code(config, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base_directory = Path(tiny.make_model(tmp_path / "base"))
    marker_path = tmp_path / "ran"
    (base_directory / "own.py").write_text(REMOTE_CODE.format(mark=str(marker_path)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    settings = json.loads((base_directory / "config.json").read_text()) | {"auto_map": classes}
    (base_directory / "config.json").write_text(json.dumps(settings))
    # transformers has a built-in Llama implementation.
    packtrain.train(config, base_model=base_directory, trust_remote_code=True, output_dir=tmp_path / "built-in")
    (base_directory / "config.json").write_text(json.dumps(settings | {"model_type": "own"}))
    with pytest.raises(packtrain.UserError, match="trust_remote_code: true"):
        packtrain.train(config, base_model=base_directory)
    assert not marker_path.exists()
    assert_matches_reference(
        config | {"base_model": str(base_directory), "trust_remote_code": True}, [ROWS], trust_remote_code=True
    )
    assert (tmp_path / "out/own.py").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"hiden_size": 3}, 'no "hiden_size"'), ({"intermediate_size": 8}, "does not match the model config")],
)
def test_invalid_model_config_overrides_are_rejected(config, overrides, message):
    with pytest.raises(packtrain.UserError, match=message):
        packtrain.train(config, model_config=overrides)


def test_rope_override_requires_layer_type_for_mixed_attention(config, tmp_path):
    config["base_model"], rope = (
        families.make_family_model(tmp_path / "base", "Gemma 3"),
        {"type": "linear", "factor": 4.0},
    )
    with pytest.raises(packtrain.UserError, match=r"under .*full_attention"):
        packtrain.train(config, rope_scaling=rope)
    saved_config = json.loads(
        (packtrain.train(config, rope_scaling={"full_attention": rope}) / "config.json").read_text()
    )
    assert saved_config["rope_parameters"]["full_attention"]["rope_type"] == "linear"


def test_invalid_generation_config_is_preserved(config, tmp_path):
    base_directory = Path(tiny.make_model(tmp_path / "base"))
    (base_directory / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 0}')
    output_directory = packtrain.train(config, base_model=base_directory, special_tokens={"eos_token": "<|im_end|>"})
    assert json.loads((output_directory / "generation_config.json").read_text())["temperature"] == 0.6


def test_overrides_apply_to_model_and_saved_config(config):
    rope = {"rope_type": "linear", "factor": 4.0}
    config |= {"model_config": {"rope_scaling": {"type": "linear", "factor": 4.0}}}
    assert_matches_reference(config, [ROWS], rope_parameters=rope | {"rope_theta": 10000.0})
    assert json.loads(Path(config["output_dir"], "config.json").read_text())["rope_parameters"].items() >= rope.items()


def test_revision_selects_weights_and_tokenizer(config, tmp_path, monkeypatch):
    """The Hub is offline, and its local cache contains two revisions."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--acme--tiny"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, layer_count in (("main", "a" * 40, 2), ("old", "b" * 40, 1)):
        (repository / "refs" / revision).write_text(commit)
        tiny.make_model(repository / "snapshots" / commit, num_hidden_layers=layer_count)
        tiny.make_tokenizer([f"<{revision}>"]).save_pretrained(repository / "snapshots" / commit)
    output_directory = packtrain.train(config, base_model="acme/tiny", revision_of_model="old")
    assert len(reference.load_reference_model(output_directory).model.layers) == 1
    assert "<old>" in (output_directory / "tokenizer.json").read_text()
