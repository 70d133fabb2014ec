"""The `packtrain doctor` command."""

import os
from json import dumps

from packtrain import api
from packtrain.cli.arguments import parse_bool_flag, run_command
from packtrain.utils.logging import format_key_values


def doctor(config: str | None = None, *, json: bool = False) -> None:
    """Check this machine's software and storage, and benchmark its hardware.

    Under a launcher, as in torchrun -m packtrain.cli.doctor, it also compares the ranks.

    Args:
        config: The path of a YAML config whose directories are checked instead of the default ones.
        json: Print the report as one JSON object.
    """
    as_json = parse_bool_flag("json", json)
    report = api.doctor(config)
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(dumps(report.to_dict()))
        return
    metrics = {name: f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for name, value in report.measures.items()}
    problems = [f"Problem: {problem['problem']}\n    Fix: {problem['fix']}" for problem in report.problems]
    print(format_key_values(report.facts | metrics), *(problems or ["No problems found."]), sep="\n\n")


if __name__ == "__main__":
    run_command(doctor, "packtrain doctor")
