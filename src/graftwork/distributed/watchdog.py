"""Ends a rank when another has failed, and works out which rank that was.

Every second a rank writes a heartbeat to the job's store, with the line that its main thread is at, and checks the
heartbeat of the next rank. The first failure that is posted to the store becomes the error of the whole job.
A call to a store that has been cut off does not return, so a second thread watches the one that makes those calls.
"""

import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from graftwork.errors import RunError, UserError

_HEARTBEAT_TIMEOUT_SECONDS = 45
_BUSY_TIMEOUT_SECONDS = 1800  # for a rank that has said that it will send no heartbeats for a while
_GRACE_SECONDS = 3  # long enough for a main thread to exit by itself, and for a live rank to send a heartbeat
_MAX_STORE_ERRORS = 10
_FAILURE_KEY, _DONE, _BUSY = "failure", "done", "busy:"
_STORE_IS_LOST = "The job's first node no longer answers. It has died or been cut off, or its log has the error."
_TORCH_DISTRIBUTED = str(Path(dist.__file__).parent)


class Watchdog:
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, abort: Callable[[RunError], object]
    ) -> None:
        """`abort` is called from the watchdog's thread when the job has failed, and must not return."""
        self._store, self._rank, self._size, self._timeout, self._abort = store, rank, size, timeout, abort
        self._stopped, self._has_failed = threading.Event(), False
        self._beats, self._is_busy, self._beat_lock = 0, False, threading.Lock()
        self._store.set(f"beat/{rank}", "0 starting")
        self._store.set(f"host/{rank}", socket.gethostname())
        self._silence_limit = min(_HEARTBEAT_TIMEOUT_SECONDS, timeout)
        self._unanswered_ticks, self._has_left = 0, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        """Call this only after every rank has constructed its watchdog."""
        self._thread.start()
        threading.Thread(target=self._watch_the_store, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        with suppress(RuntimeError):
            self._store.set(f"beat/{self._rank}", _DONE)
        self._has_left.set()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Tells the other ranks to expect silence, as from a call that compiles while it holds the GIL."""
        self._is_busy = True
        try:
            self._beat()
            yield
        finally:
            self._is_busy = False

    def report_failure(self, error: BaseException) -> UserError | RunError:
        """Posts this rank's error and returns the one to exit with. A failed collective names the rank at fault."""
        self._has_failed = True
        if isinstance(error, UserError | RunError):
            self._post(f"Rank {self._rank}: {error}")
            return error
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if isinstance(error, RuntimeError) and raised_in.startswith(_TORCH_DISTRIBUTED):
            try:
                cause = self._find_failed_rank(timed_out="Timed out" in str(error))
            except RuntimeError:
                cause = _STORE_IS_LOST
            if cause:
                return RunError(self._post(f"{cause} Rank {self._rank} saw: {str(error).splitlines()[0]:.200}"))
        return RunError(self._post(f"Rank {self._rank} failed:\n\n{''.join(traceback.format_exception(error))}"))

    def _find_failed_rank(self, timed_out: bool) -> str | None:
        before = self._read_heartbeats()
        time.sleep(_GRACE_SECONDS)
        after = self._read_heartbeats()
        for rank in range(self._size):
            if after[rank] == before[rank] and not after[rank].startswith(_BUSY):
                return self._blame(rank, "ended early" if after[rank] == _DONE else "died or stopped responding")
        for rank, location in enumerate(heartbeat.partition(" ")[2] for heartbeat in after):
            if location and timed_out:
                return self._blame(rank, f"stalled in {location}, past parallel.timeout={self._timeout:g}")
        return None

    def _blame(self, rank: int, fault: str) -> str:
        hosts = self._store.multi_get([f"host/{other}" for other in range(self._size)])
        return f"Rank {rank} {fault}." + (f" It ran on {hosts[rank].decode()}." if len(set(hosts)) > 1 else "")

    def _read_heartbeats(self) -> list[str]:
        return [value.decode() for value in self._store.multi_get([f"beat/{rank}" for rank in range(self._size)])]

    def _post(self, failure: str) -> str:
        """Posts `failure` unless another came first, and returns whichever is in the store."""
        with suppress(RuntimeError):
            return self._store.compare_set(_FAILURE_KEY, "", failure).decode()
        return failure

    def _beat(self) -> None:
        with self._beat_lock:  # so that a heartbeat from before `busy` cannot be written after the one that says so
            self._beats += 1
            location = "" if self._has_failed else _main_thread_location()
            self._store.set(f"beat/{self._rank}", f"{_BUSY if self._is_busy else ''}{self._beats} {location}")

    def _watch(self) -> None:
        # Silence is counted in this thread's ticks and not by the clock, so a job survives being suspended as a whole.
        next_rank, previous = (self._rank + 1) % self._size, ""
        missed = store_errors = 0
        while not self._stopped.wait(1):
            try:
                self._beat()
                heartbeat = self._store.get(f"beat/{next_rank}").decode()
                missed = missed + 1 if heartbeat == previous and heartbeat != _DONE else 0
                previous, self._unanswered_ticks = heartbeat, 0
                if missed > (_BUSY_TIMEOUT_SECONDS if heartbeat.startswith(_BUSY) else self._silence_limit):
                    self._post(self._blame(next_rank, "died or stopped responding"))
                if self._store.check([_FAILURE_KEY]):
                    failure = self._store.get(_FAILURE_KEY).decode()
                    if not self._stopped.wait(_GRACE_SECONDS):
                        self._abort(RunError(failure))
            except RuntimeError:
                store_errors += 1
                if store_errors == _MAX_STORE_ERRORS:
                    self._abort(RunError(_STORE_IS_LOST))

    def _watch_the_store(self) -> None:
        while not self._has_left.wait(1):
            self._unanswered_ticks += 1
            if self._unanswered_ticks > max(self._silence_limit, _MAX_STORE_ERRORS) + _GRACE_SECONDS:
                self._abort(RunError(_STORE_IS_LOST))


def _main_thread_location() -> str:
    """The line that the main thread is at, or the empty string if it is waiting for other ranks."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None or frame.f_code.co_filename.startswith(_TORCH_DISTRIBUTED):
        return ""
    return f"{frame.f_code.co_name} ({frame.f_code.co_filename}, line {frame.f_lineno})"
