"""The row that every reader yields, and the checks and errors that all file formats share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from graftwork.errors import UserError

# Keeps an unclosed quote or bracket from pulling a whole file into memory.
MAX_ROW_CHARACTERS = 64 * 2**20


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]  # column name -> value, of a type that JSON has
    origin: str  # for error messages: "rows.jsonl, line 7", "rows.parquet, row 3"
    is_all_text: bool = False  # the file's format has no other type, so a list or an object is stored as text


def clean_column_names(raw_names: Iterable[str], origin: str) -> list[str]:
    """Strip white space from column names. A repeated name is refused, since one column would hide the other."""
    names = [name.strip() for name in raw_names]
    seen = set()
    for name in names:
        if name and name in seen:
            raise UserError(f"{origin}: two columns are named {name!r}. Rename or remove one.")
        seen.add(name)
    return names


def row_too_long(origin: str) -> UserError:
    return UserError(
        f"{origin}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Look for an unclosed quote or bracket, or split the row."
    )
