"""Logs and status lines on stderr."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    """Through the console, so that a line lands above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        console.print(f"{'warning: ' * is_warning}{record.getMessage()}", style="yellow" if is_warning else None)
        if record.exc_info:
            console.print("".join(traceback.format_exception(*record.exc_info)))


def show_logs() -> None:
    logger = logging.getLogger("graftwork")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)


@contextmanager
def counting(what: str) -> Iterator[Callable[[int], None] | None]:
    """On a terminal, a passing line that shows how many rows are done."""
    if not console.is_terminal:
        yield None
        return
    with console.status(Text(what)) as status:
        yield lambda rows: status.update(Text(f"{what}: {rows:,} rows"))
