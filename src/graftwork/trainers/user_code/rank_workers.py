"""The workers that one pool has beside one rank.

The code is imported once, and further workers are forked from that process. So each episode has a main thread and
global generators of its own, and can be killed alone, while a large import is paid for and kept in memory only once.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from graftwork.trainers.user_code.links import RankLinks
from graftwork.trainers.user_code.process import CallError, ProcessGoneError, Progress, WorkerProcess
from graftwork.trainers.user_code.tasks import cancel_and_wait
from graftwork.trainers.user_code.ties import Findings

_LOAD_SECONDS = 600  # a file may load a model

Review = Callable[[Findings], None]  # is told of each call


class Worker:
    """Takes one call at a time, and replaces its process once that has died or been killed."""

    def __init__(
        self, rank: int, start: Callable[[], Awaitable[WorkerProcess]], timeout: float, review: Review
    ) -> None:
        self.rank, self._start, self._timeout, self._review = rank, start, timeout, review
        self._process: WorkerProcess | None = None
        self._lock = asyncio.Lock()
        self._called_at: float | None = None
        self.num_failures = 0

    @property
    def is_alive(self) -> bool:
        return bool(self._process and not self._process.has_stopped)

    @property
    def call_seconds(self) -> float:
        """How long its present call has taken so far."""
        return 0 if self._called_at is None else time.monotonic() - self._called_at

    async def is_asleep(self) -> bool:
        return bool(self._process and await self._process.is_asleep())

    async def call(self, method: str, *arguments: Any, progress: Progress | None = None) -> Any:
        """Calls a method of the host. Its `UserError` is raised as such, and any other failure as a `CallError`."""
        async with self._lock:
            try:
                return await self._call(method, arguments, progress)
            except ProcessGoneError:
                return await self._call(method, arguments, progress)

    async def running_process(self) -> WorkerProcess:
        if not (self._process and self.is_alive):
            self._process = await self._start()
        return self._process

    async def stop(self) -> None:
        if self._process:
            await self._process.stop()

    async def _call(self, method: str, arguments: tuple[Any, ...], progress: Progress | None) -> Any:
        process = await self.running_process()
        self._called_at = time.monotonic()
        try:
            return await process.call(method, arguments, self._timeout, progress)
        except CallError as error:
            self.num_failures += not isinstance(error, ProcessGoneError)
            if self.rank:  # the cause may be that rank's machine
                error.args = (f"On rank {self.rank}:\n{error}",)
            raise
        finally:
            self._called_at = None
            self._review(process.findings)


class RankWorkers:
    """`setup` has the arguments of a worker's `load`. The first worker takes calls itself, unless `first_forks`."""

    def __init__(
        self, links: RankLinks, rank: int, setup: tuple[Any, ...], timeout: float, review: Review, first_forks: bool
    ) -> None:
        self.rank, self._setup, self._timeout = rank, setup, timeout
        self._ask_rank = partial(links.call, rank)
        self._new_worker = partial(Worker, rank, timeout=timeout, review=review)
        self.first = self._new_worker(self._load)
        # A process that has run calls may have threads and connections, so it is never the one that forks.
        self._parent = self.first if first_forks else self._new_worker(self._load)
        self._forked: list[Worker] = []
        self._parent_calls: set[asyncio.Task[Any]] = set()
        self.idle = [] if first_forks else [self.first]
        self.num_leased = self.num_served = self.num_failed = 0  # leases: running now, begun, and with a failed call
        self.description: Any = None  # the host's attribute of this name
        self.fork_obstacle: str | None = None
        self.files_digest = ""

    def take_worker(self) -> Worker:
        if self.idle:
            return self.idle.pop()
        self._forked.append(self._new_worker(self._fork))
        return self._forked[-1]

    async def close(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self._forked))
        await cancel_and_wait(*self._parent_calls)  # one that waits for its turn would start the parent again
        await asyncio.gather(self.first.stop(), self._parent.stop())

    async def _load(self) -> WorkerProcess:
        process = WorkerProcess(self._ask_rank, await self._ask_rank("spawn"))
        try:
            loaded = await process.call("load", self._setup, max(self._timeout, _LOAD_SECONDS), None)
        except BaseException:
            await process.stop()
            raise
        self.description, self.fork_obstacle, self.files_digest = loaded
        return process

    async def _fork(self) -> WorkerProcess:
        pid = await self._ask_parent("fork")

        async def reap() -> int | None:
            return await self._ask_parent("reap", pid) if self._parent.is_alive else None

        return WorkerProcess(self._ask_rank, pid, reap)

    async def _ask_parent(self, method: str, *arguments: Any) -> Any:
        """A call that is cancelled or times out ends its process, and every forked worker would die with this one."""
        call = asyncio.create_task(self._parent.call(method, *arguments, progress=time.monotonic))
        self._parent_calls.add(call)
        call.add_done_callback(self._parent_calls.remove)
        return await asyncio.shield(call)
