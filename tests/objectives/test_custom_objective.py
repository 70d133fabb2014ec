"""An objective and a batch source defined here train through the same interfaces as the built-in ones."""

import signal
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import packtrain
from packtrain.branch import Branch
from packtrain.objectives import registry
from packtrain.objectives.base import ExampleMetadata, Objective, PackLoss
from tests import reference

STEP_COUNT = 5
EXAMPLES_PER_STEP = 3
PROMPT = [5, 6, 7]


def sample_sequences(rng, embedding_weight):
    """Return sequences that depend on both the generator's state and the current weights, as rollouts do."""
    first_token = 5 + int(embedding_weight[PROMPT[-1]].detach().abs().sum() * 100) % 25
    lengths = rng.integers(1, 6, EXAMPLES_PER_STEP)
    return [[*PROMPT, first_token, *rng.integers(5, 30, length).tolist()] for length in lengths]


def compute_token_weights(sequence):
    """Weight the n-th target token by 1 / n."""
    return 1 / torch.arange(1.0, len(sequence) - len(PROMPT) + 1)


class SamplingSource:
    max_pack_tokens = 48

    def __init__(self, loader, objective, embedding_weight):
        self.loader = loader
        self.objective = objective
        self.embedding_weight = embedding_weight
        self.rng = np.random.default_rng(0)

    def iter_batches(self, start_step):
        for step_index in range(start_step, STEP_COUNT):
            sequences = sample_sequences(self.rng, self.embedding_weight)
            self.objective.token_weights = list(map(compute_token_weights, sequences))
            examples = [[Branch(np.array(ids, np.int32), np.arange(len(ids)) >= len(PROMPT))] for ids in sequences]
            yield self.loader.collator.build_batch(step_index, self.loader.dataset, np.arange(len(examples)), examples)

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state_dict):
        self.rng.bit_generator.state = state_dict["rng"]


@dataclass(frozen=True)
class WeightedMetadata(ExampleMetadata):
    token_weights: torch.Tensor
    """[examples, max targets], padded with zeros."""


class WeightedObjective(Objective[WeightedMetadata]):
    def create_batch_source(self, loader, model):
        return SamplingSource(loader, self, model.get_input_embeddings().weight)

    def prepare_batch(self, batch, logprob_computer):
        return WeightedMetadata(pad_sequence(self.token_weights, batch_first=True))

    def get_normalizer(self, batch):
        return float(torch.cat(self.token_weights).sum())

    def compute_loss(self, output, metadata):
        token_losses = -output.logprobs * metadata.token_weights[metadata.token_weights > 0]
        example_losses = token_losses.new_zeros(output.example_count).index_add(0, output.example_indices, token_losses)
        return PackLoss(example_losses.sum(), example_losses)

    def compute_metrics(self, batch, metadata, pack_values, logprob_computer):
        return {"first_example_loss": (float(logprob_computer.gather_example_values(batch, pack_values)[0]), 1)}

    def evaluate_dataset(self, loader, logprob_computer):
        pytest.fail("the config has no evaluation data")


def train_reference(model, learning_rate):
    """Train `model` in plain torch, one sequence at a time, and return each step's loss and first example's loss."""
    rng = np.random.default_rng(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
    losses = []
    for _ in range(STEP_COUNT):
        sequences = sample_sequences(rng, model.get_input_embeddings().weight)
        example_losses = []
        for sequence in sequences:
            ids = torch.tensor(sequence)
            logits = model(input_ids=ids[None]).logits[0, len(PROMPT) - 1 : -1]
            token_losses = torch.nn.functional.cross_entropy(logits, ids[len(PROMPT) :], reduction="none")
            example_losses.append(token_losses @ compute_token_weights(sequence))
        loss = sum(example_losses) / sum(compute_token_weights(sequence).sum() for sequence in sequences)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append([loss.item(), example_losses[0].item()])
    return losses


def test_custom_objective_and_source_match_plain_torch_and_resume_exactly(config, tmp_path, monkeypatch):
    objective_spec = registry.ObjectiveSpec(f"{__name__}:WeightedObjective")
    monkeypatch.setitem(registry.OBJECTIVE_SPECS, None, objective_spec)
    config |= {"max_steps": STEP_COUNT, "pack_tokens": 10, "save_steps": STEP_COUNT}
    output_directory = packtrain.train(config, output_dir=tmp_path / "uninterrupted")

    model = reference.load_reference_model(config["base_model"])
    initial_weights = reference.copy_trainable_weights(model)
    expected_losses = train_reference(model, config["learning_rate"])
    losses = [[line["loss"], line["first_example_loss"]] for line in reference.read_metrics(output_directory)]
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    trained_weights = reference.copy_trainable_weights(reference.load_reference_model(output_directory))
    reference.assert_same_updates(initial_weights, reference.copy_trainable_weights(model), trained_weights)

    # The signal arrives after the source has advanced to step 3, so checkpoint-2 must hold its earlier state.
    prepare_batch = WeightedObjective.prepare_batch

    def interrupt_third_step(self, batch, logprob_computer):
        if batch.index == 2:
            signal.raise_signal(signal.SIGTERM)
        return prepare_batch(self, batch, logprob_computer)

    with monkeypatch.context() as patch, pytest.raises(packtrain.Stopped):
        patch.setattr(WeightedObjective, "prepare_batch", interrupt_third_step)
        packtrain.train(config)
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-2"]
    reference.assert_same_run(output_directory, packtrain.train(config))
