"""The `packtrain check` command."""

from packtrain import api
from packtrain.cli.arguments import parse_overrides, run_command


def check(config: str, *extra: str, **overrides: str) -> None:
    """Validate a config without downloading anything.

    Override any config key with --key value.

    Args:
        config: The path of the YAML config.
    """
    api.check(config, **parse_overrides(extra, overrides))
    print(f"{config} is valid.")


if __name__ == "__main__":
    run_command(check, "packtrain check")
