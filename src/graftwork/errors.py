"""Failures that are explained by one message, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the cause and the mend; the command exits 2."""


class RunError(RuntimeError):
    """A run cannot go on although its input was good: a full disk, a loss that diverged. The command exits 1."""


class NotFiniteError(RunError):
    """A loss, a gradient or a weight has overflowed."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, naming the nearest known word if one is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
