"""The `packtrain examples` command."""

from packtrain import api
from packtrain.cli.arguments import run_command


def examples(folder: str = ".") -> None:
    """Copy the example configs and the DeepSpeed configs to a directory.

    Args:
        folder: The destination directory. Existing files are not overwritten.
    """
    copied_files = api.examples(folder)
    print(f"Copied {len(copied_files)} files to the examples and deepspeed_configs directories in {folder}")


if __name__ == "__main__":
    run_command(examples, "packtrain examples")
