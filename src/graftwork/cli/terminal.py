"""Logs and status lines on stderr."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from graftwork.data.printable import escape_unprintable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints through the console, so that a line appears above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = ("warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        console.print(prefix + escape_unprintable(record.getMessage(), console.encoding), style=style)
        if record.exc_info:
            console.print("".join(traceback.format_exception(*record.exc_info)))


def show_logs() -> None:
    logger = logging.getLogger("graftwork")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    logger.setLevel(logging.INFO)


@contextmanager
def status_line(what: str) -> Iterator[Callable[[int], None] | None]:
    """On a terminal, shows `what` while the block runs. Yields a function that adds a count of rows to it."""
    if not console.is_terminal:
        yield None
        return
    with console.status(Text(what)) as status:
        yield lambda rows: status.update(Text(f"{what}: {rows:,} rows"))
