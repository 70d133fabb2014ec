"""The `packtrain train` command."""

import os
import signal
import sys
from dataclasses import fields

from packtrain import api
from packtrain.cli.arguments import parse_bool_flag, parse_overrides, run_command
from packtrain.cli.launcher import (
    LaunchArguments,
    build_torchrun_arguments,
    count_visible_gpus,
    is_launched,
    launch_ranks,
    parse_launch_arguments,
)
from packtrain.config.loading import load_config
from packtrain.errors import UserError
from packtrain.utils.logging import configure_logging


def train(config: str, *extra: str, overwrite: bool = False, **overrides: str) -> None:
    """Train a model, or resume the run in the config's output_dir.

    Without a launcher, it starts one process per visible GPU, and accepts the flags --num_processes, --num_machines,
    --machine_rank, --main_process_ip and --main_process_port of accelerate launch.

    Override any config key with --key value.

    Args:
        config: The path of the YAML config.
        overwrite: Replace the run in output_dir with a new one, instead of resuming it.
    """
    # The deepspeed launcher passes --local_rank, which duplicates the LOCAL_RANK variable that it sets.
    overrides.pop("local_rank", None)
    launch_flags = {
        field.name: overrides.pop(field.name) for field in fields(LaunchArguments) if field.name in overrides
    }
    config_overrides = parse_overrides(extra, overrides)
    should_overwrite = parse_bool_flag("overwrite", overwrite)
    if not is_launched():
        with configure_logging(show_notices=False):
            loaded_config = load_config(config, config_overrides)
        launch_arguments = parse_launch_arguments(launch_flags)
        if torchrun_flags := build_torchrun_arguments(launch_arguments, loaded_config, count_visible_gpus()):
            train_arguments = [
                config,
                f"--overwrite={should_overwrite}",
                *(f"--{key}={text}" for key, text in overrides.items()),
            ]
            sys.exit(launch_ranks(torchrun_flags, train_arguments))
    elif launch_flags:
        raise UserError(f"--{next(iter(launch_flags))} belongs to the launcher. Put it before -m.")

    # Training passes a second Ctrl-C to this handler. Checkpoints are written atomically, so exiting at once is safe.
    signal.signal(signal.SIGINT, lambda signal_number, frame: os._exit(128 + signal_number))
    api.train(config, overwrite=should_overwrite, **config_overrides)


if __name__ == "__main__":
    run_command(train, "packtrain train")
