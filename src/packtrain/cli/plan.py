"""The `packtrain plan` command."""

from json import dumps

from packtrain import api
from packtrain.cli.arguments import parse_bool_flag, parse_overrides, parse_positive_int, run_command
from packtrain.utils.logging import format_key_values


def plan(
    config: str, *extra: str, json: bool = False, num_processes: int = 1, gpus: int | None = None, **overrides: str
) -> None:
    """Estimate the steps, memory, disk space and time that training would take.

    Override any config key with --key value.

    Args:
        config: The path of the YAML config.
        json: Print the estimate as one JSON object.
        num_processes: Estimate for this many processes on this machine.
        gpus: Estimate for another machine with this many GPUs. This requires --gpu_memory, such as 24GB, and optionally
            takes --host_memory and --gpu_tflops.
    """
    as_json = parse_bool_flag("json", json)
    counts = {
        name: parse_positive_int(name, count)
        for name, count in (("num_processes", num_processes), ("gpus", gpus))
        if count
    }
    estimate = api.plan(config, **counts | parse_overrides(extra, overrides))
    print(dumps(estimate.to_dict()) if as_json else format_key_values(estimate.format_summary_rows()))


if __name__ == "__main__":
    run_command(plan, "packtrain plan")
