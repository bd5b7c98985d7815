"""Calls that are acknowledged at once, and whose results clients poll for."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from starlette.responses import Response

from graftwork.server.service import Service
from graftwork.server.wire import Refusal, explained, json_response

Outcome = dict[str, Any] | bytes  # JSON, or a protocol buffer

_POLL_SECONDS = 30  # the SDK waits 45
_ENTRY_BYTES = 2**12  # that any result counts as, which also bounds their number


class _Result(NamedTuple):
    content: bytes
    media_type: str


class _Shelf:
    """The newest results, up to a size. The very newest stays whatever its own."""

    def __init__(self, mib: int) -> None:
        self.results: dict[str, _Result] = {}
        self._room = mib * 2**20

    def put(self, key: str, result: _Result) -> None:
        self._room -= len(result.content) + _ENTRY_BYTES
        while self._room < 0 and self.results:
            self.take(next(iter(self.results)))
        self.results[key] = result

    def take(self, key: str) -> _Result:
        self._room += len((result := self.results.pop(key)).content) + _ENTRY_BYTES
        return result


@dataclass
class _Pending:
    task: asyncio.Task[None]
    is_sample: bool  # it changes nothing, so it may be given up
    polled: float = field(default_factory=time.monotonic)


class Futures:
    """A call's id starts with its session's, and follows from its number, so that a retry finds the first try."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._pending: dict[str, _Pending] = {}
        self._unread, self._read = _Shelf(mib=512), _Shelf(mib=16)

    def __contains__(self, key: str) -> bool:
        return key in self._pending or key in self._unread.results or key in self._read.results

    def start(self, key: str, work: Callable[[], Awaitable[Outcome]], *, is_sample: bool = False) -> None:
        place = ExitStack()
        place.enter_context(self._service.place_in_queue())
        self._pending[key] = _Pending(task := asyncio.create_task(self._run(key, work)), is_sample)
        place.callback(self._pending.pop, key)
        task.add_done_callback(lambda _: place.close())

    async def response(self, key: str) -> Response:
        if pending := self._pending.get(key):
            pending.polled = time.monotonic()
            await asyncio.wait([pending.task], timeout=_POLL_SECONDS)
            if not pending.task.done():
                return json_response({"type": "try_again", "request_id": key, "queue_state": "active"}, 408)
        if key in self._unread.results:
            self._read.put(key, self._unread.take(key))
        if (result := self._read.results.get(key)) is None:
            raise Refusal(410, "That result is not held: it was given up, is old, or came before a restart.")
        return Response(result.content, media_type=result.media_type)

    def cancel(self, key: str) -> None:
        if (pending := self._pending.get(key)) and pending.is_sample and not pending.task.cancelling():
            pending.task.cancel()

    def cancel_unwanted(self) -> None:
        """The SDK polls without a pause, so a sample that has missed two polls has lost its client."""
        for key, pending in self._pending.items():
            if time.monotonic() - pending.polled > 2 * _POLL_SECONDS:
                self.cancel(key)

    async def finish(self, session: str) -> None:
        """Gives up the session's samples. Its other calls run to their end, so that no save is lost."""
        own = {key: each.task for key, each in self._pending.items() if key.startswith(session)}
        for key in own:
            self.cancel(key)
        if own:
            await asyncio.wait(own.values())

    async def close(self, seconds: float) -> None:
        """Calls other than samples get so long to end."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.finish(""), seconds)
        tasks = [each.task for each in self._pending.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, key: str, work: Callable[[], Awaitable[Outcome]]) -> None:
        try:
            outcome = await work()
        except Exception as error:
            refusal = explained(error)
            outcome = {"error": str(refusal), "category": "user" if refusal.status < 500 else "server"}
        if isinstance(outcome, bytes):
            self._unread.put(key, _Result(outcome, "application/x-protobuf"))
        else:
            self._unread.put(key, _Result(json.dumps(outcome).encode(), "application/json"))
