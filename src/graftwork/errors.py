"""Errors that the command line reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the fix, and the command exits with status 2."""


class RunError(RuntimeError):
    """A run with valid input cannot continue, as when the disk is full. The command exits with status 1."""


class NotFiniteError(RunError):
    """A loss, a gradient or a weight is infinite or NaN."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the closest known word, or an empty string if none is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def error_summary(error: Exception) -> str:
    """Return the first line of another library's error, to quote inside one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
