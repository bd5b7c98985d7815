"""Finds a table's delimiter and header row from its opening text."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # never in decoded text
_ROWS_SEARCHED = 30
_DECLARATION = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    delimiter: str
    lines_above: int = 0
    titled: bool = False  # some of the lines above the header hold text
    spaced: bool = False  # typed as "a, b": the space belongs to the delimiter


def find_layout(opening: str, usual_delimiter: str, columns: Collection[str]) -> Layout:
    """The reading whose header has the most known `columns`; among equals, the earliest and then the widest."""
    declared = _DECLARATION.match(opening)
    delimiters = declared[1] if declared else usual_delimiter + _DELIMITERS.replace(usual_delimiter, "")
    first_line = 1 if declared else 0
    readings = [reading for delimiter in delimiters for reading in _readings(opening, first_line, delimiter, columns)]
    return max(readings, key=lambda reading: reading[0], default=((), Layout(delimiters[0], first_line)))[1]


def _readings(
    opening: str, first_line: int, delimiter: str, columns: Collection[str]
) -> Iterator[tuple[tuple[int, ...], Layout]]:
    """Each row that could be the header, with its merit."""
    records = csv.reader(islice(io.StringIO(opening), first_line, None), delimiter=delimiter)
    lines_above, widest_above = first_line, 0
    for cells in islice(records, _ROWS_SEARCHED):
        names = [name for cell in cells if (name := cell.strip(' \t\xa0"').lower())]
        if any(name.strip(_DELIMITERS) for name in names):
            known = sum(name in columns for name in names)
            # A data row may hold a word such as "text"; one such cell makes a header only below narrower rows.
            if not widest_above or known > 1 or known == len(names) or (known and len(names) > widest_above):
                # Spreadsheets leave other locales' delimiters unquoted, and a lone column shows none of its own.
                lone = known == len(cells) == 1
                spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
                layout = Layout(_NO_DELIMITER if lone else delimiter, lines_above, widest_above > 0, spaced)
                yield (known, -lines_above, len(names)), layout
            if known and len(names) > 1:
                return
            widest_above = max(widest_above, len(names))
        lines_above = first_line + records.line_num
