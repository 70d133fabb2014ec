"""The counts of a dataset's kept, dropped and truncated rows, which are stored with its examples."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from packtrain.storage.schema import JsonRecord, json_key

MALFORMED_REASON = "malformed"


@dataclass
class DropStats(JsonRecord):
    """The number of rows that were dropped for one reason, and the location and error message of the first."""

    count: Annotated[int, json_key("count")]
    partition_index: Annotated[int, json_key("part")]
    line_number: Annotated[int, json_key("line")]
    detail: Annotated[str, json_key("detail")] = ""


@dataclass
class DatasetStats(JsonRecord):
    """The row counts of one dataset. `read_count` is `retained_count` plus the counts in `drops_by_reason`."""

    format_name: Annotated[str, json_key("format")] = ""
    read_count: Annotated[int, json_key("read")] = 0
    retained_count: Annotated[int, json_key("kept")] = 0
    truncated_count: Annotated[int, json_key("truncated")] = 0
    split_count: Annotated[int, json_key("split")] = 0
    dropped_token_count: Annotated[int, json_key("tokens_left_out")] = 0
    overlong_row_count: Annotated[int, json_key("overlong_rows")] = 0
    """The rows that were dropped for their length."""
    overlong_supervised_token_count: Annotated[int, json_key("overlong_supervised_tokens")] = 0
    """The supervised tokens that were dropped or truncated for length."""
    max_overlong_length: Annotated[int, json_key("max_overlong_length")] = 0
    drops_by_reason: Annotated[dict[str, DropStats], json_key("dropped")] = field(default_factory=dict)
    notices: Annotated[list[str], json_key("notices")] = field(default_factory=list)

    def record_drop(self, reason: str, partition_index: int, line: int, detail: str = "") -> None:
        self.drops_by_reason.setdefault(reason, DropStats(0, partition_index, line, detail)).count += 1

    def record_overlong_row(self, length: int, lost_supervised_count: int, is_kept: bool) -> None:
        if not is_kept:
            self.overlong_row_count += 1
        self.overlong_supervised_token_count += lost_supervised_count
        self.max_overlong_length = max(self.max_overlong_length, length)

    @property
    def bad_row_count(self) -> int:
        return self.drops_by_reason[MALFORMED_REASON].count if MALFORMED_REASON in self.drops_by_reason else 0

    def format_report(self, partition_names: Sequence[str]) -> list[str]:
        """Return the lines of the data report. `partition_names` are the dataset's files, by partition index."""
        lines = [f"{self.format_name}: {self.read_count:,} rows read, {self.retained_count:,} kept"]
        for reason, drop_stats in self.drops_by_reason.items():
            detail = f": {drop_stats.detail}" if drop_stats.detail else ""
            location = f"{partition_names[drop_stats.partition_index]}:{drop_stats.line_number}"
            lines.append(f"{drop_stats.count:,} dropped, {reason} (first at {location}{detail})")
        if self.truncated_count:
            lines.append(f"{self.truncated_count:,} truncated")
        if self.split_count:
            lines.append(f"{self.split_count:,} split into several examples")
        if self.dropped_token_count:
            lines.append(f"{self.dropped_token_count:,} tokens dropped or truncated")
        return lines + self.notices
