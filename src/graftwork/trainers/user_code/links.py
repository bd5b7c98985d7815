"""Lets coroutines on rank 0 and on other ranks call each other, whatever the ranks' main threads are doing.

Messages go through gloo, over the connections that the job has already. So they need no port, address or key of their
own. Gloo's calls block, so one thread sends and another receives.
"""

import asyncio
import pickle
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from graftwork.distributed.collectives import RankGroup
from graftwork.errors import RunError, UserError
from graftwork.trainers.user_code.tasks import cancel_and_wait

_HEADER_TAG, _BODY_TAG = 7001, 7002
_NO_TIMEOUT = timedelta(days=3650)  # a link may be silent for a whole run
_GOODBYE_SECONDS = 5  # only a rank that has died or frozen takes so long

Message = tuple[Any, ...]
# The last message in each direction, so that none is left for a later command of the same process to find.
_GOODBYE = pickle.dumps(("goodbye",))


class RankLinks:
    """`peers` are all the other ranks for rank 0, and rank 0 for those. Use it on one event loop."""

    def __init__(self, world: RankGroup, peers: Collection[int]) -> None:
        self.rank = world.rank
        self.functions: dict[str, Callable[..., Awaitable[Any]]] = {}  # that `call` finds on this rank
        self.listeners: dict[str, Callable[..., None]] = {}  # that `tell` finds, and gives the sender's rank first
        self._group, self._peers = world.process_group, set(peers)
        self._open_peers: set[int] = set()
        self._outbox: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self._numbers = count()
        self._answers: dict[tuple[int, int], asyncio.Future[Any]] = {}  # by the peer and the call's number
        self._serving: dict[tuple[int, int], asyncio.Task[None]] = {}  # likewise
        self._threads: list[threading.Thread] = []

    async def open(self) -> None:
        """What a peer has sent before this waits for it, so add the functions and listeners first."""
        self._loop, self._open_peers = asyncio.get_running_loop(), set(self._peers)
        for work in (self._send_all, self._receive_all) if self._peers else ():
            self._threads.append(threading.Thread(target=work, name="links", daemon=True))
            self._threads[-1].start()

    def hang_up(self) -> None:
        """From here on, nothing waits for another rank, which may have failed."""
        for peer in list(self._open_peers):
            self._drop(peer)

    async def close(self) -> None:
        self.hang_up()
        await cancel_and_wait(*self._serving.values())
        await asyncio.gather(*(asyncio.to_thread(thread.join, _GOODBYE_SECONDS) for thread in self._threads))

    async def call(self, rank: int, name: str, *arguments: Any) -> Any:
        """Cancelling it cancels the function too, before anything that is sent later begins."""
        if rank == self.rank:
            return await self.functions[name](*arguments)
        if rank not in self._open_peers:
            raise _lost(rank)
        number = next(self._numbers)
        self._post(rank, ("call", number, name, arguments))
        self._answers[rank, number] = answer = self._loop.create_future()
        try:
            return await answer
        except asyncio.CancelledError:
            self._post(rank, ("cancel", number))
            raise
        finally:
            del self._answers[rank, number]

    def tell(self, rank: int, name: str, *arguments: Any) -> None:
        """Sends a message that gets no answer. Those to one rank arrive in order."""
        self._post(rank, ("tell", name, arguments))

    def _post(self, peer: int, message: Message) -> None:
        if peer in self._open_peers:
            self._outbox.put((peer, pickle.dumps(message)))

    def _drop(self, peer: int) -> None:
        if peer in self._open_peers:
            self._open_peers.remove(peer)
            self._outbox.put((peer, _GOODBYE))
            for (rank, _), answer in self._answers.items():
                if rank == peer and not answer.done():
                    answer.set_exception(_lost(peer))

    def _handle(self, peer: int, data: bytes) -> None:
        match pickle.loads(data) if peer in self._open_peers else None:
            case ("goodbye",):
                self._drop(peer)
            case ("tell", name, arguments):
                self.listeners[name](peer, *arguments)
            case ("call", number, name, arguments):
                self._serving[peer, number] = task = asyncio.create_task(self._serve(peer, number, name, arguments))
                task.add_done_callback(lambda _: self._serving.pop((peer, number)))
            case ("cancel", number) if (peer, number) in self._serving:
                self._serving[peer, number].cancel()
            case ("answer", number, result, error):
                if (answer := self._answers.get((peer, number))) and not answer.done():
                    answer.set_exception(error) if error else answer.set_result(result)

    async def _serve(self, peer: int, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            self._post(peer, ("answer", number, await self.functions[name](*arguments), None))
        except (UserError, RunError) as error:
            self._post(peer, ("answer", number, None, error))
        except Exception:
            failure = RunError(f"Rank {self.rank} failed:\n\n{traceback.format_exc()}")
            self._post(peer, ("answer", number, None, failure))

    # For the two threads

    def _on_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed, after it gave up on a rank
            self._loop.call_soon_threadsafe(function, *arguments)

    def _send_all(self) -> None:
        """Whatever has piled up for a peer goes as one batch, and the batches of all peers go side by side."""
        waiting = set(self._peers)
        while waiting:
            batches = defaultdict[int, list[bytes]](list)
            for _ in range(max(self._outbox.qsize(), 1)):
                peer, data = self._outbox.get()
                batches[peer].append(data)
            sends: list[tuple[int, Any]] = []
            for peer, batch in batches.items():
                body = torch.frombuffer(bytearray(pickle.dumps(batch)), dtype=torch.uint8)
                send = partial(dist.isend, dst=peer, group=self._group)
                try:
                    sends.append((peer, send(torch.tensor([self.rank, len(body)]), tag=_HEADER_TAG)))
                    sends.append((peer, send(body, tag=_BODY_TAG)))
                except RuntimeError:
                    self._on_loop(self._drop, peer)
            for peer, work in sends:
                try:
                    work.wait(_NO_TIMEOUT)
                except RuntimeError:
                    self._on_loop(self._drop, peer)
            waiting -= {peer for peer, batch in batches.items() if batch[-1] == _GOODBYE}

    def _receive_all(self) -> None:
        waiting, header = set(self._peers), torch.empty(2, dtype=torch.int64)
        try:
            while waiting:
                self._receive(header, 0 if self.rank else None, _HEADER_TAG)
                peer, size = header.tolist()
                self._receive(torch.frombuffer(body := bytearray(size), dtype=torch.uint8), peer, _BODY_TAG)
                for data in pickle.loads(body):
                    self._on_loop(self._handle, peer, data)
                    waiting -= {peer} if data == _GOODBYE else set()
        except RuntimeError:  # a rank has died, which ends the job
            self._on_loop(self.hang_up)

    def _receive(self, tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        work = dist.irecv(tensor, peer, self._group, tag)
        assert work
        work.wait(_NO_TIMEOUT)


def _lost(rank: int) -> RunError:
    return RunError(f"Rank {rank} no longer takes calls of your code, since it or another rank has stopped.")
