"""The `packtrain evaluate` command."""

from json import dumps

from packtrain import api
from packtrain.cli.arguments import parse_bool_flag, parse_overrides, run_command
from packtrain.utils.logging import format_table


def evaluate(config: str, *extra: str, checkpoint: str = "", json: bool = False, **overrides: str) -> None:
    """Evaluate the base model and the final model on each evaluation dataset.

    Override any config key with --key value.

    Args:
        config: The path of the YAML config.
        checkpoint: A comma-separated list of the models to evaluate. Each is base, result (the final model), a
            checkpoint's step number or a model directory.
        json: Print the metrics as one JSON object.
    """
    as_json = parse_bool_flag("json", json)
    model_names = [name.strip() for name in checkpoint.split(",") if name.strip()]
    results = api.evaluate(config, checkpoints=model_names, **parse_overrides(extra, overrides))
    dataset_names = next(iter(results.values()))
    rows = [
        {"set": name, "model": model, **metrics_by_dataset[name]}
        for name in dataset_names
        for model, metrics_by_dataset in results.items()
    ]
    print(dumps(results) if as_json else format_table(rows))


if __name__ == "__main__":
    run_command(evaluate, "packtrain evaluate")
