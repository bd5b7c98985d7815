"""A pool of worker processes that have all loaded the same code of the user's. Only rank 0 has pools.

The code is imported once, and further workers are forked from that process. So each episode has a main thread and
global generators of its own, and can be killed alone, while a large import is paid for and kept in memory only once.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from graftwork.config.sections.objectives import RlSettings
from graftwork.errors import UserError
from graftwork.files import raise_open_file_limit
from graftwork.trainers.user_code.failures import last_line
from graftwork.trainers.user_code.process import CallError, Progress, WorkerProcess
from graftwork.trainers.user_code.tasks import cancel_and_wait

log = logging.getLogger(__name__)

_LOAD_SECONDS = 600  # a file may load a model
_FILES_PER_EPISODE = 4  # its worker's connection, a reward's, and those of an agent's client
_WAIT_SECONDS = 0.1  # a call that has taken so long, and is asleep, is taken to be waiting for something


class Worker:
    """Takes one call at a time, and replaces its process once that has died or been killed."""

    def __init__(self, start: Callable[[], Awaitable[WorkerProcess]], timeout: float) -> None:
        self._start, self._timeout, self._lock = start, timeout, asyncio.Lock()
        self._process: WorkerProcess | None = None
        self._called_at: float | None = None

    @property
    def is_alive(self) -> bool:
        return bool(self._process and not self._process.has_stopped)

    @property
    def changed_global(self) -> str | None:
        return self._process.changed_global if self._process else None

    @property
    def is_waiting(self) -> bool:
        is_slow = self._called_at is not None and time.monotonic() - self._called_at >= _WAIT_SECONDS
        return bool(is_slow and self._process and self._process.is_asleep)

    async def call(self, method: str, *arguments: Any, progress: Progress | None = None) -> Any:
        """Calls a method of the host. Its `UserError` is raised as such, and any other failure as a `CallError`."""
        async with self._lock:
            process = await self.running_process()
            self._called_at = time.monotonic()
            try:
                return await process.call(method, arguments, self._timeout, progress)
            finally:
                self._called_at = None

    async def running_process(self) -> WorkerProcess:
        if not (self._process and self._process.is_alive):
            await self.stop()
            self._process = await self._start()
        return self._process

    async def stop(self) -> None:
        if self._process:
            await self._process.stop()


class WorkerPool:
    """`make_host(*arguments)` is called in a worker, and loads the user's code. `what` names that code in errors.

    With `forks_on_demand`, calls take turns in one process until one of them is seen to wait. Code that only computes
    then keeps its state, and any model that it loads, in one place.
    """

    def __init__(
        self, what: str, rl: RlSettings, make_host: Callable[..., Any], *arguments: Any, forks_on_demand: bool = False
    ) -> None:
        self._what, self._setup, self._timeout = what, (make_host, *arguments), rl.timeout
        self.isolate = rl.isolate  # its owner may set this before the first lease
        self.description: Any = None  # the host's attribute of this name
        self._fork_obstacle: str | None = None
        self._warns_of_globals = rl.isolate is None
        self._concurrency = rl.concurrency
        self._slots, self._turn, self._freed = asyncio.Semaphore(rl.concurrency), asyncio.Lock(), asyncio.Event()
        self._first = Worker(self._load, rl.timeout)
        self._may_fork = not forks_on_demand or bool(rl.isolate)
        # A process that has run calls may have threads and connections, so it is never the one that forks.
        self._parent = self._first if self._may_fork else Worker(self._load, rl.timeout)
        self._forked: list[Worker] = []
        self._parent_calls: set[asyncio.Task[Any]] = set()
        self._idle = [] if self._may_fork else [self._first]

    async def start(self) -> None:
        """Loads the code now, so that mistakes are found early."""
        raise_open_file_limit(_FILES_PER_EPISODE * self._concurrency, f"rl.concurrency={self._concurrency}")
        try:
            await self._first.running_process()
        except CallError as error:
            raise UserError(f"{self._what} cannot be loaded: {last_line(error)}") from None
        if self.isolate is None and self._fork_obstacle:
            self.isolate = False
            log.info(
                "%s %s as it is imported, so its calls take turns in one process. rl.isolate=true forks all the same.",
                self._what,
                self._fork_obstacle,
            )

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[Worker]:
        """One of `rl.concurrency` places. Without isolation, all of them share one worker."""
        async with self._slots:
            if self.isolate is False:
                yield self._first
                return
            worker = await self._free_worker()
            try:
                yield worker
            finally:
                self._idle.append(worker)
                self._freed.set()
                self._warn_of_global(worker.changed_global)

    async def close(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self._forked))
        await cancel_and_wait(*self._parent_calls)  # one that waits for its turn would start the parent again
        await asyncio.gather(self._first.stop(), self._parent.stop())

    def _warn_of_global(self, name: str | None) -> None:
        if name and self._warns_of_globals:
            self._warns_of_globals = False
            log.warning(
                "%s changes %s, of which each of its processes has a copy. Set rl.isolate=false if they must share "
                "it, or else rl.isolate=true.",
                self._what,
                name,
            )

    async def _free_worker(self) -> Worker:
        async with self._turn:  # which is fair, so that calls are made in the order in which they were asked for
            while not (self._idle or self._may_fork):
                self._freed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_WAIT_SECONDS):
                        await self._freed.wait()
                self._may_fork = self._first.is_waiting
            if self._idle:
                return self._idle.pop()
            self._forked.append(Worker(self._fork, self._timeout))
            return self._forked[-1]

    async def _load(self) -> WorkerProcess:
        process = WorkerProcess.spawn()
        try:
            loaded = await process.call("load", self._setup, max(self._timeout, _LOAD_SECONDS), None)
        except BaseException:
            await process.stop()
            raise
        self.description, self._fork_obstacle = loaded
        return process

    async def _fork(self) -> WorkerProcess:
        pid, connection = await self._ask_parent("fork")

        async def reap() -> int | None:
            return await self._ask_parent("reap", pid) if self._parent.is_alive else None

        return WorkerProcess(pid, connection, reap)

    async def _ask_parent(self, method: str, *arguments: Any) -> Any:
        """A call that is cancelled or times out ends its process, and every forked worker would die with this one."""
        call = asyncio.create_task(self._parent.call(method, *arguments, progress=time.monotonic))
        self._parent_calls.add(call)
        call.add_done_callback(self._parent_calls.remove)
        return await asyncio.shield(call)
