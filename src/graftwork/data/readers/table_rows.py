"""Rows of a CSV or TSV file. Cells stay text: "007" is no number and "NA" no null."""

import csv
import logging
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

from graftwork.data.readers.decoding import read_text
from graftwork.data.readers.row import MAX_ROW_CHARACTERS, Row, column_names, row_too_long
from graftwork.data.readers.table_layout import Layout, find_layout
from graftwork.errors import UserError

logger = logging.getLogger(__name__)


def read_table(path: Path, columns: Collection[str], usual_delimiter: str) -> Iterator[Row]:
    # The csv module's limit is one for the process, and its default is below a long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    pieces = read_text(path)
    opening = next(pieces, "")
    layout = find_layout(opening, usual_delimiter, columns)
    if layout.titled:
        logger.warning("%s: the header is on line %d; the text above it is skipped.", path, layout.lines_above + 1)
    records = _records(path, chain([opening], pieces), layout)
    origin, header = next(records, ("", []))
    column_names((cell.lower() for cell in header), origin)  # callers match names in any case
    names = [cell.strip() for cell in header]
    while names and not names[-1]:
        names.pop()
    for origin, cells in records:
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{origin}: the row has {len(cells)} cell(s), but the header names {len(names)} column(s). Give it "
                f"one cell a column, with double quotes around any that holds {layout.delimiter!r} or a line break."
            )
        if len(names) > 1 and [cells[0].removeprefix("\ufeff"), *cells[1:]] == header:
            logger.warning("%s repeats the header, and is skipped.", origin)
            continue
        # A column without a name is a blank margin or, from pandas, the index.
        named = enumerate(zip(names, cells, strict=False), 1)
        yield Row({name or f"column {number}": cell for number, (name, cell) in named if name or cell}, origin)


def _records(path: Path, pieces: Iterable[str], layout: Layout) -> Iterator[tuple[str, list[str]]]:
    """The origin and cells of each row that is not empty, from the header on."""
    first_line, size = layout.lines_above + 1, 0

    def origin() -> str:
        return f"{path}, line {first_line}"

    def lines() -> Iterator[str]:
        nonlocal size
        parts: list[str] = []
        for piece in chain(pieces, ["\n"]):
            for index, part in enumerate(piece.split("\n")):
                if index:
                    size += 1
                    yield "".join(parts) + "\n"
                    parts.clear()
                parts.append(part)
                size += len(part)
                if size > MAX_ROW_CHARACTERS:
                    raise row_too_long(origin())

    source = lines()
    for _ in range(layout.lines_above):
        next(source)
    reader = csv.reader(source, delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield origin(), cells
            first_line, size = layout.lines_above + reader.line_num + 1, 0
    except csv.Error as error:
        cause = (
            "a quote is never closed"
            if "end of data" in str(error)
            else f"a quoted cell goes on after its closing quote on line {layout.lines_above + reader.line_num}"
        )
        raise UserError(
            f'{origin()}: {cause}. Put double quotes around the whole cell, and write each quote inside it as "".'
        ) from None
