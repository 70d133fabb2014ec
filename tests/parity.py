"""Compares a complete `packtrain.train` run with `tests.reference`."""

import pytest

import packtrain
from tests import reference, tiny

ROWS = tiny.make_shared_prefix_rows()


def assert_matches_reference(config, steps, **load_options):
    """Assert that training with `config` matches stock transformers, and return the names of the fast paths it used.

    The reference starts from the same weights and trains on `steps`, which has a list of rows for each optimizer step.
    """
    base_model = config["base_model"]
    output_directory = config["output_dir"]
    initial_adapter = None
    if config.get("adapter"):
        initial_adapter = packtrain.train(
            config, learning_rate=0, max_steps=1, output_dir=output_directory + "-first", kernel_backend="torch"
        )
    reference_model = reference.load_reference_model(base_model, initial_adapter, **load_options)
    initial_weights = reference.copy_trainable_weights(reference_model)
    expected_losses = reference.train_with_sgd(reference_model, steps, config["learning_rate"])

    packtrain.train(config)
    trained_model = (
        reference.load_reference_model(base_model, output_directory)
        if initial_adapter
        else reference.load_reference_model(output_directory, **load_options)
    )
    reference.assert_same_updates(
        initial_weights,
        reference.copy_trainable_weights(reference_model),
        reference.copy_trainable_weights(trained_model),
    )
    assert [line["loss"] for line in reference.read_metrics(output_directory)] == pytest.approx(
        expected_losses, rel=1e-5
    )
    return {name for name, path in reference.read_run_record(output_directory)["fast_paths"].items() if path["used"]}
