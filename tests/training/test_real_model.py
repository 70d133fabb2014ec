"""Fine-tunes SmolLM2-135M on public data."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import packtrain
from packtrain.data.export import iter_branch_rows
from tests import reference


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "qlora"])
def test_adapter_lowers_eval_loss_and_loads_in_peft(corpus, tmp_path, adapter):
    config = {
        "base_model": "HuggingFaceTB/SmolLM2-135M",
        "datasets": [{"path": str(corpus / "chat/fastchat_dummy_sharegpt.json"), "type": "chat_template"}],
        "chat_template": "chatml",
        "dataset_prepared_path": str(tmp_path / "cache"),
        "output_dir": str(tmp_path / "out"),
        "adapter": adapter,
        "lora_target_linear": True,
        "lora_dropout": 0.05,
        "sample_packing": True,
        "sequence_len": 384,
        "val_set_size": 6,
        "max_steps": 5,
        "learning_rate": 2e-3,
        "bf16": False,
    }
    output_directory = packtrain.train(config)
    initial_loss, final_loss = (line["eval_loss"] for line in reference.read_metrics(output_directory, "eval_loss"))
    assert final_loss < 0.85 * initial_loss
    assert reference.read_run_record(output_directory)["fast_paths"]["shared_prefixes"]["used"]

    model = AutoPeftModelForCausalLM.from_pretrained(output_directory, dtype=torch.float32)
    with torch.no_grad():
        reference_loss = reference.compute_mean_loss(
            model, list(iter_branch_rows(packtrain.preprocess(config).evals["validation"]))
        ).item()
    # The reference loads a QLoRA adapter on unquantized weights, so its tolerance is larger.
    assert reference_loss == pytest.approx(final_loss, rel=1e-4 if adapter == "lora" else 0.15)
