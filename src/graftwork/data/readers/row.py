"""What every reader yields, and the rules that all formats share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from graftwork.errors import UserError

# Keeps an unclosed quote or bracket from pulling a whole file into memory.
MAX_ROW_CHARACTERS = 64 * 2**20


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    origin: str  # for messages: "rows.jsonl, line 7", "rows.parquet, row 3"


def column_names(written: Iterable[str], origin: str) -> list[str]:
    """The names, trimmed. A repeated one is refused, since one column would hide the other."""
    names = [name.strip() for name in written]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise UserError(f"{origin}: two columns are named {name!r}. Rename or remove one.")
        seen.add(name)
    return names


def row_too_long(origin: str) -> UserError:
    return UserError(
        f"{origin}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Look for an unclosed quote or bracket, or split the row."
    )


def missing_extra(origin: str, package: str) -> UserError:
    return UserError(
        f"{origin}: reading this needs the {package} package. "
        "Install graftwork with its `data` extra: run `pip install '.[data]'` in its source folder."
    )


def reason(error: Exception) -> str:
    """Another library's error, cut to fit inside a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
