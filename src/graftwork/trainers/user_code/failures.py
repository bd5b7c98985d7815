"""Tells code that fails now and then from code that keeps failing."""

import logging
from collections.abc import Sequence

from graftwork.errors import RunError

log = logging.getLogger(__name__)

PATIENCE = 3  # batches in a row that mostly fail before the run stops


def last_line(error: Exception | str) -> str:
    """The line of a traceback that names the exception."""
    return str(error).strip().splitlines()[-1]


class FailureMonitor:
    def __init__(self, what: str) -> None:
        self._what, self._bad_batches = what, 0
        self._has_worked = self._has_failed = False

    def end_batch(self, errors: Sequence[str], left_out: int, samples: int) -> None:
        """Stops the run if nothing has ever worked, or if most of a batch failed several times in a row."""
        self._has_worked |= left_out < samples
        self._bad_batches = self._bad_batches + 1 if 2 * left_out > samples else 0
        if not errors:
            return
        traceback = errors[0].strip()
        if not self._has_worked or self._bad_batches >= PATIENCE:
            raise RunError(f"{self._what} keeps failing, now on {left_out} of {samples} samples:\n\n{traceback}\n\n")
        reason = last_line(traceback) if self._has_failed else traceback
        log.warning("%s failed, and %d of %d samples are left out: %s", self._what, left_out, samples, reason)
        self._has_failed = True
