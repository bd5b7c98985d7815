"""The main module of a worker process. It imports no torch, so that it starts quickly.

The process holds one *host*: an object that has loaded the user's code, and whose methods the trainer calls. They run
one at a time on the main thread, which `signal.alarm` needs.
"""

import gc
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, NoReturn

import psutil

from graftwork.errors import UserError

_WATCHDOG = "graftwork-watchdog"


class _Terminated(BaseException):
    """Raised by SIGTERM, so that the user's `finally` blocks run and the host is closed."""


class WorkerServer:
    def __init__(self, connection: Connection, parent: int, host: Any = None) -> None:
        self._connection, self._host, self._pid = connection, host, os.getpid()
        os.set_inheritable(connection.fileno(), False)  # the trainer learns of this process's death when it closes
        threading.Thread(target=_exit_with_parent, args=(parent,), name=_WATCHDOG, daemon=True).start()

    def serve(self) -> NoReturn:
        try:
            with suppress(_Terminated, EOFError, OSError):
                signal.signal(signal.SIGTERM, self._terminate)
                while True:
                    self._answer(*self._connection.recv())
            if hasattr(self._host, "close"):
                self._host.close()
        except BaseException:
            traceback.print_exc()
        finally:
            os.killpg(0, signal.SIGKILL)  # this process leads a group, which has whatever the user's code has started
        raise AssertionError

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> None:
        if method == "fork":
            return self._fork()
        own: dict[str, Callable[..., Any]] = {"load": self._load, "reap": _exit_code}
        try:
            self._connection.send(("result", (own.get(method) or getattr(self._host, method))(*arguments)))
        except _Terminated:
            raise
        except UserError as error:
            self._connection.send(("user_error", str(error)))
        except BaseException:
            self._connection.send(("failure", traceback.format_exc()))

    def _load(self, make_host: Callable[..., Any], *arguments: Any) -> tuple[Any, str | None]:
        self._host = make_host(*arguments)
        return getattr(self._host, "description", None), _fork_obstacle()

    def _fork(self) -> None:
        """Starts a worker that has the user's code loaded already, and sends the trainer a connection to it."""
        gc.freeze()  # a collection in the child would write to every object, and so copy the pages that they share
        try:
            trainers_end, workers_end = Pipe()
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the watchdog holds no lock
                pid = os.fork()
        except OSError as error:
            self._connection.send(("user_error", f"No further worker can start ({error}). Lower rl.concurrency."))
            return
        if not pid:
            os.setsid()
            self._connection.close()
            trainers_end.close()
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # OpenMP would wait for threads that only the parent has
            WorkerServer(workers_end, self._pid, self._host).serve()
        workers_end.close()
        with trainers_end:
            self._connection.send(("forked", pid))
            send_handle(self._connection, trainers_end.fileno(), os.getppid())

    def _terminate(self, *_: Any) -> None:
        if os.getpid() != self._pid:  # a process that the user's code has forked
            os._exit(128 + signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Terminated


def _fork_obstacle() -> str | None:
    """What the user's code holds that would not work in a forked process."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return "starts CUDA"
    if {thread.name for thread in threading.enumerate()} - {_WATCHDOG, threading.main_thread().name}:
        return "starts a thread"
    return "opens a connection" if any(socket.raddr for socket in psutil.Process().net_connections("inet")) else None


def _exit_code(pid: int) -> int | None:
    """None if the process was forked by an earlier one than this."""
    with suppress(ChildProcessError):
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return None


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    WorkerServer(Connection(int(sys.argv[1])), int(sys.argv[2])).serve()
