"""The main module of a worker process. It imports no torch, so that it starts quickly.

The process holds one *host*: an object that has loaded the user's code, and whose methods the trainer calls. They run
one at a time on the main thread, which `signal.alarm` needs.
"""

import gc
import io
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, NoReturn

import psutil

from graftwork.errors import UserError
from graftwork.trainers.user_code.calls import close_event_loop
from graftwork.trainers.user_code.forking import ImportWatch, global_state
from graftwork.trainers.user_code.ties import Findings, TieWatch, files_digest

CLOSE_SECONDS = 5  # that a process gets to close its episode before it is killed


class _Terminated(BaseException):
    """Raised by SIGTERM, so that the user's `finally` blocks run and the host is closed."""


class WorkerServer:
    def __init__(
        self,
        connection: Connection,
        parent: int,
        host: Any = None,
        files: Sequence[io.IOBase] = (),
        ties: TieWatch | None = None,
    ) -> None:
        self._connection, self._host, self._files, self._pid = connection, host, files, os.getpid()
        self._ties, self._is_forked = ties, host is not None
        self._forked: dict[int, psutil.Process] = {}
        self._is_ending, self._globals = False, global_state()  # which is empty unless this process was forked
        os.set_inheritable(connection.fileno(), False)  # the trainer learns of this process's death when it closes
        os.register_at_fork(after_in_child=self._detach)
        threading.Thread(target=self._exit_with_parent, args=(parent,), daemon=True).start()

    def serve(self) -> NoReturn:
        try:
            with suppress(_Terminated, EOFError, OSError):
                signal.signal(signal.SIGTERM, self._terminate)
                while not self._is_ending:  # the user's code may have caught `_Terminated`
                    self._answer(*self._connection.recv())
            self._is_ending = True
            if hasattr(self._host, "close"):
                self._host.close()
            self._flush()
        except BaseException:
            traceback.print_exc()
        finally:
            self._exit()

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> None:
        if method == "fork":
            return self._fork()
        own: dict[str, Callable[..., Any]] = {"load": self._load, "reap": self._reap}
        try:
            try:
                result = (own.get(method) or getattr(self._host, method))(*arguments)
            finally:
                self._flush()
            self._connection.send(("result", (result, self._findings())))
        except _Terminated:
            raise
        except UserError as error:
            self._connection.send(("user_error", str(error)))
        except BaseException:
            self._connection.send(("failure", (traceback.format_exc(), self._findings())))

    def _load(self, finds_ties: bool, make_host: Callable[..., Any], *arguments: Any) -> tuple[Any, str | None, str]:
        watch, ties = ImportWatch(), TieWatch() if finds_ties else None
        self._host = make_host(*arguments)
        close_event_loop()
        self._files = watch.open_files()
        if ties:
            ties.loaded(getattr(self._host, "own_port", None))
            self._ties = ties
        return getattr(self._host, "description", None), watch.fork_obstacle(), files_digest()

    def _findings(self) -> Findings:
        now = global_state() if self._globals else {}
        changed = next((name for name, digest in self._globals.items() if now.get(name) != digest), None)
        return Findings(changed, self._ties.find(keeps_state=not self._is_forked) if self._ties else None)

    def _flush(self) -> None:
        for file in self._files:
            with suppress(OSError, ValueError):
                file.flush()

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
            trainers_end.close()
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # OpenMP would wait for threads that only the parent has
            WorkerServer(workers_end, self._pid, self._host, self._files, self._ties).serve()
        self._forked[pid] = psutil.Process(pid)
        workers_end.close()
        with trainers_end:
            self._connection.send(("forked", pid))
            send_handle(self._connection, trainers_end.fileno(), os.getppid())

    def _reap(self, pid: int) -> int | None:
        """Returns the exit code, or None if the process was forked by an earlier one than this."""
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if self._forked.pop(pid, None) else None

    def _detach(self) -> None:
        """Runs after every fork. A process that the user's code forks must die of SIGTERM, even inside C code."""
        self._connection.close()
        if signal.getsignal(signal.SIGTERM) == self._terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _terminate(self, *_: Any) -> None:
        if not self._is_ending:
            self._is_ending = True
            raise _Terminated

    def _exit_with_parent(self, parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(CLOSE_SECONDS)
        self._exit()

    def _exit(self) -> NoReturn:
        """Forked workers are left only if the trainer has died. One that is stuck in C code could not end itself."""
        try:
            forked = list(self._forked.values())
            for worker in forked:
                with suppress(psutil.Error):
                    worker.terminate()
            psutil.wait_procs(forked, CLOSE_SECONDS)
            for worker in forked:
                with suppress(OSError):
                    os.killpg(worker.pid, signal.SIGKILL)
        finally:
            os.killpg(0, signal.SIGKILL)  # this process leads a group, which has whatever the user's code has started
        raise AssertionError


if __name__ == "__main__":
    WorkerServer(Connection(int(sys.argv[1])), int(sys.argv[2])).serve()
