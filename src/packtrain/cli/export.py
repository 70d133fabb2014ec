"""The `packtrain export` command."""

from packtrain import api
from packtrain.cli.arguments import parse_overrides, run_command


def export(
    config: str,
    *extra: str,
    format: str = "gguf",
    quantization: str = "f16",
    checkpoint: str | None = None,
    **overrides: str,
) -> None:
    """Export the model to OUTPUT_DIR/gguf for llama.cpp and Ollama.

    Override any config key with --key value.

    Args:
        config: The path of the YAML config.
        format: The file format. Only gguf is supported.
        quantization: The data type of the weights, f16 or q8_0.
        checkpoint: A checkpoint's step number or a model directory. The default is the final model.
    """
    config_overrides = parse_overrides(extra, overrides)
    output_path = api.export(
        config, format=format, quantization=quantization, checkpoint=checkpoint, **config_overrides
    )
    print(f"Wrote {output_path} and a Modelfile.")


if __name__ == "__main__":
    run_command(export, "packtrain export")
