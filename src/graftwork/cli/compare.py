"""`graftwork compare`: a table of runs on stdout, and a page with their curves. It imports no torch."""

import hashlib
import logging
import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from itertools import count, zip_longest
from pathlib import Path

from rich.cells import cell_len

from graftwork.data.printable import escape_unprintable
from graftwork.errors import UserError
from graftwork.files import user_path, write_atomically
from graftwork.report.comparison import Table, comparison_page, differing_settings, results
from graftwork.report.runs import read_runs

log = logging.getLogger(__name__)

_WIDEST_CELL = 44  # a longer one goes on in the next line


def compare(arguments: Sequence[str]) -> None:
    keyed = [argument for argument in arguments if "=" in argument and not os.path.lexists(user_path(argument))]
    if unknown := [argument for argument in keyed if not argument.startswith("output=")]:
        raise UserError(f"{unknown[0]} is not a run's folder, and the only setting of compare is output=FILE.html.")
    if not (folders := [argument for argument in arguments if argument not in keyed]):
        raise UserError("There is nothing to compare. Give the folders of runs, as in graftwork compare runs/*.")
    path = _page_path(keyed[-1].removeprefix("output=") if keyed else "")
    runs = read_runs(folders)
    settings, outcomes = differing_settings(runs), results(runs)
    print("\n".join(_table_lines([run.name for run in runs], settings, outcomes)))
    page = comparison_page(runs, settings, outcomes)
    write_atomically(path, [page, _signature(page)])
    log.info("Curves: %s", path)


def _page_path(given: str) -> Path:
    if not given:
        names = (Path("compare.html" if number == 1 else f"compare-{number}.html") for number in count(1))
        return next(filter(_is_free, names))
    if not _is_free(path := user_path(given)):
        raise UserError(f"output={given} exists, and is not a page as compare wrote it. Give another file name.")
    if not os.path.isdir(path.parent):  # noqa: PTH112 (never raises)
        raise UserError(f"output={given} is in a folder that does not exist. Make it, or give another file name.")
    return path


def _signature(page: bytes) -> bytes:
    """Ends the file, to tell a page that may be replaced from one that the user has written or edited."""
    return f"\n<!-- graftwork compare {hashlib.sha256(page).hexdigest()} -->\n".encode()


def _is_free(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK) or path.stat().st_size > 2**28:
        return False
    content, size = path.read_bytes(), len(_signature(b""))
    return content[-size:] == _signature(content[:-size])


def _table_lines(names: Sequence[str], *tables: Table) -> Iterator[str]:
    """Runs are columns. A blank line parts the tables."""
    rows: list[Sequence[str]] = [["", *names]]
    for table in filter(None, tables):
        rows += [*([label, *cells] for label, cells in table.items()), [""]]
    lines = [line for row in rows[:-1] for line in zip_longest(*map(_wrapped, row), fillvalue="")]
    widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
    for line in lines:
        yield "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=False)
        ).rstrip()


def _wrapped(cell: str) -> list[str]:
    text = escape_unprintable(cell, sys.stdout.encoding or "utf-8")
    return [part for line in text.split("\n") for part in textwrap.wrap(line, _WIDEST_CELL)] or [""]
