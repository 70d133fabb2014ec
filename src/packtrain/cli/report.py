"""The `packtrain report` command."""

from packtrain import api
from packtrain.cli.arguments import run_command


def report(folder: str, *others: str, output: str | None = None) -> None:
    """Write an HTML report of a run, or a comparison of several runs.

    Args:
        folder: The output directory of a run, which need not be finished.
        others: The output directories of other runs to compare it with.
        output: The file to write. The default is report.html in the first run's output directory.
    """
    print(f"Wrote {api.report(folder, *others, output=output)}")


if __name__ == "__main__":
    run_command(report, "packtrain report")
