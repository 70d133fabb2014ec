"""Argument parsing and exit status handling that all commands share."""

import inspect
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import fire

from packtrain.config.loading import parse_override
from packtrain.errors import RunError, Stopped, UserError
from packtrain.runtime.startup import begin_command, end_command

Command = Callable[..., None]


def parse_overrides(positional_arguments: Sequence[str], flags: Mapping[str, str]) -> dict[str, Any]:
    """Return the config overrides in `flags`, which were given as `--key value`.

    Extra `positional_arguments` are rejected here, because Fire would report them only after the command has run.
    """
    if positional_arguments:
        raise UserError(
            f'unexpected argument "{positional_arguments[0]}". Give one config, then overrides as --key value.'
        )
    if "data" in flags:
        raise UserError("there is no --data. Use --datasets '[{path: FILE}]'.")
    return {key: parse_override(key, text) for key, text in flags.items()}


def parse_bool_flag(name: str, value: bool | str) -> bool:
    """Return the value of the boolean flag `name`, such as `--json`. Fire passes any next argument as its `value`."""
    if str(value).lower() not in ("true", "false"):
        raise UserError(f'--{name} takes no value, but "{value}" follows it. Put the config first.')
    return str(value).lower() == "true"


def parse_positive_int(name: str, value: int | str) -> int:
    if not str(value).isdecimal() or not int(value):
        raise UserError(f'--{name} is "{value}", but should be a positive integer.')
    return int(value)


def _expand_short_flag(argument: str, command: Command) -> str:
    """Expand a short flag of `command`, such as `-j` to `--json`, and return any other `argument` unchanged.

    Fire's help lists short flags, but Fire would parse them as config overrides.
    """
    flags = [
        name
        for name, parameter in inspect.signature(command).parameters.items()
        if parameter.default is not parameter.empty
    ]
    flag, separator, value = argument.partition("=")
    matches = [name for name in flags if flag == f"-{name[0]}"]
    return f"--{matches[0]}{separator}{value}" if len(matches) == 1 else argument


def run_command(component: Command | Mapping[str, Command], name: str) -> None:
    """Run `component` with the arguments in `sys.argv`, and exit with its status.

    `component` is a command or a mapping of subcommands, and `name` is the program name that the help shows.
    """
    arguments = sys.argv[1:]
    command = component.get(next(iter(arguments), "")) if isinstance(component, Mapping) else component
    if {"-h", "--help"} & set(arguments):
        # Fire would parse --help as a config override, unless it follows `--`.
        is_subcommand = command not in (None, component)
        arguments = [arguments[0], "--", "--help"] if is_subcommand else ["--", "--help"]
    elif command:
        # Fire would consume the arguments after `--`, and would parse `--output_dir 1e3` as a Python literal.
        arguments = [_expand_short_flag(argument, command) for argument in arguments if argument != "--"]
        fire.decorators.SetParseFn(str)(command)
    begin_command()
    exit_status = 0
    try:
        fire.Fire(component, command=arguments, name=name)
    except (UserError, RunError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # Most errors occur on every rank. Wait, so that the launcher ends this rank after rank 0 has printed it.
            time.sleep(3)
        print(f"error: {error}", file=sys.stderr)
        exit_status = 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        exit_status = 128 + (interrupt.signal_number if isinstance(interrupt, Stopped) else signal.SIGINT)
    except SystemExit as exit_request:
        if not isinstance(exit_request.code, int):
            raise
        exit_status = exit_request.code
    if "LOCAL_RANK" in os.environ:
        # DeepSpeed and FSDP leave process groups open, which can make a normal interpreter shutdown abort or hang.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_status)
    end_command(exit_status)
