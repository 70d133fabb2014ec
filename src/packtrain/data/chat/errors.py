"""The errors that another chat template could avoid. `packtrain init` catches them and tries a built-in template."""

from packtrain.data.readers.rows import BadRowError
from packtrain.errors import UserError

# A store's metadata has this key if its template could not render one of the rows that `max_bad_rows` allowed.
UNRENDERABLE_ROWS_KEY = "has_unrenderable_rows"


class UnsupportedTemplateError(UserError):
    """The model has no chat template, or its template cannot render the data."""


class UnrenderableRowError(BadRowError):
    """The chat template would omit part of a valid row, such as its tools."""
