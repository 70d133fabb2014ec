"""The exceptions that are shown to users, and the helpers that keep secrets out of their messages."""

import os
import re
from importlib.util import find_spec

from packtrain.utils.logging import escape_control_characters

_USER_INFO_PATTERN = re.compile(r"://[^/\s]*@")
# In a URL that is not HTTP, a question mark may be a glob wildcard, so only a query that contains `=` is matched.
_QUERY_PATTERN = re.compile(r"""(https?://[^?#\n]*)[?#][^\s"]*[^\s'"]|(://[^?\n]*)\?[^\s'"]*=[^\s'"]*""", re.IGNORECASE)


def redact_secrets(text: str) -> str:
    """Return `text` without the values of known token variables, and without the credentials and queries of URLs.

    Queries are removed because signed URLs carry their keys there.
    """
    for name in ("HF_TOKEN", "WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD"):
        if len(secret := os.environ.get(name, "")) >= 8:
            text = text.replace(secret, f"${name}")
    return _QUERY_PATTERN.sub(r"\1\2", _USER_INFO_PATTERN.sub("://", text))


def get_first_line(error: BaseException) -> str:
    return redact_secrets(str(error)).strip().partition("\n")[0]


def format_exception(error: BaseException, max_length: int = 120) -> str:
    """Return the type of `error` and the first line of its message, truncated to `max_length` characters."""
    return f"{type(error).__name__}: {get_first_line(error)[:max_length]}"


class UserError(Exception):
    """An error in the user's config or data. Commands print it without a traceback and exit with status 2.

    `message` says what is wrong and what to do. `location` says where, such as `config.yml:14`.
    """

    def __init__(self, message: str, location: str | None = None) -> None:
        prefix = f"{redact_secrets(location)}: " if location else ""
        super().__init__(escape_control_characters(prefix + redact_secrets(message)))


def require_extra(module: str, extra: str, location: str) -> None:
    """Raise UserError if `module` is not installed. The message names the package `extra` that provides it."""
    if not find_spec(module):
        raise UserError(f"{module} is not installed. Install it with: pip install 'packtrain[{extra}]'", location)


class RunError(Exception):
    """A failure that stops training. Commands print it without a traceback and exit with status 1."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(redact_secrets(message)))


class Stopped(KeyboardInterrupt):
    """A signal interrupted the run, and its progress is saved. Commands exit with status 128 + `signal_number`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by signal {signal_number}")
        self.signal_number = signal_number
