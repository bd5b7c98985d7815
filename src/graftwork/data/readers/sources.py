"""Turns a source into rows."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

from graftwork.data.readers.row import Row
from graftwork.errors import UserError


def read_rows(source: str, columns: Collection[str] = ()) -> Iterator[Row]:
    path = Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"{source}: the file does not exist. Check the path.")
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            origin = f"{path}, line {number}"
            try:
                fields = json.loads(line)
            except ValueError as error:
                raise UserError(f"{origin}: not valid JSON. Mend or remove the row.") from error
            if not isinstance(fields, dict):
                raise UserError(f"{origin}: a row should be a JSON object.")
            yield Row(fields, origin)
