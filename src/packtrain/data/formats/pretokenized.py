"""The format of rows that already hold token ids."""

from array import array
from typing import override

import numpy as np
from numpy.typing import NDArray

from packtrain.data.formats.annotations import TokenizedSequence
from packtrain.data.formats.base import FormatKind, RowFormat
from packtrain.data.formats.row_fields import TOKEN_MASK_FIELDS, require_object, select_fields
from packtrain.data.readers.json import parse_list
from packtrain.data.readers.rows import BadRowError, RawRow, get_field

IGNORE_INDEX = -100


class PretokenizedFormat(RowFormat):
    """Rows of `input_ids`. A token is trained if `labels` and every mask field select it, and padding is removed."""

    kind = FormatKind.PRETOKENIZED
    fields = ("input_ids", "labels", "attention_mask")
    optional_fields = (*TOKEN_MASK_FIELDS, "seq_lengths", "position_ids")

    @override
    def parse_row(self, row: RawRow) -> TokenizedSequence:
        row = require_object(row)
        input_ids = read_token_ids(row, "input_ids")
        raw_labels = get_field(row, "labels")
        attention_mask = get_field(row, "attention_mask")
        labels = input_ids if raw_labels is None else _parse_integers(raw_labels, "labels", len(input_ids))
        loss_mask = labels != IGNORE_INDEX
        if (labels != input_ids)[loss_mask].any():
            raise BadRowError(
                f'each label should be {IGNORE_INDEX} or the token id at the same index. Are "labels" shifted?'
            )
        non_padding: slice | NDArray[np.bool_] = slice(None)
        if attention_mask is not None:
            non_padding = _parse_integers(attention_mask, "attention_mask", len(input_ids)) != 0
        for name, values in select_fields(row, self.optional_fields).items():
            if name == "seq_lengths":
                is_packed = len(_parse_integers(values, name)) > 1
            elif name == "position_ids":
                position_ids = _parse_integers(values, name, len(input_ids))
                is_packed = bool((np.diff(position_ids[non_padding]) < 0).any())
            else:
                loss_mask &= _parse_mask(values, name, len(input_ids))
                continue
            if is_packed:
                raise BadRowError(f'"{name}" packs several sequences into the row. Write one sequence per row.')
        ids = array("i", input_ids[non_padding].astype(np.int32).tobytes())
        return TokenizedSequence(ids, bytearray(loss_mask[non_padding]))


def read_token_ids(row: RawRow, name: str) -> NDArray[np.int64]:
    """Return the token ids in the field `name`. Raise BadRowError if one is negative or does not fit an int32."""
    token_ids = _parse_integers(get_field(row, name), name)
    if len(token_ids) and not 0 <= token_ids.min() <= token_ids.max() < 2**31:
        raise BadRowError(f'"{name}" has an invalid token id: each should be from 0 to {2**31 - 1}.')
    return token_ids


def _parse_mask(values: object, name: str, expected_length: int) -> NDArray[np.bool_]:
    integers = _parse_integers(values, name, expected_length)
    if not np.isin(integers, (0, 1)).all():
        raise BadRowError(f'each entry of "{name}" should be 0 or 1.')
    return integers == 1


def _parse_integers(values: object, name: str, expected_length: int | None = None) -> NDArray[np.int64]:
    try:
        integers = np.asarray(array("q", parse_list(values, name)))
    except (TypeError, OverflowError):
        raise BadRowError(f'"{name}" should be a list of integers.') from None
    if expected_length not in (None, len(integers)):
        raise BadRowError(f'"{name}" has {len(integers)} entries, but "input_ids" has {expected_length}.')
    return integers
