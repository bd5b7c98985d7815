"""Carries the connections of agents on other ranks to the endpoint on rank 0.

Each rank listens on its own loopback address, and the bytes travel over the job's links. The endpoint checks every
episode's key as it does for its own rank, and no port faces the network.
"""

import asyncio
import socket
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from graftwork.errors import RunError
from graftwork.trainers.user_code.links import RankLinks
from graftwork.trainers.user_code.tasks import cancel_and_wait, gather_or_cancel

_CHUNK_BYTES = 2**18
_BACKLOG = 2048  # as the endpoint's


def loopback_listener() -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", 0))
    except OSError as error:
        raise RunError(f"rl.agent needs a port on 127.0.0.1, and there is none ({error}).") from None


class AgentRelay:
    """Every rank makes and closes one. Each side of a connection ends its bytes with an empty chunk."""

    def __init__(self, links: RankLinks) -> None:
        self._links, self._numbers, self._endpoint_port = links, count(), 0
        self._inboxes: dict[tuple[int, int], asyncio.Queue[bytes]] = {}  # by the peer and the connection's number
        self._tasks: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None
        links.functions["listen"] = self._listen
        links.listeners |= {"connected": self._on_connected, "chunk": self._on_chunk}

    async def start(self, endpoint_port: int, ranks: Sequence[int]) -> dict[int, int]:
        """For rank 0. Returns the port of each rank."""
        self._endpoint_port = endpoint_port
        ports = await gather_or_cancel(*(self._links.call(rank, "listen") for rank in ranks[1:]))
        return dict(zip(ranks, [endpoint_port, *ports], strict=True))

    async def close(self) -> None:
        if self._server:
            self._server.close()
        await cancel_and_wait(*self._tasks)

    async def _listen(self) -> int:
        self._server = await asyncio.start_server(self._accept, sock=loopback_listener(), backlog=_BACKLOG)
        return int(self._server.sockets[0].getsockname()[1])

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._links.tell(0, "connected", number := next(self._numbers))
        self._begin(0, number, self._carry(0, number, reader, writer))

    def _on_connected(self, peer: int, number: int) -> None:
        self._begin(peer, number, self._connect(peer, number))

    def _on_chunk(self, peer: int, number: int, chunk: bytes) -> None:
        if inbox := self._inboxes.get((peer, number)):
            inbox.put_nowait(chunk)

    def _begin(self, peer: int, number: int, work: Coroutine[Any, Any, None]) -> None:
        self._inboxes[peer, number] = asyncio.Queue()
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        task.add_done_callback(lambda _: self._inboxes.pop((peer, number)))

    async def _connect(self, peer: int, number: int) -> None:
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._endpoint_port)
        except OSError:  # the agent's client finds its connection closed
            self._links.tell(peer, "chunk", number, b"")
        else:
            await self._carry(peer, number, reader, writer)

    async def _carry(self, peer: int, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def send() -> None:
            with suppress(OSError):
                while chunk := await reader.read(_CHUNK_BYTES):
                    self._links.tell(peer, "chunk", number, chunk)
            self._links.tell(peer, "chunk", number, b"")

        async def receive() -> None:
            try:
                while chunk := await self._inboxes[peer, number].get():
                    if not writer.is_closing():
                        writer.write(chunk)
            finally:
                writer.close()  # which also ends `send`

        await gather_or_cancel(send(), receive())
