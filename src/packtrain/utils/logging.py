"""Configures logging, and formats text for the terminal."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from io import StringIO
from typing import override

from packtrain.utils.environment import (
    ignore_warnings,
    preserve_process_state,
    restore_on_exit,
    set_default_variables,
    set_log_level,
)

# transformers imports torchao if it is installed, and that import makes torch.utils._pytree log warnings.
_LIBRARIES = (
    *("transformers", "huggingface_hub", "accelerate", "bitsandbytes", "datasets"),
    *("torchao", "torch.utils._pytree"),
)
# These disable download counting, telemetry, and requests to the hub's service that converts old weight files.
_TELEMETRY_OPT_OUTS = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}
# These libraries set their log level from a variable when they are first imported. Its default is WARNING.
_VERBOSITY_VARIABLES = {
    "transformers": "TRANSFORMERS_VERBOSITY",
    "huggingface_hub.utils.logging": "HF_HUB_VERBOSITY",
    "datasets": "DATASETS_VERBOSITY",
}
# This is large enough that rich never wraps or truncates a cell.
_MAX_LINE_WIDTH = 1 << 20
_FLAG_PATTERN = re.compile(r"""(?<![^\s(])--(?P<name>\w+)(?![\w/-])(?: (?P<dtype>(?:fp|bf)\d+)\b)?""")


class _Formatter(logging.Formatter):
    def __init__(self, argument_names: Mapping[str, str]) -> None:
        super().__init__()
        self.argument_names = argument_names

    @override
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(replace_flags(super().format(record), self.argument_names))


@contextmanager
def configure_logging(show_notices: bool = True, argument_names: Mapping[str, str] | None = None) -> Iterator[None]:
    """Send packtrain's log to standard error on rank 0, and silence the libraries, until the context exits.

    `argument_names` is passed to `replace_flags` for each message.
    """
    logger = logging.getLogger("packtrain")
    with preserve_process_state(), ExitStack() as cleanup:
        _silence_libraries()
        if not any(isinstance(handler.formatter, _Formatter) for handler in logger.handlers):
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(_Formatter(argument_names or {}))
            logger.addHandler(handler)
            cleanup.callback(logger.removeHandler, handler)
            cleanup.callback(setattr, logger, "propagate", logger.propagate)
            logger.propagate = False
            is_rank_zero = os.environ.get("RANK", "0") == "0"
            set_log_level(logger, logging.INFO if show_notices and is_rank_zero else logging.ERROR)
        yield


def _silence_libraries() -> None:
    """Disable the libraries' telemetry and, unless PACKTRAIN_VERBOSE is set, their logs and warnings."""
    set_default_variables(**_TELEMETRY_OPT_OUTS)
    if os.environ.get("PACKTRAIN_VERBOSE"):
        return
    ignore_warnings()
    for module, variable in _VERBOSITY_VARIABLES.items():
        if module not in sys.modules:
            restore_on_exit(partial(_set_import_level, module, os.environ.get(variable, "warning")))
        set_default_variables(**{variable: "error"})
    for library in _LIBRARIES:
        set_log_level(logging.getLogger(library), logging.ERROR)


def _set_import_level(module: str, level_name: str) -> None:
    """If `module` was imported while silenced, give its library the log level that the import would have set."""
    if sys.modules.get(module):
        level = logging.getLevelNamesMapping().get(level_name.upper(), logging.WARNING)
        logging.getLogger(module.partition(".")[0]).setLevel(level)


def replace_flags(text: str, argument_names: Mapping[str, str]) -> str:
    """Rewrite the command-line flags in `text` for the Python API. `argument_names` maps a flag's name to its text."""

    def replace_flag(match: re.Match[str]) -> str:
        if match["name"] not in argument_names:
            return match[0]
        return argument_names[match["name"]] + (f'="{match["dtype"]}"' if match["dtype"] else "")

    return _FLAG_PATTERN.sub(replace_flag, text)


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that data and generated text cannot send terminal commands."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Return `rows` as a table with one column per key. Text is aligned left and numbers right."""
    is_numeric_by_key = {key: not isinstance(value, str) for row in rows for key, value in row.items()}
    header = list(is_numeric_by_key)
    body = [[_format_cell(row.get(key, "")) for key in header] for row in rows]
    return _render_grid([header, *body], list(is_numeric_by_key.values()))


def format_key_values(rows: Mapping[str, str]) -> str:
    """Return the labels and values of `rows` in two columns."""
    return _render_grid(list(rows.items()), [False, False])


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.4f}" if abs(value) < 100 else f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _render_grid(rows: Sequence[Sequence[str]], is_right_aligned: Sequence[bool]) -> str:
    """Return `rows` as aligned plain text. `is_right_aligned` has one entry per column."""
    # Importing rich at module level would slow down `packtrain --help`.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for is_right in is_right_aligned:
        table.add_column(justify="right" if is_right else "left")
    for row in rows:
        # rich would parse markup and emoji codes in a str, but not in a Text.
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    output = StringIO()
    Console(file=output, width=_MAX_LINE_WIDTH, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().removesuffix("\n").split("\n"))
