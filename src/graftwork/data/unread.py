"""Points out columns that look like content, but that a row's shape does not read."""

import logging
from collections import UserDict
from typing import Any

from graftwork.config.settings import DataSettings
from graftwork.data.readers import Row
from graftwork.data.shapes import columns_of, known_columns, shape_of

log = logging.getLogger(__name__)

# Other trainers give these a meaning.
_FOREIGN = ("documents", "chat_template_kwargs", "reasoning", "reasoning_content", "thinking", "images", "loss_mask")
_MOST_LAYOUTS = 100  # sets of columns that are looked at, so that rows with ever new keys cost nothing


class _Watched(UserDict[str, Any]):
    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__(row)
        self.read: set[str] = set()

    def __getitem__(self, column: str) -> Any:
        self.read.add(column.lower())
        return super().__getitem__(column)


class UnreadColumns:
    def __init__(self, settings: DataSettings) -> None:
        self._settings, self._unreported = settings, {*known_columns(settings), *_FOREIGN}
        self._layouts: set[tuple[str, ...]] = set()

    def note(self, row: Row) -> None:
        """Warns once a column."""
        filled = tuple(name for name, value in row.fields.items() if value)
        if filled in self._layouts or len(self._layouts) == _MOST_LAYOUTS:
            return
        self._layouts.add(filled)
        watched = _Watched(columns_of(row.fields))
        shape_of(watched, row.fields, self._settings)
        if unread := [name for name in filled if name.lower() in self._unreported - watched.read]:
            self._unreported -= {name.lower() for name in unread}
            read = ", ".join(name for name in filled if name.lower() in watched.read)
            log.warning("%s: the model sees %s, and not %s.", row.origin, read, ", ".join(unread))
