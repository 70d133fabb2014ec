"""Exports prepared examples as rows with the fields `input_ids`, `labels` and `source`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from packtrain.data.dataset import TokenizedDataset
from packtrain.data.formats.pretokenized import IGNORE_INDEX
from packtrain.data.readers.rows import MAX_ROW_CHARS
from packtrain.errors import UserError
from packtrain.storage import ownership


def iter_branch_rows(examples: TokenizedDataset) -> Iterator[dict[str, Any]]:
    """Yield one row per branch of `examples`. KTO rows also have the field `label`."""
    for index, example in enumerate(examples):
        for branch in example:
            labels = np.where(branch.loss_mask, branch.ids, IGNORE_INDEX)
            row: dict[str, Any] = {
                "input_ids": branch.ids.tolist(),
                "labels": labels.tolist(),
                "source": examples.get_source_location(index),
            }
            if examples.kto_pairing:
                row["label"] = bool(examples.desirable_mask[index])
            yield row


def _is_export_file(path: Path) -> bool:
    """Return whether `path` is empty or starts with a row that `export_jsonl` writes."""
    with path.open("rb") as file:
        first_line = file.readline(MAX_ROW_CHARS)
    return not first_line or (first_line.startswith(b'{"input_ids":') and b',"source":' in first_line)


def export_jsonl(examples: TokenizedDataset, output_path: str, input_paths: Iterable[str]) -> None:
    """Write `examples` to `output_path`. Raise UserError if that is one of `input_paths` or an unrelated file."""
    path = Path(output_path).expanduser()
    if any(path.resolve() == Path(input_path).expanduser().resolve() for input_path in input_paths):
        raise UserError("the export would overwrite an input of the run. Choose another path.", output_path)
    try:
        if path.is_file() and not _is_export_file(path):
            raise UserError("the file exists and is not an earlier export. Choose another path.", output_path)
        if path.is_file() and path.stat().st_size:
            ownership.delete_or_back_up(path.resolve())
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in iter_branch_rows(examples))
        if path.is_file():
            ownership.record_file(path.resolve())
    except OSError as error:
        raise UserError(f"cannot write the export: {error.strerror}.", output_path) from None
