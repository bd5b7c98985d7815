"""The trainer's side of one worker process: calling it, timing it out, and ending it with all that it started."""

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
from typing import Any, Self

import psutil

from graftwork.errors import RunError, UserError
from graftwork.trainers.user_code.worker import CLOSE_SECONDS

# A worker is not a rank, and libraries in it must not take it for one.
_JOB_VARIABLE = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")

# When a call last showed progress, by `time.monotonic`. Its time-out counts from there.
Progress = Callable[[], float]


class CallError(RunError):
    """The call raised, or its process died. The message is the traceback, if there is one."""


class CallTimeoutError(CallError):
    pass


class WorkerProcess:
    def __init__(self, pid: int, connection: Connection, reap: Callable[[], Awaitable[int | None]]) -> None:
        self._pid, self._connection, self._reap = pid, connection, reap
        self.has_stopped = False
        self.changed_global: str | None = None  # a variable of the user's that has changed since the fork

    @classmethod
    def spawn(cls) -> Self:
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
        return cls(process.pid, ours, lambda: asyncio.to_thread(process.wait))

    @property
    def is_alive(self) -> bool:
        """Between calls a worker sends nothing, so anything to read is the end of its connection."""
        return not self.has_stopped and not self._connection.poll()

    @property
    def is_asleep(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._pid).status() == psutil.STATUS_SLEEPING
        return False

    async def call(self, method: str, arguments: tuple[Any, ...], seconds: float, progress: Progress | None) -> Any:
        """The process is stopped unless it answers, be it with an error."""
        try:
            self._connection.send((method, arguments))
            start = time.monotonic()
            while not await self._has_input(start + seconds - time.monotonic()):
                if (start := max(start, progress() if progress else start)) + seconds <= time.monotonic():
                    raise CallTimeoutError(f"It did not return within rl.timeout={seconds:g} seconds.")
            kind, value = self._connection.recv()
            if kind == "forked":
                os.set_inheritable(handle := recv_handle(self._connection), False)
                return value, Connection(handle)
        except (EOFError, OSError):
            raise CallError(f"Its process died{_cause(await self.stop())}.") from None
        except BaseException:
            await self.stop()
            raise
        if kind == "user_error":
            raise UserError(value)
        if kind == "failure":
            raise CallError(value)
        result, self.changed_global = value
        return result

    async def stop(self) -> int | None:
        """Lets the process close its episode, kills it with its descendants, and returns its exit code."""
        if self.has_stopped:
            return None
        self.has_stopped, descendants = True, []
        try:
            with suppress(psutil.Error, EOFError, OSError):
                descendants = psutil.Process(self._pid).children(recursive=True)  # they may have left its group
                os.kill(self._pid, signal.SIGTERM)
                while await self._has_input(CLOSE_SECONDS):
                    self._connection.recv_bytes()  # an answer that came too late
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies
                os.killpg(self._pid, signal.SIGKILL)
            for descendant in descendants:
                with suppress(psutil.Error):
                    descendant.kill()
            self._connection.close()
        return await self._reap()

    async def _has_input(self, seconds: float) -> bool:
        loop, ready, handle = asyncio.get_running_loop(), asyncio.Event(), self._connection.fileno()
        loop.add_reader(handle, ready.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await ready.wait()
        finally:
            loop.remove_reader(handle)
        return self._connection.poll()


def _cause(exit_code: int | None) -> str:
    if exit_code is None:
        return ""
    return (
        f" with exit code {exit_code}"
        if exit_code >= 0
        else f" of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    )
