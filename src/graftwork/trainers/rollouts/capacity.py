"""Lets episodes take turns at a server that has room for only some of them."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from graftwork.trainers.environments.protocol import AtCapacity
from graftwork.trainers.user_code.process import CallError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0  # room that another client frees is found only by asking again


class CapacityQueue:
    """Waiting behind the run's own episodes has no limit. Waiting for other clients has `timeout`."""

    def __init__(self, what: str, timeout: float) -> None:
        self._what, self._timeout = what, timeout
        self._waiting: list[asyncio.Event] = []
        self._running, self._last_ended, self._has_warned = 0, 0.0, False

    async def wait(self, refusal: AtCapacity, since: float) -> None:
        """Returns when it is worth asking again. `since` is when this episode first asked, by `time.monotonic`."""
        if not self._running and time.monotonic() - max(since, self._last_ended) > self._timeout:
            raise CallError(f"Other clients kept it full for rl.timeout={self._timeout:g} seconds. {refusal.reason}")
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s is full, so episodes wait for their turn. %s", self._what, refusal.reason)
        self._waiting.append(turn := asyncio.Event())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS):
                    await turn.wait()
        finally:
            self._waiting.remove(turn)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wraps an episode from when the server has taken it until it is closed."""
        self._running += 1
        try:
            yield
        finally:
            self._running, self._last_ended = self._running - 1, time.monotonic()
            if turn := next((turn for turn in self._waiting if not turn.is_set()), None):
                turn.set()
