"""The trainer's side of a worker process: calling it, timing it out, and ending it with all that it started."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import psutil

from graftwork.errors import RunError, UserError
from graftwork.trainers.user_code.ties import Findings
from graftwork.trainers.user_code.worker import CLOSE_SECONDS

# A worker is not a rank, and libraries in it must not take it for one.
_JOB_VARIABLE = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")

# When a call last showed progress, by `time.monotonic`. Its time-out counts from there.
Progress = Callable[[], float]


class CallError(RunError):
    """The call raised, or its process died. The message is the traceback, if there is one."""


class CallTimeoutError(CallError):
    pass


class ProcessGoneError(CallError):
    """It had died before the call, which it therefore never got."""


class WorkerProcess:
    """Rank 0's hold on a process. `ask_rank` calls a method of the `LocalProcesses` of the rank that it runs beside."""

    def __init__(
        self, ask_rank: Callable[..., Awaitable[Any]], pid: int, reap: Callable[[], Awaitable[int | None]] | None = None
    ) -> None:
        self._ask_rank, self._pid, self._reap = ask_rank, pid, reap
        self.has_stopped = False
        self.findings = Findings()  # of its latest call

    async def is_asleep(self) -> bool:
        return bool(await self._ask_rank("is_asleep", self._pid))

    async def call(self, method: str, arguments: tuple[Any, ...], seconds: float, progress: Progress | None) -> Any:
        """The process is stopped unless it answers, be it with an error.

        Its own rank keeps the time, so that a slow link is not held against it.
        """
        try:
            start = time.monotonic()
            kind, value = await self._ask_rank("ask", self._pid, (method, arguments), seconds)
            while kind == "silent":
                if (left := max(start, progress() if progress else start) + seconds - time.monotonic()) <= 0:
                    raise CallTimeoutError(f"It did not return within rl.timeout={seconds:g} seconds.")
                kind, value = await self._ask_rank("ask", self._pid, None, left)
        except BaseException:
            await self.stop()
            raise
        if kind in ("gone", "died"):
            raise (ProcessGoneError if kind == "gone" else CallError)(f"Its process died{_cause(await self.stop())}.")
        if kind == "forked":
            return value
        if kind == "user_error":
            raise UserError(value)
        result, self.findings = value
        if kind == "failure":
            raise CallError(result)
        return result

    async def stop(self) -> int | None:
        """Returns its exit code."""
        if self.has_stopped:
            return None
        self.has_stopped = True
        with suppress(RunError):  # a rank that can no longer be asked ends its workers itself
            exit_code: int | None = await self._ask_rank("stop", self._pid)
            return await self._reap() if self._reap else exit_code
        return None


class LocalProcesses:
    """The worker processes beside this rank, by their pid."""

    def __init__(self) -> None:
        self._connections: dict[int, Connection] = {}
        self._spawned: dict[int, subprocess.Popen[bytes]] = {}  # the others were forked from these
        self._called: set[int] = set()

    async def spawn(self) -> int:
        ours, theirs = Pipe()
        command = [sys.executable, "-u", "-P", "-m", "graftwork.trainers.user_code.worker"]
        inherited = {name: value for name, value in os.environ.items() if not _JOB_VARIABLE.fullmatch(name)}
        with theirs:
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                env={"PYTHONHASHSEED": "0"} | inherited,  # so that code which iterates over a set resumes exactly
                stdin=subprocess.DEVNULL,
                stdout=2,  # what the user's code prints must not mix with results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the trainer's to handle
            )
        self._connections[process.pid], self._spawned[process.pid] = ours, process
        return process.pid

    async def ask(self, pid: int, call: tuple[str, tuple[Any, ...]] | None, seconds: float) -> tuple[str, Any]:
        """Returns the kind of the answer, and its value. Without a `call`, it goes on waiting for the last one."""
        connection = self._connections[pid]
        self._called.add(pid)
        try:
            if call and connection.poll():  # between calls a worker sends nothing, so this is its connection's end
                return "gone", None
            if call:
                connection.send(call)
            if not await _has_input(connection, seconds):
                return "silent", None
            kind, value = connection.recv()
            if kind == "forked":
                os.set_inheritable(handle := recv_handle(connection), False)
                self._connections[value] = Connection(handle)
            return kind, value
        except (EOFError, OSError):
            return "died", None
        finally:
            self._called.discard(pid)

    async def is_asleep(self, pid: int) -> bool:
        """In the middle of a call."""
        with suppress(psutil.Error):
            is_asleep = pid in self._called and psutil.Process(pid).status() == psutil.STATUS_SLEEPING
            return is_asleep and not self._connections[pid].poll()
        return False

    async def stop(self, pid: int) -> int | None:
        """Lets the process close its episode, and kills it with its descendants. A spawned one's exit code is known."""
        connection, spawned, descendants = self._connections.pop(pid), self._spawned.pop(pid, None), []
        self._called.discard(pid)
        try:
            with suppress(psutil.Error, EOFError, OSError):
                descendants = psutil.Process(pid).children(recursive=True)  # they may have left its group
                os.kill(pid, signal.SIGTERM)
                while await _has_input(connection, CLOSE_SECONDS):
                    connection.recv_bytes()  # an answer that came too late
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies
                os.killpg(pid, signal.SIGKILL)
            for descendant in descendants:
                with suppress(psutil.Error):
                    descendant.kill()
            connection.close()
        return await asyncio.to_thread(spawned.wait) if spawned else None

    async def close(self) -> None:
        await asyncio.gather(*map(self.stop, self._connections.keys() - self._spawned))
        await asyncio.gather(*map(self.stop, list(self._spawned)))


async def _has_input(connection: Connection, seconds: float) -> bool:
    loop, ready, handle = asyncio.get_running_loop(), asyncio.Event(), connection.fileno()
    loop.add_reader(handle, ready.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await ready.wait()
    finally:
        loop.remove_reader(handle)
    return connection.poll()


def _cause(exit_code: int | None) -> str:
    if exit_code is None:
        return ""
    return (
        f" with exit code {exit_code}"
        if exit_code >= 0
        else f" of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    )
