"""Tells a reward that fails now and then from one that keeps failing."""

import logging

from graftwork.errors import RunError
from graftwork.rewards.worker import CallError

log = logging.getLogger(__name__)

_PATIENCE = 3  # batches in a row


class FailureWatch:
    def __init__(self, what: str) -> None:
        self._what, self._has_worked, self._bad_batches = what, False, 0

    def note(self, errors: list[CallError], left_out: int, samples: int) -> None:
        """Stops the run if all of a batch failed, and either nothing ever worked or the batches before failed too."""
        self._has_worked |= left_out < samples
        self._bad_batches = self._bad_batches + 1 if left_out == samples else 0
        if self._bad_batches and (not self._has_worked or self._bad_batches >= _PATIENCE):
            raise RunError(f"{self._what} keeps failing:\n\n{str(errors[0]).strip()}\n\n")
        if errors:
            reason = str(errors[0]).strip().splitlines()[-1]
            log.warning("%s failed (%s); %d of %d samples are left out.", self._what, reason, left_out, samples)
