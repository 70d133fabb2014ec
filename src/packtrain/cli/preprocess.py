"""The `packtrain preprocess` command."""

import sys

from packtrain import api
from packtrain.cli.arguments import parse_bool_flag, parse_overrides, run_command
from packtrain.errors import UserError


def preprocess(config: str, *extra: str, debug: bool = False, export: str | None = None, **overrides: str) -> None:
    """Tokenize the datasets into the cache, and print their statistics.

    Override any config key with --key value.

    Args:
        config: The path of the YAML config.
        debug: Print a few examples, and mark the tokens that are included in the loss.
        export: Write the token ids and labels of the training data to this JSONL file.
    """
    should_show_samples = parse_bool_flag("debug", debug)
    if export == "True":
        raise UserError("--export needs a file name.")
    data = api.preprocess(config, **parse_overrides(extra, overrides))
    if should_show_samples:
        from packtrain.data.preview import format_samples

        print(format_samples(data.train, data.tokenizer.hf_tokenizer, use_color=sys.stdout.isatty()))
    if export:
        from packtrain.data.export import export_jsonl

        source_names = [name for dataset in data.cached_datasets for name in dataset.partition_names]
        export_jsonl(data.train, export, [config, *source_names])


if __name__ == "__main__":
    run_command(preprocess, "packtrain preprocess")
