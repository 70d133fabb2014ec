"""The `packtrain init` command."""

import shlex

from packtrain import api
from packtrain.cli.arguments import parse_overrides, run_command

# These values are names and prompts, and are not parsed as YAML, which would read `{instruction}` as a mapping.
_TEXT_KEYS = ("system_prompt", "text_column", "sheet_name", "encoding", "name", "split", "revision")


def init(model: str, data: str, *extra: str, output: str = "config.yml", **flags: str) -> None:
    """Write a starter config for a model and a dataset.

    Args:
        model: A Hugging Face Hub id, a model directory, or the output directory of an earlier run to fine-tune further.
        data: A data file, a directory of data files, or a dataset id on the Hub.
        output: The config file to write. It must not exist.
        flags: Top-level keys, dataset keys or field mapping keys to set, such as --field_output intent.
    """
    text_options = {
        key: text
        for key, text in flags.items()
        if key in _TEXT_KEYS or key.startswith("field") or key.endswith("format")
    }
    overrides = parse_overrides(extra, flags) | text_options
    config_path = api.init(model, data, output=output, **overrides)
    quoted_path = shlex.quote(str(config_path))
    print(
        f"Wrote {quoted_path}. Next:\n"
        f"  packtrain preprocess {quoted_path} --debug\n"
        f"  packtrain plan {quoted_path}\n"
        f"  packtrain train {quoted_path}"
    )


if __name__ == "__main__":
    run_command(init, "packtrain init")
