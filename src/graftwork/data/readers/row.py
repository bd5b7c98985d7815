"""What every reader yields."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    origin: str  # for messages: "rows.jsonl, line 7", "rows.parquet, row 3"
