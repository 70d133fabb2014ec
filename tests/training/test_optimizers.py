"""Compares Muon and `optim_args` with torch's optimizers on the stock model."""

from pathlib import Path

import pytest
import torch

import packtrain
from packtrain.training.optimizers.muon import MuonWithAdamW, find_hidden_matrices
from packtrain.training.optimizers.stochastic_rounding import add_stochastic_rounding
from tests import families, reference
from tests.parity import ROWS


@pytest.fixture
def config(config):
    return config | {"batch_size": 12, "num_epochs": 3, "learning_rate": 0.01}


def assert_same_training(config, create_optimizers, tolerance):
    reference_model = reference.load_reference_model(config["base_model"])
    initial_weights = reference.copy_trainable_weights(reference_model)
    optimizers = create_optimizers(dict(reference_model.named_parameters()))
    for _ in range(config["num_epochs"]):
        reference.compute_mean_loss(reference_model, ROWS).backward()
        for optimizer in optimizers:
            optimizer.step()
        reference_model.zero_grad()
    trained_model = reference.load_reference_model(packtrain.train(config))
    reference.assert_same_updates(
        initial_weights,
        reference.copy_trainable_weights(reference_model),
        reference.copy_trainable_weights(trained_model),
        tolerance,
    )


@pytest.mark.parametrize(
    ("name", "optimizer_class", "arguments"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ("rmsprop", torch.optim.RMSprop, {"alpha": 0.5, "eps": 0.1}),
        ("adamw_torch", torch.optim.AdamW, {"betas": [0.5, 0.6], "eps": 0.1, "weight_decay": 0}),
    ],
)
def test_optim_args_are_passed_to_optimizer(config, name, optimizer_class, arguments):
    config |= {"optimizer": name, "optim_args": arguments}
    assert_same_training(config, lambda weights: [optimizer_class(weights.values(), 0.01, **arguments)], 1e-3)


def test_muon_matches_torch_muon_and_adamw(config):
    def create_optimizers(weights):
        matrices = [weight for name, weight in weights.items() if "_proj" in name]
        adamw_groups = [
            {"params": [weight], "weight_decay": 0 if "norm" in name else 2}
            for name, weight in weights.items()
            if "_proj" not in name
        ]
        return [
            torch.optim.Muon(matrices, 0.01, weight_decay=2, momentum=0.5, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(adamw_groups, 0.01, eps=1e-3),
        ]

    config |= {"optimizer": "muon", "weight_decay": 2, "optim_args": {"momentum": 0.5, "eps": 1e-3}}
    # The Newton-Schulz iteration runs in bf16, which amplifies a gradient's last bit.
    assert_same_training(config, create_optimizers, 0.03)


def test_muon_orthogonalizes_each_expert_separately(tmp_path):
    model = reference.load_reference_model(families.make_family_model(tmp_path / "base", "Qwen3-MoE"))
    experts = next(weight for name, weight in model.named_parameters() if name.endswith("experts.down_proj"))
    expected = [matrix.clone() for matrix in experts.detach()]
    groups = [{"params": [experts], "weight_decay": 0.1}]
    optimizers = (
        MuonWithAdamW(groups, find_hidden_matrices(model), 0.01, (0.9, 0.999), 1e-8),
        torch.optim.Muon(expected, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(2):
        experts.grad = torch.randn_like(experts)
        for matrix, gradient in zip(expected, experts.grad, strict=True):
            matrix.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(experts, torch.stack(expected))


def test_muon_keeps_updates_below_the_resolution_of_bf16():
    torch.manual_seed(0)
    gradient = torch.randn(64, 64).bfloat16()
    weight = torch.ones(64, 64, dtype=torch.bfloat16)
    expected = torch.ones(64, 64)
    weight.grad, expected.grad = gradient, gradient.float()
    groups = [{"params": [weight], "weight_decay": 0}]
    rounding_optimizer = add_stochastic_rounding(MuonWithAdamW, seed=0)(groups, {weight}, 1e-3, (0.9, 0.999), 1e-8)
    reference_optimizer = torch.optim.Muon([expected], 1e-3, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(40):
        rounding_optimizer.step()
        reference_optimizer.step()
    update = weight.float() - 1
    expected_update = expected - 1
    assert (update * expected_update).sum() / expected_update.square().sum() == pytest.approx(1, abs=0.1)
    assert rounding_optimizer.state[weight]["momentum_buffer"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    "overrides",
    [{"bf16": True}, {"adapter": "lora", "lora_modules_to_save": ["norm"], "loraplus_lr_ratio": 2}],
    ids=str,
)
def test_muon_resumes_exactly(config, tmp_path, overrides):
    config |= overrides | {"optimizer": "muon", "lr_scheduler": "cosine"}
    output_directory = packtrain.train(config)
    checkpoint = Path(output_directory) / "checkpoint-1"
    resumed_directory = packtrain.train(config, output_dir=tmp_path / "resumed", resume_from_checkpoint=checkpoint)
    reference.assert_identical_weights(output_directory, resumed_directory)


@pytest.mark.parametrize("engine", [{"deepspeed": "zero2.json"}, {"fsdp": ["full_shard"]}], ids=str)
def test_muon_rejects_sharded_matrices(config, engine):
    with pytest.raises(packtrain.UserError, match="muon cannot update parameters"):
        packtrain.check(config | engine, optimizer="muon")
