"""The `packtrain merge-lora` command."""

from packtrain import api
from packtrain.cli.arguments import parse_overrides, run_command


def merge_lora(
    config: str, *extra: str, checkpoint: str | None = None, dtype: str | None = None, **overrides: str
) -> None:
    """Merge the adapter into its base model, and write the merged model to OUTPUT_DIR/merged.

    Override any config key with --key value.

    Args:
        config: The path of the YAML config.
        checkpoint: A checkpoint's step number or an adapter directory. The default is the final adapter.
        dtype: The data type of the merged weights, bf16, fp16 or fp32. The default is the run's precision, or fp32 if
            rounding to that precision would lose part of the adapter's update.
    """
    result = api.merge_lora(config, checkpoint=checkpoint, dtype=dtype, **parse_overrides(extra, overrides))
    print(
        f"Merged into {result.folder} as {result.dtype}. Its logits differ from the trained model's by "
        f"{result.mean_difference:.2g} on average and {result.largest_difference:.2g} at most; "
        f"their standard deviation is {result.logit_spread:.2g}."
    )
    if result.has_rounding_loss:
        print("Rounding to 16 bits has lost part of the adapter's update. Use --dtype fp32 to preserve it.")


if __name__ == "__main__":
    run_command(merge_lora, "packtrain merge-lora")
