"""Runs one training client's calls one at a time, in the order of their numbers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from graftwork.errors import UserError

# A number is lost when the SDK fails to build its request, or when that is too large to read.
GAP_SECONDS = 10


class Turns:
    def __init__(self) -> None:
        self._next, self._moved = 1, asyncio.Event()
        self._claimed: set[int] = set()
        self._skipped: list[range] = []

    def is_repeat(self, number: int) -> bool:
        if any(number in each for each in self._skipped):
            raise UserError(f"Call {number} came over {GAP_SECONDS} s after a later one, which has gone ahead.")
        return number < self._next or number in self._claimed

    def claim(self, number: int) -> None:
        self._claimed.add(number)

    @asynccontextmanager
    async def turn(self, number: int) -> AsyncIterator[None]:
        while self._next != number:
            try:
                async with asyncio.timeout(GAP_SECONDS):
                    await self._moved.wait()
            except TimeoutError:
                if number == min(self._claimed):
                    self._skipped.append(range(self._next, number))
                    self._next = number
        try:
            yield
        finally:
            self._claimed.remove(number)
            self._moved.set()
            self._next, self._moved = number + 1, asyncio.Event()
