"""Defines the report that `packtrain doctor` produces."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated

from packtrain.errors import format_exception
from packtrain.storage.schema import JsonRecord, json_key


@dataclass
class DiagnosticReport(JsonRecord):
    """The results of the checks. The field names and the keys of `facts` and `measures` are part of the JSON output."""

    facts: Annotated[dict[str, str], json_key("facts")] = field(default_factory=dict)
    measures: Annotated[dict[str, float], json_key("measures")] = field(default_factory=dict)
    """The benchmark results. Each name ends with its unit."""
    problems: Annotated[list[dict[str, str]], json_key("problems")] = field(default_factory=list)

    def add_problem(self, description: str, fix: str) -> None:
        self.problems.append({"problem": description, "fix": fix})

    @contextmanager
    def record_errors(self, name: str, fix: str) -> Iterator[None]:
        """Record any exception as a failure of the check `name`, with the suggested `fix`.

        A broken library or driver can raise any type of exception.
        """
        try:
            yield
        except Exception as error:
            self.facts[name] = "fails"
            self.add_problem(f"Check failed: {name}. {format_exception(error, 200)}", fix)
